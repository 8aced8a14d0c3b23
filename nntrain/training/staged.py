"""Two-stage training, such as Adam to approach a minimum followed by L-BFGS to converge to it."""

from collections.abc import Generator

from nntrain.network.network import Network
from nntrain.stored_format import StagedMethodState
from nntrain.training.early_stopping import EarlyStopping
from nntrain.training.trainer import TrainingMethod


class StagedMethod:
    """A `TrainingMethod` that runs `first_method` for `first_stage_epochs`, and then `second_method`.

    If `early_stopping` triggers in the first stage, the second stage starts immediately from the best weights. The
    second stage always starts with the early-stopping counter at 0.
    """

    def __init__(
        self,
        first_method: TrainingMethod,
        first_stage_epochs: int,
        second_method: TrainingMethod,
        network: Network,
        early_stopping: EarlyStopping | None,
    ) -> None:
        self.methods = (first_method, second_method)
        self.network = network
        self.early_stopping = early_stopping
        self.remaining_first_stage_epochs = first_stage_epochs
        self.learning_rate = first_method.learning_rate
        self.stop_reason = first_method.stop_reason

    @property
    def active_method(self) -> TrainingMethod:
        first_method, second_method = self.methods
        return first_method if self.remaining_first_stage_epochs > 0 else second_method

    def run_epoch(self, completed_epochs: int) -> Generator[float, None, float]:
        loss = yield from self.active_method.run_epoch(completed_epochs)
        self.learning_rate = self.active_method.learning_rate
        self.stop_reason = self.active_method.stop_reason
        return loss

    def observe_score(self, score: float) -> None:
        self.active_method.observe_score(score)
        if self.remaining_first_stage_epochs == 0:
            return
        self.remaining_first_stage_epochs -= 1
        if self.early_stopping is None:
            return
        if self.early_stopping.should_stop:
            self.remaining_first_stage_epochs = 0
            self.network.storage[:] = self.early_stopping.best_storage
        if self.remaining_first_stage_epochs == 0:
            self.early_stopping.epochs_without_improvement = 0

    def state_dict(self) -> StagedMethodState:
        return {"epochs_left": self.remaining_first_stage_epochs, "stage": self.active_method.state_dict()}

    def load_state_dict(self, state: StagedMethodState) -> None:
        self.remaining_first_stage_epochs = state["epochs_left"]
        self.active_method.load_state_dict(state["stage"])
        self.stop_reason = self.active_method.stop_reason
