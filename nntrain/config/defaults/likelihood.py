"""Selects the head of a table's numeric target from its support, and from held-out rows. See docs/likelihoods.md."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.ensemble import choose_train_weight, is_bagged
from nntrain.config.heads import (
    GammaSpec,
    HeadSpec,
    LinearSpec,
    MomentsSpec,
    NegativeBinomialSpec,
    PoissonSpec,
    TweedieSpec,
)
from nntrain.dataset import Array, Dataset, InputSpec, iter_weighted_targets, sample_dataset
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.heads.target_dataset import TargetDataset
from nntrain.heads.targets import NumericTargets
from nntrain.io.table import find_by_name
from nntrain.layers.ridge import MAX_DESIGN_COLUMNS, build_design, fit_line, select_one_hot_columns
from nntrain.rng import make_rng

MAX_PROBE_ROWS = 6000
MAX_PROBE_VALUES = 1 << 19
MIN_PROBE_ROWS = 12
MIN_ROWS_FOR_VARYING_NOISE = 300
MAX_DUPLICATE_FRACTION = 0.2  # with more, early stopping favors memorization, and training residuals hide the noise
MIN_STD = 1e-3  # in standard deviations of the target
MIN_RELATIVE_MEAN = 0.1  # of a probe's prediction, as a fraction of the mean target
MIN_GAIN = 3.0  # in nats over all held-out rows, for which a choice replaces a simpler one
MAX_MEAN_COUNT = 1000  # larger integers, such as prices, are amounts
MAX_POISSON_MEAN = 2  # above it, a count might be much less noisy than the probe suggests
MIN_COUNT_DISPERSION = 0.5  # variance / mean. Positive integers with less, such as ratings, are amounts
VARIANCE_POWERS = (0.0, 0.5, 1.0, 1.5, 2.0)
TWEEDIE_POWERS = (1.5, 1.1, 1.3, 1.7, 1.9)
COUNT_DISPERSIONS = (0.0, 0.01, 0.1, 0.3, 1.0, 3.0)
INTEGER_TOLERANCE = 1e-6


class TargetSupport(NamedTuple):
    minimum: float
    is_integer: bool


class Probe(NamedTuple):
    """The targets of held-out rows and the predictions of a ridge regression, in the original units."""

    values: Array
    means: Array
    weights: Array  # with a mean of 1
    mean_target: float

    @property
    def positive_means(self) -> Array:
        return np.maximum(self.means, MIN_RELATIVE_MEAN * self.mean_target)

    def fit_variances(self, power: float) -> Array:
        """Return the variances that are proportional to mean^`power`, with Pearson's estimate of the dispersion."""
        shapes = (self.positive_means / self.mean_target) ** power
        dispersion = np.mean(self.weights * (self.values - self.positive_means) ** 2 / shapes)
        return shapes * max(dispersion, (MIN_STD * self.mean_target) ** 2)

    def score_family(self, spec: TweedieSpec | NegativeBinomialSpec, variances: Array) -> float:
        """Return the log-likelihood of the distribution of `spec` with the probe's means and these `variances`."""
        head = spec.build_family(NumericTargets(("target",), np.zeros(1), np.ones(1)))
        moments = (array[:, None, None] for array in (self.positive_means, np.sqrt(variances)))
        distribution = head.build_distribution(np.zeros((len(variances), 1)), *moments)
        return float(self.weights @ distribution.compute_log_density(self.values[:, None]))


def select_heads(config: Config, splits: DataSplits) -> Config:
    """Return `config` with a head for each numeric target that has none, unless the linear head suits it."""
    targets = splits.encoder.targets
    named = config.model.outputs or {}
    selected = {}
    for index, (name, target) in enumerate(zip(targets.names, targets.by_target, strict=True)):
        is_automatic = isinstance(target, NumericTargets) and not find_by_name(named, name)
        if is_automatic and (spec := _choose_head(config, splits, index)):
            selected[name] = spec
    if not selected:
        return config
    if len(targets.names) == 1 and not named:
        return config.with_model(output=selected[targets.names[0]])
    return config.with_model(outputs=named | selected)


def _choose_head(config: Config, splits: DataSplits, target_index: int) -> HeadSpec | None:
    """Return the head for the numeric target at `target_index`, or None if it is the linear head."""
    target = splits.encoder.targets.by_target[target_index]
    has_exposure = splits.encoder.input_spec.has_exposure
    if target.log and not has_exposure:
        return None
    if has_exposure and target.unscaled_stds is None:  # `split_dataset` standardized it for its negative values
        return None
    # A head without moments rejects a target outside its support, so it must also admit those of the test rows.
    datasets = [dataset for name, dataset in splits.datasets.items() if has_exposure or name != "test"]
    support = _find_support(datasets, target, target_index)
    has_held_out_rows = bool(splits.validation) or is_bagged(config, splits)
    has_enough_rows = has_held_out_rows and len(splits.train) >= MIN_ROWS_FOR_VARYING_NOISE
    is_varying = has_enough_rows and (choose_train_weight(splits.split_keys) or 0) <= MAX_DUPLICATE_FRACTION
    if support.minimum < 0 and not has_enough_rows:
        return None
    probe = _run_probe(TargetDataset(splits.train, target_index), splits.encoder.input_spec, target, config.seed)
    if probe is None or (support.minimum >= 0 and probe.mean_target <= 0):
        return TweedieSpec(type="tweedie") if has_exposure else None
    std = np.sqrt(np.mean(probe.weights * (probe.values - probe.means) ** 2)) / target.scale[0]
    moments = MomentsSpec(std=float(f"{np.clip(std, MIN_STD, 1):.2g}"), varying=is_varying)
    if support.minimum < 0:
        return LinearSpec(type="linear", moments=moments)
    variance_power = _choose_variance_power(probe)
    spec = _choose_family(probe, support, variance_power, has_exposure)
    if has_exposure:
        return spec
    update = {"variance_power": variance_power, "varying": is_varying and not isinstance(spec, PoissonSpec)}
    return spec.model_copy(update={"moments": moments.model_copy(update=update)})


def _find_support(datasets: Iterable[Dataset], target: NumericTargets, target_index: int) -> TargetSupport:
    minimum = np.inf
    is_integer = True
    for encoded, _ in chain.from_iterable(map(iter_weighted_targets, datasets)):
        values = target.decode_amounts(encoded[:, target_index])
        minimum = np.nanmin(values, initial=minimum)
        is_integer = is_integer and not (np.abs(values - np.round(values)) > INTEGER_TOLERANCE).any()
    return TargetSupport(float(minimum), is_integer)


def _run_probe(train: Dataset, inputs: InputSpec, target: NumericTargets, seed: int) -> Probe | None:
    """Fit a ridge regression to two thirds of a sample of `train`, and predict the rest.

    With an exposure, the regression predicts the rate. It predicts a constant if the inputs do not allow a line.
    Return None if no row has a weight.
    """
    if not len(train):
        return None
    rows = sample_dataset(train, min(MAX_PROBE_ROWS, max(MAX_PROBE_VALUES // int(np.prod(inputs.shape) + 1), 100)))
    assert rows.targets is not None
    values = target.decode_amounts(rows.targets[:, 0])
    exposures = np.ones(len(rows)) if rows.log_exposures is None else np.exp(rows.log_exposures[:, 0])
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    is_used = (weights > 0) & ~find_dominant_rows(values[:, None] - np.sort(values)[len(values) // 2])
    fitted = held_out = make_rng(seed, "head").permutation(np.flatnonzero(is_used))
    if not len(fitted):
        return None
    rates = np.full(len(rows), weights[fitted] @ values[fitted] / (weights[fitted] @ exposures[fitted]))
    mean_target = float(np.average(values[fitted], weights=weights[fitted]))
    has_line = inputs.outlier_limits is not None and inputs.shape[0] <= min(MAX_DESIGN_COLUMNS, len(fitted) / 2)
    if has_line and len(fitted) >= MIN_PROBE_ROWS:
        held_out, fitted = np.split(fitted, [len(fitted) // 3])
        columns = select_one_hot_columns(inputs, len(fitted))
        scale = np.std(values / exposures) or 1.0
        rate_rows = replace(rows, targets=(values / exposures / scale)[:, None], weights=weights * exposures)
        line = fit_line(rate_rows.take(fitted), inputs, columns)
        rates = scale * (build_design(rows, inputs, columns)[0] @ line.weight[0] + line.bias[0])
        held_out = held_out[~find_dominant_rows((values - rates * exposures)[held_out, None])]
    return Probe(
        values[held_out], (rates * exposures)[held_out], weights[held_out] / weights[held_out].mean(), mean_target
    )


def _select_best(candidates: tuple[float, ...], scores: list[float]) -> float:
    """Return the candidate with the highest score, or the first one unless that is `MIN_GAIN` lower."""
    best = int(np.argmax(scores))
    return candidates[best if scores[best] > scores[0] + MIN_GAIN else 0]


def _choose_variance_power(probe: Probe) -> float:
    """Return the power of the mean that explains the squared residuals best, by their Gaussian log-likelihood."""
    scores = [-0.5 * float(probe.weights @ np.log(probe.fit_variances(power))) for power in VARIANCE_POWERS]
    return _select_best(VARIANCE_POWERS, scores)


def _choose_family(
    probe: Probe, support: TargetSupport, variance_power: float, has_exposure: bool
) -> PoissonSpec | NegativeBinomialSpec | GammaSpec | TweedieSpec:
    means = probe.positive_means
    has_zeros = support.minimum == 0
    is_dispersed = probe.fit_variances(0)[0] >= MIN_COUNT_DISPERSION * probe.mean_target
    if support.is_integer and probe.mean_target <= MAX_MEAN_COUNT and (has_zeros or is_dispersed):
        spec = NegativeBinomialSpec(type="negative_binomial")
        scores = [probe.score_family(spec, means + dispersion * means**2) for dispersion in COUNT_DISPERSIONS]
        is_poisson = not _select_best(COUNT_DISPERSIONS, scores)
        is_rare = is_dispersed and probe.mean_target <= MAX_POISSON_MEAN
        return PoissonSpec(type="poisson") if is_poisson and (has_exposure or is_rare) else spec
    if not has_zeros:
        return GammaSpec(type="gamma")
    scores = [
        probe.score_family(
            TweedieSpec(type="tweedie", power=power), probe.fit_variances(power if has_exposure else variance_power)
        )
        for power in TWEEDIE_POWERS
    ]
    return TweedieSpec(type="tweedie", power=_select_best(TWEEDIE_POWERS, scores))
