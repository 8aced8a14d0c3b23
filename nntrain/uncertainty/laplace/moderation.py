"""Chooses the fraction of the posterior covariance that moderates a classifier's probabilities.

If the classes are nearly separable, the true posterior is skewed: the log odds may be much larger than at the mode, but
hardly smaller. The Gaussian approximation is symmetric, so it makes every prediction underconfident. Approximate
leave-one-out cross-validation measures this bias.
"""

import numpy as np

from nntrain.distributions.functions import log_sigmoid
from nntrain.heads.laplace import moderate_log_odds
from nntrain.uncertainty.laplace.linearization import Linearization
from nntrain.uncertainty.laplace.posterior import Posterior

COVARIANCE_SCALES = np.array([1, 0.3, 0.1, 0.03, 0.01])
MIN_LEVERAGE_COMPLEMENT = 1e-3


def choose_covariance_scale(posterior: Posterior, linearization: Linearization) -> float:
    """Return the element of `COVARIANCE_SCALES` with the highest leave-one-out log-likelihood.

    Let a row's true class have log odds a with variance v, and let q = sigmoid(-a). One Newton step that removes the
    row yields v' = v / (1 - q (1 - q) v) and a' = a - q v'.
    """
    log_likelihoods = np.zeros(len(COVARIANCE_SCALES))
    for batch, logits, sample_weights in linearization.iter_batches():
        assert batch.targets is not None
        for log_odds, direction in posterior.laplace_support.iter_true_log_odds(logits, batch.targets):
            variances = posterior.compute_variance(batch, direction)
            error_probabilities = np.exp(log_sigmoid(-log_odds))
            leverages = error_probabilities * (1 - error_probabilities) * variances
            variances /= np.maximum(1 - leverages, MIN_LEVERAGE_COMPLEMENT)
            held_out_log_odds = log_odds - error_probabilities * variances
            moderated = moderate_log_odds(held_out_log_odds, COVARIANCE_SCALES[:, None] * variances)
            log_likelihoods += log_sigmoid(moderated) @ sample_weights
    return float(COVARIANCE_SCALES[log_likelihoods.argmax()])
