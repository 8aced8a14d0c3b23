"""Training with a full-batch optimizer: each epoch is one iteration on the whole dataset."""

from collections.abc import Generator
from typing import Any

from nntrain.dataset import Array
from nntrain.network.passes import Objective
from nntrain.optimizers.full_batch import FullBatchOptimizer, dot
from nntrain.stored_format import FullBatchMethodState
from nntrain.training.weight_decay import add_l2_penalty


class FullBatchMethod:
    """A `TrainingMethod` that minimizes `objective` plus an L2 penalty with one coefficient in `decays` per weight.

    The `learning_rate` that it reports is the optimizer's most recent step length.
    """

    def __init__(self, optimizer: FullBatchOptimizer[Any], objective: Objective, decays: Array) -> None:
        self.optimizer = optimizer
        self.objective = objective
        self.network = objective.network
        self.learning_rate: float | None = None
        self.stop_reason: str | None = None
        self.set_decays(decays)

    def set_decays(self, decays: Array) -> None:
        """Set the L2 coefficients to `decays`. The next epoch resets the optimizer's stale curvature estimate."""
        self.decays = decays
        self._penalized_objective = add_l2_penalty(self.objective, decays)
        self._is_initialized = False

    def run_epoch(self, completed_epochs: int) -> Generator[float, None, float]:
        yield from ()  # no progress is reported, because a line search cannot be checkpointed
        if not self._is_initialized:
            self.optimizer.initialize_state(self._penalized_objective, self.network.get_parameter_vector())
            self._is_initialized = True
        try:
            stop_reason = self.optimizer.step(self._penalized_objective)
        finally:  # the network holds the last trial's weights, which may be rejected or interrupted by a second Ctrl-C
            self.network.set_parameter_vector(self.optimizer.point.weights)
        self.stop_reason = stop_reason.value if stop_reason else None
        self.learning_rate = self.optimizer.step_length
        self.objective.update_running_stats()
        weights, loss, _ = self.optimizer.point
        if self._penalized_objective is self.objective:
            return loss
        return loss - dot(self.decays * weights, weights) / 2

    def observe_score(self, score: float) -> None:
        """Ignore `score`, because there is no learning-rate schedule."""

    def state_dict(self) -> FullBatchMethodState:
        return {"ending": self.stop_reason, "optimizer": self.optimizer.state_dict() if self._is_initialized else None}

    def load_state_dict(self, state: FullBatchMethodState) -> None:
        self.stop_reason = state["ending"]
        self._is_initialized = state["optimizer"] is not None
        if self._is_initialized:
            self.optimizer.load_state_dict(state["optimizer"])
