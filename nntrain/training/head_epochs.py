"""Training whose first epoch, and possibly whose last epoch, only fits the head of the network."""

from collections.abc import Callable, Generator

from nntrain.stored_format import MethodState
from nntrain.training.minibatch import MinibatchMethod
from nntrain.training.trainer import TrainingMethod

type HeadFit = Callable[[], Generator[float, None, float]]
"""Like `TrainingMethod.run_epoch`. It changes the network only after its last yield, as a resumed run repeats it."""


class HeadEpochMethod:
    """A `TrainingMethod` that runs `fit_head`, then `method` for `method_epochs`, and then `fit_head` again."""

    def __init__(self, fit_head: HeadFit, method: TrainingMethod, method_epochs: int) -> None:
        self.fit_head = fit_head
        self.method = method
        self.method_epochs = method_epochs
        self.learning_rate: float | None = None
        self.stop_reason: str | None = None

    def run_epoch(self, completed_epochs: int) -> Generator[float, None, float]:
        if not 0 < completed_epochs <= self.method_epochs:
            self.learning_rate = None
            if isinstance(self.method, MinibatchMethod):  # the memory of its activations is needed for the features
                self.method.train_step.executor.release_buffers()
            return (yield from self.fit_head())
        loss = yield from self.method.run_epoch(completed_epochs - 1)
        self.learning_rate = self.method.learning_rate
        self.stop_reason = self.method.stop_reason
        return loss

    def observe_score(self, score: float) -> None:
        self.method.observe_score(score)

    def state_dict(self) -> MethodState:
        return self.method.state_dict()

    def load_state_dict(self, state: MethodState) -> None:
        self.method.load_state_dict(state)
        self.stop_reason = self.method.stop_reason
