"""Training in the evidence framework, which re-estimates the weight decays and the noise after each epoch.

An epoch is up to `ITERATIONS_PER_EPOCH` iterations of a full-batch optimizer. Each epoch logs its evidence, so that
early stopping can keep the weights with the highest evidence.

MacKay's update treats the curvature as constant, which is exact for a linear model. With hidden layers, smaller weights
also reduce the curvature, so the update underestimates the decays, which then drift toward lower evidence and
overfitting. Such a network therefore starts with doubled re-estimates, and switches between doubled and unmodified
re-estimates whenever the evidence stops increasing.
"""

import math
from collections.abc import Generator

import numpy as np

from nntrain.stored_format import EvidenceMethodState
from nntrain.training.early_stopping import LOG_EVIDENCE
from nntrain.training.full_batch import FullBatchMethod
from nntrain.uncertainty.laplace.evidence import Evidence
from nntrain.uncertainty.laplace.linearization import Linearization
from nntrain.uncertainty.laplace.priors import Precisions, Priors

ITERATIONS_PER_EPOCH = 40
INITIAL_PRECISION_RATIO = 0.1  # alpha / beta. It is small, because weights that decay to 0 early never recover
MAX_DECAY_GROWTH = 2  # the factor by which a weight decay may increase in one epoch, for the same reason
MIN_LOG_EVIDENCE_GAIN = 0.01
GRADIENT_TOLERANCE = 1e-6  # of the log evidence with respect to the log precisions
CONVERGED_STOP_REASON = "the evidence reached its peak"  # stored in checkpoints and in metrics.json


class EvidenceMethod:
    """A `TrainingMethod` that sets the weight decays of `full_batch`.

    `extra_metrics` holds the history columns of the most recent epoch, and is updated in place.
    """

    def __init__(self, full_batch: FullBatchMethod, priors: Priors, thread_count: int | None = None) -> None:
        objective = full_batch.objective
        head = full_batch.network.head
        self.full_batch = full_batch
        self.priors = priors
        self.linearization = Linearization(full_batch.network, objective.dataset, objective.loss, thread_count)
        self.iteration_count = 0  # in the current epoch
        self.should_double_decays = True
        self.previous_log_evidence = -math.inf
        self.learning_rate: float | None = None
        self.stop_reason: str | None = None
        self.extra_metrics: dict[str, float | None] = {LOG_EVIDENCE: None, "effective_parameters": None}
        alphas = np.full(priors.group_count, INITIAL_PRECISION_RATIO)
        betas = np.ones(head.logit_count if head.needs_noise else 1)
        self._set_precisions(Precisions(alphas, betas, len(objective.dataset)))

    def run_epoch(self, completed_epochs: int) -> Generator[float, None, float]:
        while True:
            loss = yield from self.full_batch.run_epoch(completed_epochs)
            self.iteration_count += 1
            self.learning_rate = self.full_batch.learning_rate
            if self.full_batch.stop_reason or self.iteration_count >= ITERATIONS_PER_EPOCH:
                break
            yield self.iteration_count / ITERATIONS_PER_EPOCH
        if math.isfinite(loss):
            self._update_precisions()
        return loss

    def observe_score(self, score: float) -> None:
        """Ignore `score`, because the precisions depend only on the training rows."""

    def state_dict(self) -> EvidenceMethodState:
        return {
            "iterations": self.iteration_count,
            "doubling": self.should_double_decays,
            "last_evidence": self.previous_log_evidence,
            "ending": self.stop_reason,
            "precisions": self.precisions.state_dict(),
            "batch": self.full_batch.state_dict(),
        }

    def load_state_dict(self, state: EvidenceMethodState) -> None:
        self.iteration_count = state["iterations"]
        self.should_double_decays = state["doubling"]
        self.previous_log_evidence = state["last_evidence"]
        self.stop_reason = state["ending"]
        self._set_precisions(Precisions.from_state_dict(state["precisions"]))
        self.full_batch.load_state_dict(state["batch"])

    def _update_precisions(self) -> None:
        """Log the evidence at the current weights, test for convergence, and set the next epoch's precisions."""
        evidence = Evidence(self.linearization, self.priors)
        approximation = evidence.approximate_posterior(evidence.rescale_precisions(self.precisions))
        reestimated = evidence.reestimate_precisions(approximation)
        log_evidence = evidence.compute_log_evidence(approximation)
        self.extra_metrics[LOG_EVIDENCE] = log_evidence
        self.extra_metrics["effective_parameters"] = approximation.effective_parameter_count
        gradient_norm = evidence.compute_gradient_norm(self.precisions, reestimated)
        if self.full_batch.stop_reason and gradient_norm < GRADIENT_TOLERANCE:
            self.stop_reason = CONVERGED_STOP_REASON
        if log_evidence < self.previous_log_evidence + MIN_LOG_EVIDENCE_GAIN:
            self.should_double_decays = not self.should_double_decays
        self.iteration_count = 0
        self.previous_log_evidence = log_evidence
        has_hidden_layers = len(self.full_batch.network.blocks) > 1
        self._set_precisions(self._adjust_for_hidden_layers(reestimated) if has_hidden_layers else reestimated)

    def _adjust_for_hidden_layers(self, reestimated: Precisions) -> Precisions:
        """Double the decays of `reestimated` if `should_double_decays` is set, and limit their growth."""
        alphas = 2 * reestimated.groups if self.should_double_decays else reestimated.groups
        scale_ratio = reestimated.decay_scale / self.precisions.decay_scale
        max_alphas = MAX_DECAY_GROWTH * self.precisions.groups * scale_ratio
        return reestimated._replace(groups=np.minimum(alphas, max_alphas))

    def _set_precisions(self, precisions: Precisions) -> None:
        self.precisions = precisions
        self.full_batch.set_decays(self.priors.apply_precisions(precisions, self.full_batch.network))
