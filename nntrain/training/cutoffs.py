"""Ends training at a `Cutoff`, with the same result whether it is set before training or when it is reached."""

from nntrain.stored_format import Cutoff
from nntrain.training.head_epochs import HeadEpochMethod
from nntrain.training.minibatch import MinibatchMethod
from nntrain.training.staged import StagedMethod
from nntrain.training.trainer import Trainer, TrainingMethod


def find_earliest_cutoff(trainer: Trainer, is_inside_epoch: bool, requires_full_epoch: bool) -> Cutoff:
    """Return the next point at which `trainer`, which is between steps, has updated and validated its weights."""
    method = _find_minibatch_method(trainer.method)
    if trainer.epoch == 0 and (requires_full_epoch or not method):
        return {"epochs": 1, "steps": None}
    if method and (method.steps_into_epoch or trainer.epoch == 0):
        return {"epochs": trainer.epoch + 1, "steps": max(method.steps_before_epoch + method.steps_into_epoch, 1)}
    # The fit of a head changes no weight until it ends, so it can be discarded.
    must_finish_epoch = is_inside_epoch and not isinstance(trainer.method, HeadEpochMethod)
    return {"epochs": trainer.epoch + 1 if must_finish_epoch else trainer.epoch, "steps": None}


def apply_cutoff(trainer: Trainer, cutoff: Cutoff) -> None:
    """Make `trainer` stop at `cutoff`, unless it stops earlier. Its learning rate schedule is not changed."""
    if cutoff["epochs"] > trainer.max_epochs:
        return
    trainer.max_epochs = cutoff["epochs"]
    trainer.is_cut_off = True
    if cutoff["steps"] and (method := _find_minibatch_method(trainer.method)):
        method.max_steps = cutoff["steps"]


def _find_minibatch_method(method: TrainingMethod) -> MinibatchMethod | None:
    if isinstance(method, HeadEpochMethod):
        return _find_minibatch_method(method.method)
    if isinstance(method, StagedMethod):
        return _find_minibatch_method(method.methods[0])
    return method if isinstance(method, MinibatchMethod) else None
