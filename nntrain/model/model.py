"""A trained model: the encoder, the members and the calibration, as stored in model.h5."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.concurrency import ForkGuard, Synchronized
from nntrain.config.model import ModelSpec
from nntrain.data.inference_data import Batch, read_batches
from nntrain.dataset import Array, ArrayDataset
from nntrain.distributions.base import Distribution
from nntrain.errors import ConfigError, DataError
from nntrain.heads.base import Head
from nntrain.heads.calibration import CalibrationCurve, HeldOutPredictions, compute_curve_factors
from nntrain.heads.columns import ColumnOptions
from nntrain.heads.targets import Targets
from nntrain.io.archive import save_archive
from nntrain.io.migration import migrate_tree
from nntrain.model.ensemble_predictor import EnsemblePredictor
from nntrain.model.member import Member, load_member
from nntrain.model.prediction_columns import concatenate_batches, prepend_kept_columns
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.fast_path import count_matrix_values, extract_raw_inputs, get_single_row
from nntrain.preprocessing.scaler import MIN_BLOCK_SCALING_VALUES
from nntrain.stored_format import FORMAT_VERSION, InputSummary, Metrics, ModelState, ReferenceState
from nntrain.uncertainty.distance import TrainingRange

if TYPE_CHECKING:
    from nntrain.model.matrix_predictor import MatrixPredictor
    from nntrain.model.row_predictor import RowPredictor
    from nntrain.preprocessing.drift.report import DriftReport

MAX_BATCH_VALUES = 1 << 19  # rows x logits of all members, so that memory use does not grow with the file
MAX_BATCH_ROWS = 1 << 15  # enough to amortize waking a thread, while a narrow output stays in cache
MIN_BATCH_ROWS = 256  # enough to amortize the overhead of each column, of which there is one for each class
MAX_SAMPLES = 100_000

_fork_guard = ForkGuard()


@dataclass(repr=False)
class Model:
    """A weighted mixture of `members`, each with its own architecture.

    The `data` of `predict` and `evaluate` is a path, a data frame, an Arrow table, a dict of columns or an array. Their
    keyword `options` are the read options of the `data` config block, such as `separator=";"`.
    """

    encoder: Encoder
    spec: ModelSpec  # the resolved `model` block
    members: list[Member]
    seed: int = 0
    calibration: float | Array | None = None  # the factor of `Distribution.calibrate`, or that of each head
    threshold: float | None = None  # for two classes: the minimum probability at which the positive class is predicted
    validation_metrics: Metrics | None = None  # out of fold, cross-fitted, or from before a refit: not recomputable
    training_range: TrainingRange | None = None  # with `model.distance_aware`
    reference: ReferenceState | None = None  # the synthetic rows against which predictions are explained
    has_estimated_metrics: bool = False  # see `ModelState.estimated`
    input_summary: InputSummary | None = None  # histograms of the training inputs; None before format 4
    calibration_curves: Sequence[CalibrationCurve | None] = ()  # empty, or a factor on `calibration` by target
    threshold_shortfall: str | None = None  # set by a fit whose threshold does not reach the required value
    run: Path | None = None  # the run directory that it was loaded from or saved to
    metrics: dict[str, Any] = field(default_factory=dict)  # the contents of that directory's metrics.json

    def __repr__(self) -> str:
        return f"<nntrain.Model of {', '.join(self.targets.names)}: {self.parameter_count:,} parameters>"

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_model, (self.state_dict(), FORMAT_VERSION)

    @property
    def targets(self) -> Targets:
        return self.encoder.targets

    @cached_property
    def primary_member(self) -> Member:
        """The first member with the largest mixture weight, for views that display a single network."""
        return max(self.members, key=lambda member: member.weight)

    @property
    def head(self) -> Head:
        """The head that defines the model's metrics and prediction columns."""
        return self.primary_member.head

    @property
    def calibration_factor(self) -> float | Array:
        return 1.0 if self.calibration is None else self.calibration

    @property
    def member_weights(self) -> Array:
        """The (members,) mixture weights, which sum to 1."""
        return self._predictor.weights

    @property
    def parameter_count(self) -> int:
        return sum(member.network.parameter_count for member in self.members)

    @cached_property
    def logit_count(self) -> int:
        """The number of logits that all members together compute for one row."""
        return sum(member.head.logit_count for member in self.members)

    def predict(
        self,
        data: Any,
        *,
        quantiles: Sequence[float] = (),
        samples: int = 0,
        components: bool = False,
        explain: bool = False,
        threshold: float | None = None,
        **options: Any,
    ) -> dict[str, Array]:
        """Return the columns of `nntrain predict`, each with one value for each row of `data`."""
        threshold = self.threshold if threshold is None else self._validate_threshold(threshold)
        has_no_levels = type(quantiles) is tuple and not quantiles
        is_default = has_no_levels and not (samples or components or explain or options)
        row = get_single_row(data) if is_default else None
        if row is not None and (columns := self._row_predictor(row, threshold)):
            return columns
        levels = () if has_no_levels else np.ravel(quantiles).tolist()
        column_options = self.make_column_options(levels, samples, components, explain)._replace(threshold=threshold)
        with _fork_guard:
            return concatenate_batches(self.iter_predictions(data, _validate_read_options(options), column_options))

    def evaluate(self, data: Any, *, threshold: float | None = None, by: str | None = None, **options: Any) -> Metrics:
        """Return the metrics of `nntrain eval` on `data`, with those of each segment of the column `by`."""
        model = self.with_threshold(threshold)
        read_options = _validate_read_options(options)
        with _fork_guard:
            if by is not None:
                from nntrain.model.segments import evaluate_source_by

                return evaluate_source_by(model, data, read_options, by)
            batches = self.read_batches(data, read_options, with_targets=True)
            return model.compute_metrics(batch.dataset for batch in batches)

    def with_threshold(self, threshold: float | None) -> Model:
        """Return a model with the same members and the decision `threshold`, or this model if `threshold` is None."""
        if threshold is None:
            return self
        model = replace(self, threshold=self._validate_threshold(threshold), validation_metrics=None, metrics={})
        model._predictor = self._predictor
        return model

    def _validate_threshold(self, threshold: float) -> float:
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            hint = "pass a number from 0 to 1, such as 0.3"
            raise ConfigError(f"--threshold: {threshold!r} is not a probability", hint=hint)
        if not self.head.positive_classes or not self.head.is_probabilistic:
            cause = "--threshold: the model does not predict the probability of a target with 2 classes"
            raise ConfigError(cause, hint="remove this option")
        return float(threshold)

    def measure_drift(self, data: Any, *, ignore: str | Sequence[str] = (), **options: Any) -> DriftReport:
        """Return the result of `nntrain drift --json` for `data`, without the input columns in `ignore`."""
        from nntrain.preprocessing.drift.report import DriftMonitor

        if self.input_summary is None:
            raise DataError(
                f"{self.run or 'the model'} was saved by an earlier version of nntrain, without the summaries of its "
                "training inputs that drift requires",
                hint="repeat its `nntrain fit` command with --resume, which adds them without training, or retrain it",
            )
        monitor = DriftMonitor(self.encoder, self.input_summary, [ignore] if isinstance(ignore, str) else ignore)
        with _fork_guard:
            for _ in self.read_batches(data, _validate_read_options(options), with_targets=False, monitor=monitor):
                pass
        return monitor.build_report()

    def read_batches(self, data: Any, read_options: Mapping[str, Any], **options: Any) -> Iterator[Batch]:
        """Yield the encoded batches of `data`, and warn about drift. `options` are those of `read_batches`."""
        return read_batches(self.encoder, data, read_options, summary=self.input_summary, **options)

    def map_distributions[T](self, data: Any, function: Callable[[Distribution], T]) -> list[T]:
        """Return `function` of the predictive distribution of each batch of `data`, in order."""
        with _fork_guard:
            if distributions := self._predict_matrix(data):
                return list(map(function, distributions))
            return [
                function(self.predict_distribution(dataset))
                for batch in self.read_batches(data, {}, with_targets=False)
                for _, dataset in self.split_into_batches(batch.dataset)
            ]

    def make_column_options(
        self, quantiles: Sequence[float] = (), sample_count: int = 0, components: bool = False, explain: bool = False
    ) -> ColumnOptions:
        if sample_count > MAX_SAMPLES:
            raise ConfigError(
                f"--samples: {sample_count:,} exceeds the limit of {MAX_SAMPLES:,} per row", hint="pass a smaller value"
            )
        return ColumnOptions(quantiles, sample_count, components, self.seed, self.threshold, explain=explain)

    def iter_predictions(
        self, data: Any, read_options: Mapping[str, Any], column_options: ColumnOptions, keep: Sequence[str] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yield, for each batch of `data`, the input columns named in `keep` and the prediction columns."""
        needs_rows = read_options or keep or column_options.explain or column_options.sample_count
        if not needs_rows and (distributions := self._predict_matrix(data)):
            yield from (self.head.build_columns(distribution, column_options) for distribution in distributions)
            return
        first_row = 0
        for batch in self.read_batches(data, read_options, with_targets=False, keep=keep):
            for indices, dataset in self.split_into_batches(batch.dataset, column_options.sample_count):
                distribution = self.predict_distribution(dataset)
                columns = self.head.build_columns(distribution, column_options, first_row)
                if column_options.explain:
                    columns |= self._explainer(dataset, distribution)
                yield prepend_kept_columns(batch.kept_columns, indices, columns) if batch.kept_columns else columns
                first_row += len(dataset)

    def predict_distribution(self, dataset: ArrayDataset) -> Distribution:
        """Return the calibrated predictive distribution for the encoded rows of `dataset`."""
        return self.calibrate_distribution(self._predictor.predict_distribution(dataset), dataset)

    def calibrate_distribution(self, distribution: Distribution, dataset: ArrayDataset | None = None) -> Distribution:
        """Calibrate `distribution`, the mixture of the members' predictions. `training_range` needs their `dataset`."""
        factor = self.calibration_factor
        if self.calibration_curves:
            factor = factor * compute_curve_factors(self.calibration_curves, distribution)
        if self.training_range and dataset is not None:
            return self.training_range.calibrate_rows(distribution, dataset, factor)
        return distribution if self.calibration is None else distribution.calibrate(factor)

    def _predict_matrix(self, data: Any) -> Iterator[Distribution] | None:
        """Return the distribution of each batch of `data`, or None unless its numbers can be scaled by the engine."""
        if count_matrix_values(data) < MIN_BLOCK_SCALING_VALUES or not self._matrix_predictor:
            return None
        raw_inputs = extract_raw_inputs(self.encoder.schema, data)
        return self._matrix_predictor.iter_distributions(raw_inputs) if raw_inputs else None

    def compute_metrics(self, chunks: Iterable[ArrayDataset]) -> Metrics:
        accumulator = self.head.create_evaluator(threshold=self.threshold)
        for _, predictions in self.iter_scored_batches(chunks):
            accumulator.update(*predictions)
        return accumulator.compute_metrics()

    def iter_scored_batches(self, chunks: Iterable[ArrayDataset]) -> Iterator[tuple[ArrayDataset, HeldOutPredictions]]:
        """Yield each batch of `chunks`, with its predictions, targets and sample weights."""
        for chunk in chunks:
            for _, batch in self.split_into_batches(chunk):
                assert batch.targets is not None
                rows = batch.row_indices
                weights = np.ones(len(rows)) if batch.weights is None else batch.weights[rows]
                yield batch, HeldOutPredictions(self.predict_distribution(batch), batch.targets[rows], weights)

    @cached_property
    def _explainer(self) -> Synchronized[dict[str, Array]]:
        from nntrain.model.attribution.explainer import Explainer

        return Synchronized(partial(Explainer, replace(self)))  # `self` would make a reference cycle

    @cached_property
    def _row_predictor(self) -> Synchronized[dict[str, Array] | None]:
        return Synchronized(partial(_create_row_predictor, replace(self)))

    @cached_property
    def _matrix_predictor(self) -> MatrixPredictor | None:
        from nntrain.model.matrix_predictor import MatrixPredictor

        is_supported = self._predictor.shares_pass and self.encoder.scaler.is_affine and not self.training_range
        return MatrixPredictor(replace(self)) if is_supported else None

    @cached_property
    def _predictor(self) -> EnsemblePredictor:
        return EnsemblePredictor(self.members)

    def get_batch_size(self, sample_count: int = 0) -> int:
        """Return the maximum number of rows that are predicted together, with `sample_count` samples for each."""
        values_per_row = self.logit_count + max(sample_count, 0) * len(self.targets.names)
        max_value_count = max(MAX_BATCH_VALUES, MIN_BATCH_ROWS * self.logit_count)
        return max(1, min(MAX_BATCH_ROWS, max_value_count // values_per_row))

    def split_into_batches(
        self, dataset: ArrayDataset, sample_count: int = 0
    ) -> Iterator[tuple[Array | None, ArrayDataset]]:
        """Yield (indices, batch) pairs of `dataset`. The indices are None if `dataset` fits in a single batch."""
        batch_size = self.get_batch_size(sample_count)
        if len(dataset) <= batch_size:
            yield None, dataset
            return
        for start in range(0, len(dataset), batch_size):
            indices = np.arange(start, min(start + batch_size, len(dataset)))
            yield indices, dataset.take(indices)

    def state_dict(self) -> ModelState:
        return {
            "architecture": self.spec.model_dump(mode="json"),
            "dtype": self.primary_member.network.dtype.name,
            "seed": self.seed,
            "encoder": self.encoder.state_dict(),
            "members": [member.state_dict() for member in self.members],
            "calibration": self.calibration,
            "calibration_curves": [curve.state_dict() if curve else None for curve in self.calibration_curves],
            "training_range": self.training_range.state_dict() if self.training_range else None,
            "threshold": self.threshold,
            "validation": self.validation_metrics,
            "estimated": self.has_estimated_metrics,
            "input_summary": self.input_summary,
            "reference": self.reference,
        }

    @classmethod
    def from_state_dict(cls, state: ModelState) -> Model:
        if state["dtype"] not in ("float32", "float64"):
            raise ValueError(f"'dtype' must be 'float32' or 'float64', but is {state['dtype']!r}")
        if not state["members"]:
            raise ValueError("'members' must contain at least one member, but is empty")
        encoder = Encoder.from_state_dict(state["encoder"])
        return cls(
            encoder,
            ModelSpec.model_validate(state["architecture"]),
            [load_member(member, encoder, state["dtype"], len(state["members"]) > 1) for member in state["members"]],
            state["seed"],
            state["calibration"],
            state["threshold"],
            state["validation"],
            training_range=TrainingRange.from_state_dict(bounds) if (bounds := state["training_range"]) else None,
            calibration_curves=[
                CalibrationCurve.from_state_dict(curve) if curve else None for curve in state["calibration_curves"]
            ],
            reference=state["reference"],
            has_estimated_metrics=state["estimated"],
            input_summary=state["input_summary"],
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        save_archive(Path(path), "model", self.state_dict())


def _create_row_predictor(model: Model) -> RowPredictor:
    with _fork_guard:
        from nntrain.model.row_predictor import RowPredictor

        return RowPredictor(model)


def unpickle_model(state: Any, format_version: int) -> Model:
    """Rebuild a model from its pickled `state` in `format_version`. Pickles refer to this function by name."""
    return Model.from_state_dict(migrate_tree(state, "model", format_version))


def _validate_read_options(options: dict[str, Any]) -> dict[str, Any]:
    if not options:
        return options
    from nntrain.config.loading import load_read_options

    return load_read_options({f"data.{name}": value for name, value in options.items()})
