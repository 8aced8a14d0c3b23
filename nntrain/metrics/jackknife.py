"""Standard errors of any metric, by the delete-a-group jackknife. Each row's statistics are computed once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.base import Distribution
from nntrain.metrics.base import NESTED_KEYS, TARGETS, MetricAccumulator
from nntrain.stored_format import Metrics

type AccumulatorFactory = Callable[[], MetricAccumulator]


def compute_jackknife_replicates(
    create_accumulator: AccumulatorFactory, distribution: Distribution, encoded: Array, weights: Array, group_count: int
) -> list[Metrics]:
    """Partition the rows at random into up to `group_count` groups, and return the metrics without each group."""
    groups = []
    for rows in np.array_split(np.random.default_rng(0).permutation(len(encoded)), min(group_count, len(encoded))):
        groups.append(create_accumulator())
        groups[-1].update(distribution.take(rows), encoded[rows], weights[rows])
    replicates = []
    for deleted in groups:
        accumulator = create_accumulator()
        for group in groups:
            if group is not deleted:
                accumulator.merge(group)
        replicates.append(accumulator.compute_metrics())
    return replicates


def compute_standard_errors(metrics: Metrics, replicates: Sequence[Metrics], sample_fraction: float = 1.0) -> Metrics:
    """Return the standard error of each scalar in `metrics`, from the `replicates` of a `sample_fraction` of its rows.

    It is None for a metric that is undefined in any replicate, such as the recall of a single positive row.
    """
    errors: Metrics = {}
    for name, value in metrics.items():
        values: list[Any] = [replicate.get(name) for replicate in replicates]
        if name == TARGETS and value:
            errors[name] = {
                target: compute_standard_errors(
                    value[target], [(item or {}).get(target, {}) for item in values], sample_fraction
                )
                for target in value
            }
        elif name not in ("rows", *NESTED_KEYS):
            is_defined = value is not None and len(values) > 1 and None not in values
            errors[name] = math.sqrt((len(values) - 1) * np.var(values) * sample_fraction) if is_defined else None
    return errors
