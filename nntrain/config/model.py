"""The spec of the `model` block."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from nntrain.config.architecture import Architecture, Direction
from nntrain.config.base import Spec, expand_type_shorthand
from nntrain.config.heads import HeadSpec, add_implied_type, choose_default_head
from nntrain.config.layers import LayerSpec
from nntrain.config.portfolio import PortfolioSpec
from nntrain.heads.calibration import CalibrationMethod
from nntrain.heads.targets import Targets

MAX_LAYERS = 1000
MAX_MEMBERS = 100
NO_BACKBONE = "none"

ThresholdMetric = Literal["accuracy", "balanced_accuracy", "f1", "macro_f1"]
Probability = Annotated[float, Field(gt=0, lt=1)]


class ThresholdRequirement(Spec):
    precision: Probability | None = None
    """The required precision. The threshold is the lowest that reaches it on held-out rows, which maximizes recall."""
    recall: Probability | None = None
    """The required recall. The threshold is the highest that reaches it on held-out rows."""


class ModelSpec(Spec):
    model_config = ConfigDict(defer_build=False)  # `Config` then reuses this schema, which a `Model` needs too

    backbone: str | None = Field(None, min_length=1)
    """A pretrained network that maps an image to features, which `layers` then receive: a Hugging Face repository of
    timm, such as timm/resnet18.a1_in1k, a local directory, or none. The default for photos without `layers` is
    timm/mobilenetv4_conv_small.e2400_r224_in1k."""
    fine_tune: bool | None = None
    """Whether the backbone is trained too, between two epochs that fit only the other layers. By default true."""
    intermediate_features: int | None = Field(None, ge=0)
    """The approximate maximum number of features that are pooled from earlier layers of the backbone, in addition to
    those of its last layer. By default 0, or for a linear head 6,000, or fewer for many images or classes."""
    upsample: int | None = Field(None, ge=1, le=16)
    """The factor by which images are enlarged before the backbone. By default small ones become about 128 pixels."""
    layers: list[LayerSpec] | None = Field(None, max_length=MAX_LAYERS)
    """The hidden layers; [] specifies a linear model. If omitted, the architecture and its hyperparameters are selected
    from the data."""
    output: HeadSpec | None = None
    """The output layer and its likelihood. By default sigmoid for two classes or several labels, softmax for more
    classes, and for numeric targets linear, or without `layers` a head that is selected from the data."""
    outputs: dict[str, HeadSpec] | None = None
    """The heads of several targets, by name, such as {mass: gamma}. Any other target has `output`, or its default."""
    loss_weights: dict[str, Annotated[float, Field(gt=0)]] | None = None
    """The weight of each of several targets in the loss, by name. By default 1, or less for a poisson head of large
    counts, which would dominate."""
    monotone: dict[str, Direction] | None = None
    """Monotone constraints by numeric column: {age: increasing, price: decreasing}. The prediction of a numeric target,
    or the probability of the second of two classes, then follows that direction for all inputs."""
    select_output: bool = True
    """Whether the output for a table's numeric target is selected from the data, if `layers` and `output` are omitted.
    If false, it is linear."""
    linear_path: bool = False
    """Add a ridge regression on the features to the output, so that linear relations and trends extend beyond the
    training range. It requires asinh scaling and an output without a log link, and is the default for such a table."""
    max_residual: float | None = Field(None, gt=0)
    """The linear output, or one with `moments`, does not train on a residual above this many standard deviations of
    the target. By default set only for a table without `layers` whose target has isolated outliers."""
    ngram_dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout probability of each n-gram of a text column during training. By default 0.65 to 0.85 for a table
    with text and without `layers`."""
    text_layer: Annotated[int, Field(ge=0)] | Literal["output"] | None = None
    """The layer that has the n-grams of text columns as additional, sparse inputs: the index of a dense layer in
    `layers`, or output. By default the first dense layer, but selected from the data if `layers` is omitted."""
    distance_aware: bool = False
    """Widen intervals and soften probabilities for a row whose numeric features are outside the training range. It is
    the default for a table without `layers`."""
    prior_shrinkage: bool = True
    """Whether `distance_aware` softens probabilities toward their mean over the training rows, and exempts a date's
    cycles, and its trend if all targets are classes. If false, they approach equality, and every feature counts."""
    ensemble: int = Field(1, ge=1, le=MAX_MEMBERS)
    """The number of networks, called members, whose predictive distributions are mixed. In a portfolio, each selected
    candidate has this many."""
    portfolio: PortfolioSpec | Literal[False] | None = None
    """Candidates with different settings, of which the best are mixed. It is the default for a table, unless the config
    sets `layers`, `ensemble` or a hyperparameter of training. false trains identical members."""
    bagging: bool | None = None
    """Whether each member holds out a different fold for validation. By default true for an ensemble, unless
    data.validation is set or the split is by time."""
    folds: int | None = Field(None, ge=2, le=1_000_000)
    """The number of folds for bagging. By default `ensemble`, clamped to the range 5 to 10."""
    restarts: int = Field(1, ge=1, le=MAX_MEMBERS)
    """The number of random initializations per member. The restart with the best monitored metric is selected."""
    calibrate: bool | Literal["likelihood"] = False
    """Calibrate on held-out rows: temperature scaling for classes, and for numeric targets a scale at which 90%
    prediction intervals have 90% coverage. likelihood fits that scale by maximum likelihood instead."""
    conditional_calibration: bool = False
    """Whether `calibrate` makes the scale of a numeric target depend on its prediction, so that small and large
    predictions have the same coverage, and fits a learned scale at the weights that the members keep. It is the default
    for a table without `layers`."""
    threshold: Probability | ThresholdMetric | ThresholdRequirement | None = None
    """The decision threshold on the probability of the positive class, the metric that it maximizes, or a required
    precision or recall, such as {precision: 0.8}."""
    small_sample_correction: bool = True
    """Whether to correct for few held-out rows: calibration never sharpens, validation metrics are cross-fitted, and
    the evidence widens its intervals to Student's t."""
    robust_noise: bool = True
    """Whether a few isolated, very large residuals are excluded from the noise estimate and from calibration."""
    refit: bool | None = None
    """After validation, retrain on the training and the held-out rows, up to the best epoch. By default true
    for a split by time, unless both data.time and data.validation are set, and for a backbone without `layers` or
    data.validation. After fine-tuning, only the layers after the backbone are retrained."""

    @field_validator("backbone", mode="before")
    @classmethod
    def _normalize_no_backbone(cls, backbone: Any) -> Any:
        return NO_BACKBONE if backbone is False or str(backbone or "").lower() == NO_BACKBONE else backbone

    @field_validator("output", mode="before")
    @classmethod
    def _expand_output_shorthand(cls, output: Any) -> Any:
        return add_implied_type(expand_type_shorthand(output))

    @field_validator("outputs", mode="before")
    @classmethod
    def _expand_outputs_shorthand(cls, outputs: Any) -> Any:
        if not isinstance(outputs, dict):
            return outputs
        return {name: add_implied_type(expand_type_shorthand(output)) for name, output in outputs.items()}

    @field_validator("threshold")
    @classmethod
    def _check_single_requirement(cls, threshold: Any) -> Any:
        if isinstance(threshold, ThresholdRequirement) and (threshold.precision is None) == (threshold.recall is None):
            raise ValueError("set either `precision` or `recall`, such as {precision: 0.8}")
        return threshold

    @property
    def head_types(self) -> set[str]:
        """The types of the heads that `output` and `outputs` name."""
        return {spec.type for spec in (self.output, *(self.outputs or {}).values()) if spec}

    @property
    def has_backbone_settings(self) -> bool:
        return any(
            value is not None for value in (self.backbone, self.fine_tune, self.intermediate_features, self.upsample)
        )

    @property
    def backbone_source(self) -> str | None:
        """The hub name or the directory in `backbone`, if there is one."""
        return None if self.backbone == NO_BACKBONE else self.backbone

    @property
    def head_type(self) -> str | None:
        return self.output.type if self.output else None

    @property
    def threshold_objective(self) -> tuple[str, float | None] | None:
        """The metric for which `threshold` is tuned and its required value, if any. None if it is not tuned."""
        if isinstance(self.threshold, ThresholdRequirement):
            return next((metric, value) for metric, value in self.threshold if value is not None)
        return (self.threshold, None) if isinstance(self.threshold, str) else None

    @property
    def calibration_method(self) -> CalibrationMethod:
        return "coverage" if self.calibrate is True else "likelihood"

    def resolve_architecture(self, targets: Targets) -> Architecture:
        """Return `layers` and `output` with all defaults resolved for `targets`."""
        outputs = None
        if self.outputs or self.loss_weights or len(targets.names) > 1:
            from nntrain.config.outputs import resolve_outputs

            outputs = resolve_outputs(self.output, self.outputs, targets, self.loss_weights)
        output = next(iter(outputs.values())) if outputs else self.output or choose_default_head(targets)
        layers = [layer.with_defaults() for layer in self.layers or ()]
        output = output.model_copy(update={"init": output.init or "lecun"})
        outputs = outputs if len(targets.names) > 1 else None
        return Architecture(
            layers,
            output,
            self.linear_path,
            self.max_residual,
            self.robust_noise,
            self.monotone,
            outputs,
            self.ngram_dropout,
            self.text_layer,
            self.loss_weights,
        )
