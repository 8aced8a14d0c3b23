"""`fit_model`, which trains a `Model` in memory from a resolved config and data splits."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from nntrain.config.data_splits import DataSplits
from nntrain.config.resolved import ResolvedConfig
from nntrain.model.assembly import assemble_model
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.member_trainer import MemberTrainer
from nntrain.model.model import Model
from nntrain.stored_format import EnsembleTrainerState, HistoryRow, MemberTrainerState, Weights

type RemoteTrainer = Callable[[EnsembleTrainer, Sequence[MemberTrainer], Callable[[], None]], None]
"""Trains the given networks on workers and loads their states. It calls its last argument several times a second."""


def fit_model(
    config: ResolvedConfig,
    splits: DataSplits,
    callbacks: Sequence[Callback] = (),
    *,
    initial_weights: Sequence[Weights] = (),
    state: EnsembleTrainerState | None = None,
    trained_networks: Mapping[int, MemberTrainerState] | None = None,
    skip_refit: bool = False,
    train_remotely: RemoteTrainer | None = None,
) -> Model:
    """Train the members of `config` on `splits`, and return the calibrated model. Only `callbacks` perform I/O.

    The members are initialized by cycling through `initial_weights`. Training resumes from `state`, or from the
    `trained_networks` that `train_networks` returned. `skip_refit` defers `model.refit` to a later, resuming call.
    """
    trainer = EnsembleTrainer(config, splits, initial_weights, partial(_dispatch_epoch_end, callbacks))
    if state:
        trainer.load_state_dict(state)
    for index, network_state in (trained_networks or {}).items():
        trainer.member_trainers[index].load_state_dict(network_state)
    run_stage = partial(_run_stage, trainer, callbacks, train_remotely)
    started: list[Callback] = []
    try:
        for callback in callbacks:
            callback.on_fit_start(trainer)
            started.append(callback)
        run_stage(trainer.member_trainers)
        if trainer.is_screening:
            for callback in reversed(callbacks):
                callback.on_screening_end(trainer)
            run_stage(trainer.prepare_selected_candidates())
        if config.model.refit and not skip_refit:
            run_stage(trainer.prepare_refit())
        for callback in reversed(callbacks):
            callback.on_train_end(trainer)
        return assemble_model(trainer)
    except BaseException as error:
        with suppress(Exception):  # if `error` came from an `on_epoch_end`, the remaining rows may raise it again
            trainer.flush_history()
        with ExitStack() as stack:  # every handler runs, even if an earlier one raises
            for callback in started:
                stack.callback(callback.on_exception, trainer, error)
        raise


def train_networks(
    config: ResolvedConfig, splits: DataSplits, selection: slice, callbacks: Sequence[Callback] = ()
) -> dict[int, MemberTrainerState]:
    """Train a `selection` of the networks, so that one `fit_model` can be distributed over several workers."""
    trainer = EnsembleTrainer(config, splits)
    indices = range(len(trainer.member_trainers))[selection]
    _run_stage(trainer, callbacks, None, [trainer.member_trainers[index] for index in indices])
    return {index: trainer.member_trainers[index].state_dict() for index in indices}


def _run_stage(
    trainer: EnsembleTrainer,
    callbacks: Sequence[Callback],
    train_remotely: RemoteTrainer | None,
    networks: Sequence[MemberTrainer],
) -> None:
    if not networks:
        return
    for callback in reversed(callbacks):
        callback.on_stage_start(trainer, networks)
    if train_remotely:
        train_remotely(trainer, networks, partial(_dispatch_step, trainer, callbacks))
    with closing(trainer.iter_steps(networks)) as steps:  # a trained network still extracts its backbone's features
        for _ in steps:
            _dispatch_step(trainer, callbacks)
    trainer.flush_history()


def _dispatch_step(trainer: EnsembleTrainer, callbacks: Sequence[Callback]) -> None:
    trainer.flush_history()
    completed: list[Callback] = []
    try:
        for callback in reversed(callbacks):
            callback.on_step(trainer)
            completed.append(callback)
    except BaseException:
        for callback in completed:
            callback.on_interrupt(trainer)
        raise


def _dispatch_epoch_end(callbacks: Sequence[Callback], row: HistoryRow) -> None:
    for callback in reversed(callbacks):
        callback.on_epoch_end(row)
