"""The keys of model.h5, checkpoint.h5 and run.json, as types. docs/format.md describes the files.

Every key here is part of the stored format. Classes convert themselves key by key in `state_dict`, so renaming a
Python attribute never changes a file. To add or change a key, bump `FORMAT_VERSION` and extend `io/migration.py`.
"""

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

if TYPE_CHECKING:
    from nntrain.dataset import Array

FORMAT_VERSION = 5

type Weights = dict[str, Array]
"""A network's parameters and running statistics, by parameter name."""

type Settings = dict[str, Any]
"""A config, or one block of it, as JSON values. docs/config.md lists the keys."""

type Metrics = dict[str, Any]
"""Metric values by name. docs/metrics.md lists the names."""

type HistoryRow = dict[str, Any]
"""One row of history.csv, by column name."""

type DataHashes = dict[str, str]
"""The SHA-256 of each data file, by split name."""


# Preprocessing


class ColumnState(TypedDict):
    """A key is omitted if its value is empty or false."""

    name: str
    kind: str
    decimal: NotRequired[str]
    thousands: NotRequired[bool]
    unit: NotRequired[str]
    magnitudes: NotRequired[bool]
    percent: NotRequired[str]
    duration_unit: NotRequired[str]
    binary: NotRequired[bool]
    sentinel_numbers: NotRequired[list[str]]  # missing-value markers of a number column
    support: NotRequired[str]  # of a target
    date_order: NotRequired[str]
    parts: NotRequired[list[str]]
    century_start: NotRequired[int]
    time_zone: NotRequired[str]
    utc_offsets: NotRequired[list[int]]  # in seconds
    sentinels: NotRequired[list[list[float]]]  # [date, replacement] pairs, in seconds since 1970
    missing_ranges: NotRequired[list[list[float]]]  # [start, exclusive end] pairs, in seconds since 1970
    values: NotRequired[list[str]]
    dtype: NotRequired[str]  # of the `values` of a target in Python
    ngram_hashes: NotRequired[Array]  # the ascending uint32 vocabulary of a text column
    idf: NotRequired[Array]  # the inverse document frequency of each of `ngram_hashes`


class SchemaState(TypedDict):
    columns: list[ColumnState]
    targets: list[ColumnState]
    weights: ColumnState | None
    file_columns: list[str]
    shape: list[int] | None
    depth: int | None
    resize: str
    missing: list[str]
    relabel: list[list[str]]  # [old, new] pairs, so that user text is never a key
    layout: NotRequired[Settings]  # omitted if empty
    exposure: NotRequired[ColumnState]
    image_column: NotRequired[str]  # only for a table of image paths


class ScalerState(TypedDict):
    shift: Array
    scale: Array
    fill: Array
    low: Array
    high: Array
    flagged: Array
    clip: bool
    outlier_limit: Array | None  # only with asinh scaling


class TargetsState(TypedDict):
    shift: Array | None
    scale: Array | None
    log: bool
    stds: NotRequired[Array]  # of targets that are not scaled
    positive: NotRequired[int]  # the index of the positive one of two classes, if it is not 1
    parts: NotRequired[list[TargetsState]]  # that of each target, if they do not share one encoding


class EncoderState(TypedDict):
    schema: SchemaState
    scaling: ScalerState
    column_scaling: NotRequired[ScalerState]  # only for table columns beside an image
    targets: TargetsState
    dtype: str


# model.h5


class PrecisionsState(TypedDict):
    groups: Array
    noise: Array
    rows: float


class CovarianceState(TypedDict):
    factor: Array
    prior: Array | None


class PosteriorState(TypedDict):
    relevance: bool
    determined: Array
    saliencies: Array
    log_evidence: float
    precisions: PrecisionsState
    covariance: CovarianceState


class BackboneState(TypedDict):
    name: str  # timm's name of the architecture
    layers: list[Settings]
    fine_tune: bool
    upsample: int
    taps: list[int]  # the indices of the activation layers that are pooled into features


class MemberState(TypedDict):
    backbone: NotRequired[BackboneState]
    architecture: Settings  # the `layers` and `output` of this member
    weight: float  # its mixture weight in the ensemble
    weights: Weights
    candidate: NotRequired[str]  # its name in `model.portfolio`
    noise: Array | None
    posterior: NotRequired[PosteriorState]


class TrainingRangeState(TypedDict):
    low: Array
    high: Array
    rates: Array
    prior_logits: list[list[float]]  # [] without `model.prior_shrinkage`, as before format 4


class CalibrationCurveState(TypedDict):
    knots: list[float]  # ascending predicted means, in encoded units
    log_factors: list[float]  # of the factor on `calibration` at each knot


class ReferenceState(TypedDict):
    """Synthetic encoded rows, against which predictions are explained. None of them is a training row."""

    numeric: Array  # (rows, numeric features of the table)
    category_codes: Array  # (rows, categorical columns)
    log_exposures: Array | None  # (rows, 1)
    category_frequencies: list[Array]  # of the categories of each categorical column
    token_means: Array | None  # the mean TF-IDF weight of each n-gram


class InputSummary(TypedDict):
    """Histograms of the training inputs, for drift. The statistics are those of `StatisticShifts`, in its order."""

    time_columns: list[str]  # the inputs among `data.time`
    modal_indices: list[int]  # of the statistics that have one value in most rows
    modes: list[float]  # those values
    edges: Array  # (statistics, edges) ascending bin edges in scaled units, padded with infinity
    counts: Array  # (statistics, edges + 2) rows in each bin; the last one counts missing values
    medians: Array  # (statistics,)
    category_counts: list[list[int]]  # by categorical column: the rows of unknown categories, then of each category
    word_counts: list[list[int]]  # by text column: the rows that contain each of its most common word n-grams


class ModelState(TypedDict):
    architecture: Settings  # the resolved `model` block
    dtype: str
    seed: int
    encoder: EncoderState
    members: list[MemberState]
    calibration: float | Array | None  # with several heads, one factor for each
    calibration_curves: list[CalibrationCurveState | None]  # one entry for each target, or [] as before format 5
    training_range: TrainingRangeState | None
    reference: ReferenceState | None  # None before format 4, and if the only input is an image
    input_summary: InputSummary | None  # None before format 4
    threshold: float | None
    validation: Metrics | None
    estimated: bool  # whether the errors in `validation` are extrapolations, which format 1 stored for an ensemble


# Training methods. Scalars of a full-batch optimizer are stored as zero-dimensional arrays.


class FullBatchOptimizerState(TypedDict):
    weights: Array
    error: Array
    gradient: Array
    evaluations: Array
    idle: Array
    step_length: Array
    lowest_error: Array
    lowest_gradient: Array


class LBFGSState(FullBatchOptimizerState):
    moves: Array
    changes: Array
    curvatures: Array
    pairs: Array
    scale: Array


class ConjugateGradientState(FullBatchOptimizerState):
    direction: Array
    expected_fall: Array


class ScaledConjugateGradientState(FullBatchOptimizerState):
    direction: Array
    damping: Array


class FullBatchMethodState(TypedDict):
    ending: str | None
    optimizer: FullBatchOptimizerState | None


class PlateauState(TypedDict):
    patience: int
    factor: float
    best: float
    waited: int
    level: float


class TrainStepState(TypedDict):
    moments: dict[str, Array]  # by the optimizer's `moment_names`
    errors: Array
    blend: float


class MinibatchMethodState(TrainStepState):
    steps: int
    steps_into_epoch: int
    plateau: PlateauState | None


class EvidenceMethodState(TypedDict):
    ending: str | None
    iterations: int
    doubling: bool
    last_evidence: float
    precisions: PrecisionsState
    batch: FullBatchMethodState


class StagedMethodState(TypedDict):
    epochs_left: int
    stage: MethodState


type MethodState = MinibatchMethodState | FullBatchMethodState | EvidenceMethodState | StagedMethodState


class EarlyStoppingState(TypedDict):
    best: float
    best_epoch: int
    mark: float
    waited: int


class TrainerState(TypedDict):
    epoch: int
    network: Weights
    method: MethodState
    stopping: NotRequired[EarlyStoppingState]
    best_network: NotRequired[Weights]


# checkpoint.h5 of a fit


class ValidationLogitState(TypedDict):
    scores: list[float]
    latest_score: float
    next_mark: int
    logits: Array


class Cutoff(TypedDict):
    """The point at which a time limit stopped a network."""

    epochs: int  # including an incomplete last epoch
    steps: int | None  # in all epochs, if the last one is incomplete


class MemberTrainerState(TrainerState):
    cutoff: NotRequired[Cutoff]
    frozen_network: NotRequired[Weights]  # with a frozen backbone whose weights came from --init-from
    row: HistoryRow
    fraction: float
    trail: ValidationLogitState | None


class EnsembleTrainerState(TypedDict):
    learners: list[MemberTrainerState]
    refits: list[MemberTrainerState]
    starts: list[Weights]
    fold_logits: list[Array | None]
    selected: list[str]  # the candidates of a portfolio that passed the screening, once it has ended
    max_selected: NotRequired[int]  # if a time limit reduced it


class CandidateSummary(TypedDict):
    """An entry of `portfolio` in metrics.json. The scores are those of single members on their held-out rows."""

    name: str
    members: int
    parameters: int  # of one member
    metric: str
    screening: float | None  # on the screening folds
    validation: float | None  # on all folds, if the candidate passed the screening
    weight: float


class WarmStartState(TypedDict):
    reading: Settings
    scaling: dict[str, Array]  # empty, or the `shift` and `scale` of each image channel
    table: EncoderState | None


FILE_PLACEHOLDER = "a file"
"""Replaces each path in `CheckpointState["given"]`, because a data file may move before the run is resumed."""


class CheckpointState(EnsembleTrainerState):
    first_config: Settings
    given: Settings | None
    training: Settings
    hashes: DataHashes
    backbone_hash: NotRequired[str]  # the SHA-256 of the pretrained weights
    borrowed: WarmStartState
    history: Array  # the bytes of history.csv


# checkpoint.h5 of a sweep

type TrialStatus = Literal["running", "finished", "pruned", "diverged", "failed"]


class TrialState(TypedDict):
    trial: int
    point: dict[str, Any]
    settings: Settings
    state: TrialStatus
    score: float | None
    epochs: int | None
    seconds: float | None
    validation: Metrics | None
    estimated: bool  # as in `ModelState`
    curve: list[float]
    message: str | None


class BestTrialState(EnsembleTrainerState):
    rows: list[HistoryRow]
    settings: NotRequired[Settings]  # the resolved config, if it was planned for a time limit


class SweepOrigin(TypedDict):
    config: Settings
    hashes: DataHashes


class SweepState(TypedDict):
    origin: SweepOrigin
    trials: list[TrialState]
    winner: BestTrialState | None


# run.json

type RunKind = Literal["fit", "cv", "sweep"]
type RunStatus = Literal["running", "finished", "stopped", "diverged", "failed"]


class SplitRecord(TypedDict):
    seed: int
    data: Settings
    folds: NotRequired[int]


class ObjectiveRecord(TypedDict):
    regularizer: Settings
    class_weights: Any


class RunRecord(TypedDict, total=False):
    status: RunStatus
    started: str
    ended: str | None
    message: str
    command: list[str]
    versions: dict[str, str | int]
    first_format: int  # the format version in which the run started; absent in format 1
    kind: RunKind  # absent for a fit
    trial: int  # in the best run of a sweep
    threads: int
    hashes: DataHashes
    split: SplitRecord
    objective: ObjectiveRecord
