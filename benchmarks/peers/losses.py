"""Define the losses that neither PyTorch nor JAX provides, once for both libraries."""

from workloads import QUANTILE_LEVELS, STUDENT_T_DEGREES, TWEEDIE_POWER

TWEEDIE_TERM_COUNT = 16  # enough for the workload's targets; nntrain adapts the count to each row


def compute_mixture_nll(logits, targets, array_module, logsumexp):
    """Return the negative log-likelihood of each row of `targets` (rows, outputs), up to a constant.

    For each component, `logits` has a mixing logit, then the means, then the log standard deviations of the outputs.
    """
    output_count = targets.shape[1]
    logits = logits.reshape(len(logits), -1, 1 + 2 * output_count)
    mixing_logits = logits[:, :, 0]
    means = logits[:, :, 1 : 1 + output_count]
    stds = 1e-3 + array_module.exp(logits[:, :, 1 + output_count :])
    component_nll = (0.5 * ((means - targets[:, None]) / stds) ** 2 + array_module.log(stds)).sum(2)
    return logsumexp(mixing_logits, 1) - logsumexp(mixing_logits - component_nll, 1)


def build_likelihood_losses(array_module, lgamma, logsumexp, softplus):
    """Return, by output type, a function from `logits` and (rows, 1) `targets` to row losses, up to a constant."""
    exp, log, where = array_module.exp, array_module.log, array_module.where

    def compute_poisson_nll(logits, targets):
        return exp(logits) - targets * logits

    def compute_negative_binomial_nll(logits, targets):
        log_size = -logits[:, 1:]
        size = exp(log_size)
        log_odds = logits[:, :1] - log_size
        return lgamma(size) - lgamma(size + targets) + (size + targets) * softplus(log_odds) - targets * log_odds

    def compute_gamma_nll(logits, targets):
        log_x = log(targets) - logits[:, :1] - logits[:, 1:]
        shape = exp(-logits[:, 1:])
        return lgamma(shape) + exp(log_x) - shape * log_x

    def compute_tweedie_nll(logits, targets):
        power = TWEEDIE_POWER
        shape = (2 - power) / (power - 1)
        counts = array_module.arange(1.0, TWEEDIE_TERM_COUNT + 1)
        rate = exp((2 - power) * logits[:, :1] - logits[:, 1:]) / (2 - power)
        inverse_scale = exp((1 - power) * logits[:, :1] - logits[:, 1:]) / (power - 1)
        x = where(targets > 0, targets, 1.0) * inverse_scale
        terms = counts * (log(rate) + shape * log(x)) - (lgamma(counts + 1) + lgamma(counts * shape))
        return rate + where(targets > 0, x - logsumexp(terms, 1)[:, None], 0.0)

    def compute_student_t_nll(logits, targets):
        z = (targets - logits[:, :1]) * exp(-logits[:, 1:])
        return logits[:, 1:] + (STUDENT_T_DEGREES + 1) / 2 * array_module.log1p(z * z / STUDENT_T_DEGREES)

    def compute_pinball_loss(logits, targets):
        medians = logits[:, :1]
        gaps = softplus(logits[:, 1:])
        residuals = targets - array_module.hstack([medians - gaps[:, :1], medians, medians + gaps[:, 1:]])
        levels = array_module.asarray(QUANTILE_LEVELS)
        return residuals * where(residuals < 0, levels - 1, levels)

    return {
        "poisson": compute_poisson_nll,
        "negative_binomial": compute_negative_binomial_nll,
        "gamma": compute_gamma_nll,
        "tweedie": compute_tweedie_nll,
        "student_t": compute_student_t_nll,
        "quantile": compute_pinball_loss,
    }
