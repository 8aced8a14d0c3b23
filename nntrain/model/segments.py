"""The metrics of each segment of the evaluated rows, with standard errors and a test for weak segments."""

import math
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.data.segments import Segments, read_segments
from nntrain.dataset import Array
from nntrain.distributions.base import concatenate_rows
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.io.atomic_write import translate_write_errors
from nntrain.io.sources import is_path
from nntrain.metrics.base import SEGMENTS, STANDARD_ERROR, TARGETS, is_higher_better
from nntrain.metrics.jackknife import AccumulatorFactory, compute_jackknife_replicates, compute_standard_errors
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.model.model import Model

MAX_SAMPLE_LOGITS = 1 << 20  # rows x logits in the jackknife samples of all segments
MIN_SAMPLE_ROWS = 200  # of one segment; takes precedence
MAX_TOTAL_GROUPS = 600  # jackknife groups of all segments
MIN_GROUPS = 20  # of one segment, which estimates a standard error to within 16%; takes precedence
MAX_GROUPS = 100  # to within 7%
MIN_WEAK_ROWS = 10  # with fewer, the standard error is too uncertain for a test
MIN_WEAK_DIFFERENCE = 0.05  # relative to the metric of all rows, because many rows make any difference significant
FALSE_ALARM_RATE = 0.05  # the probability that any of several equally good segments is marked as weak

type IndexedPredictions = tuple[Array, HeldOutPredictions]
"""Predictions, with the index of each of their rows in `Segments.labels`."""


def evaluate_source_by(model: Model, data: Any, read_options: Mapping[str, Any], column: str) -> Metrics:
    """Return the metrics of `model` on `data`, with those of each segment of `column`."""

    def iter_predictions(source: Any) -> Iterator[IndexedPredictions]:
        first_row = 0
        for batch in model.read_batches(source, read_options, with_targets=True):
            for dataset, predictions in model.iter_scored_batches([batch.dataset]):
                yield first_row + dataset.row_indices, predictions
            first_row += len(batch.dataset.numeric)

    with _make_rereadable(data) as source:
        segments = read_segments(model.encoder.schema, source, read_options, column)
        return evaluate_segments(model, segments, iter_predictions(source))


def evaluate_segments(model: Model, segments: Segments, batches: Iterable[IndexedPredictions]) -> Metrics:
    """Return the metrics of `batches`, with their standard errors, and the same for each of `segments` that has rows.

    Segments without a natural order are sorted by the primary metric, worst first.
    """
    labels = segments.labels
    row_counts = labels.count_occurrences()
    part_count = int(np.count_nonzero(row_counts)) + 1
    sample_size = max(MAX_SAMPLE_LOGITS // (part_count * model.logit_count), MIN_SAMPLE_ROWS)
    create_accumulator = partial(model.head.create_evaluator, threshold=model.threshold)
    overall, *parts = (_SegmentScorer(create_accumulator, count, sample_size) for count in (len(labels), *row_counts))
    for indices, predictions in batches:
        overall.update(predictions)
        codes = labels.codes[indices]
        order = np.argsort(codes, kind="stable")
        distinct, starts = np.unique(codes[order], return_index=True)
        for code, rows in zip(distinct, np.split(order, starts[1:]), strict=False):
            parts[code].update(predictions.take(rows))
    group_count = min(max(MAX_TOTAL_GROUPS // part_count, MIN_GROUPS), MAX_GROUPS)
    metrics = overall.compute_metrics(group_count)
    pairs = zip(labels.names, parts, strict=True)
    by_name = {name: part.compute_metrics(group_count) for name, part in pairs if part.row_count}
    _mark_weak_segments(model, metrics, list(by_name.values()))
    if not segments.is_ordered:
        by_name = dict(sorted(by_name.items(), key=lambda item: -_get_loss(item[1], model.head.primary_metric)))
    return metrics | {SEGMENTS: by_name}


class _SegmentScorer:
    """Accumulates the metrics of up to `max_row_count` rows, and keeps about `sample_size` for standard errors."""

    def __init__(self, create_accumulator: AccumulatorFactory, max_row_count: int, sample_size: int) -> None:
        self.row_count = 0
        self._create_accumulator = create_accumulator
        self._accumulator = create_accumulator()
        self._sampling_rate = sample_size / max(max_row_count, 1)
        self._rng = np.random.default_rng(0)
        self._samples: list[HeldOutPredictions] = []

    def update(self, predictions: HeldOutPredictions) -> None:
        self._accumulator.update(*predictions)
        self.row_count += len(predictions.weights)
        is_sampled = self._rng.random(len(predictions.weights)) < self._sampling_rate
        self._samples.append(predictions.take(np.flatnonzero(is_sampled)))

    def compute_metrics(self, group_count: int) -> Metrics:
        metrics = self._accumulator.compute_metrics()
        distributions, encoded, weights = zip(*self._samples, strict=True)
        sample = HeldOutPredictions(concatenate_rows(distributions), np.concatenate(encoded), np.concatenate(weights))
        sample_size = len(sample.weights)
        replicates = compute_jackknife_replicates(self._create_accumulator, *sample, group_count) if sample_size else []
        return metrics | {STANDARD_ERROR: compute_standard_errors(metrics, replicates, sample_size / self.row_count)}


def select_target_metrics(metrics: Metrics, target: str) -> Metrics:
    """Return the metrics of `target`, with their standard errors, from the `metrics` of one or several targets."""
    if not metrics.get(TARGETS):
        return metrics
    return metrics[TARGETS][target] | {STANDARD_ERROR: metrics[STANDARD_ERROR][TARGETS][target]}


def _mark_weak_segments(model: Model, overall: Metrics, segments: list[Metrics]) -> None:
    """Set "weak" in each of `segments`: whether the primary metric of any target is significantly worse than `overall`.

    The one-sided tests have a Bonferroni correction for the number of segments and targets.
    """
    min_z_score = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / (len(segments) * len(model.targets.names)))
    for segment in segments:
        segment["weak"] = False
        for target, head in zip(model.targets.names, model.head.target_heads, strict=True):
            target_metrics = (select_target_metrics(metrics, target) for metrics in (segment, overall))
            is_weak = _compute_z_score(*target_metrics, metric=head.primary_metric) > min_z_score
            segment["weak"] |= is_weak
            if segment.get(TARGETS):
                segment[TARGETS][target]["weak"] = is_weak


def _compute_z_score(segment: Metrics, overall: Metrics, *, metric: str) -> float:
    """Return by how many standard errors `metric` is worse in `segment` than in `overall`, which includes its rows.

    The result is 0 if the segment or the difference is too small for a test.
    """
    segment_error, overall_error = (metrics[STANDARD_ERROR][metric] for metrics in (segment, overall))
    if segment_error is None or overall_error is None or not MIN_WEAK_ROWS <= segment["rows"] < overall["rows"]:
        return 0.0
    fraction = segment["rows"] / overall["rows"]
    other_variance = max(overall_error**2 - (fraction * segment_error) ** 2, 0)
    error = math.sqrt(((1 - fraction) * segment_error) ** 2 + other_variance)
    difference = _get_loss(segment, metric) - _get_loss(overall, metric)
    return difference / error if error and difference > MIN_WEAK_DIFFERENCE * abs(overall[metric]) else 0.0


def _get_loss(metrics: Metrics, name: str) -> float:
    """Return the metric `name` with the sign for which higher is worse, or -inf if it is undefined."""
    if metrics[name] is None:
        return -math.inf
    return -metrics[name] if is_higher_better(name) else metrics[name]


@contextmanager
def _make_rereadable(data: Any) -> Iterator[Any]:
    """Yield `data`, or a temporary copy of it if it is standard input or a pipe."""
    is_stdin = is_path(data) and str(data) == "-"
    if not (is_stdin or (is_path(data) and Path(data).is_fifo())):
        yield data
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "standard input" if is_stdin else Path(data).name)
        with (
            translate_write_errors(path),
            open(sys.stdin.fileno() if is_stdin else data, "rb", closefd=not is_stdin) as pipe,
            path.open("wb") as file,
        ):
            shutil.copyfileobj(pipe, file)
        yield path
