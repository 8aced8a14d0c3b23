"""Specs of the output layer and its head."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NoReturn

from pydantic import Field, field_validator

from nntrain.config.base import Spec
from nntrain.config.initializers import WeightedSpec
from nntrain.errors import ConfigError
from nntrain.heads.base import Head
from nntrain.heads.linear import LinearHead
from nntrain.heads.mixture import BernoulliMixtureHead, GaussianMixtureHead
from nntrain.heads.perceptron import PerceptronHead
from nntrain.heads.sigmoid import SigmoidHead
from nntrain.heads.softmax import SoftmaxHead
from nntrain.heads.targets import CategoricalTargets, ClassTargets, NumericTargets, Targets, TargetScaling
from nntrain.io.read_options import Support

if TYPE_CHECKING:
    from nntrain.heads.log_link import LogLinkHead

Dispersion = Literal["constant", "varying"]


class MomentsSpec(Spec):
    """Learns the mean by weighted least squares with an identity link, and the variance from the residuals."""

    std: float = Field(1.0, ge=1e-6, le=100)
    """The initial standard deviation of the noise, in standard deviations of the target."""
    variance_power: float = Field(0.0, ge=0, le=2)
    """The variance of a count or an amount starts in proportion to this power of the mean."""
    varying: bool = True
    """Whether the network learns how the standard deviation depends on the inputs."""

    def build(self, targets: NumericTargets, family: LogLinkHead | None = None) -> Head:
        from nntrain.heads.moments import MomentHead, NoiseModel

        if targets.log:
            raise ConfigError("conflicts with data.target_transform 'log'", ("moments",), hint="remove one of the two")
        is_varying = self.varying and (family is None or family.has_dispersion)
        return MomentHead(targets, NoiseModel(self.std, self.variance_power if family else 0.0, is_varying), family)


class BaseHeadSpec(WeightedSpec):
    task_hint: ClassVar[str]  # the task to infer if data.task is unset; see preprocessing/targets.py
    supports_log_targets: ClassVar[bool] = False  # whether the distribution can invert data.target_transform: log
    type: str

    @property
    def target_scaling(self) -> TargetScaling:
        return "standardize"

    @property
    def target_support(self) -> Support | None:
        """The values that a target may have, in training and in evaluation. None allows any number."""
        return None

    @property
    def uses_moments(self) -> bool:
        return getattr(self, "moments", None) is not None

    @property
    def allows_noise_refits(self) -> bool:
        """Whether a head with `needs_noise` may train further networks to estimate the noise."""
        return True

    def build(self, targets: Targets) -> Head:
        """Return the head, or raise ConfigError if it cannot predict `targets`."""
        raise NotImplementedError

    def reject_targets(self, targets: Targets, requirement: str) -> NoReturn:
        """Raise ConfigError because `targets` do not satisfy the `requirement` of this head."""
        raise ConfigError(
            f"{self.type!r} requires {requirement}, but {describe_targets(targets)}",
            hint=f"set it to {choose_default_head(targets).type!r}, or change data.task",
        )


class LinearSpec(BaseHeadSpec):
    """Least-squares regression of one or several numeric targets."""

    task_hint: ClassVar = "regression"
    supports_log_targets: ClassVar = True
    type: Literal["linear"]
    activation: Literal["identity", "relu"] = "identity"
    """Use relu for non-negative targets."""
    noise_refits: bool = True
    """Without validation rows, estimate the noise from additional fits with held-out rows. If false, prediction
    intervals may be too narrow."""
    moments: MomentsSpec | None = None
    """Learn a standard deviation that depends on the inputs. It requires the identity activation."""

    @property
    def target_scaling(self) -> TargetScaling:
        return "scale" if self.activation == "relu" else "standardize"

    @property
    def allows_noise_refits(self) -> bool:
        return self.noise_refits

    def build(self, targets: Targets) -> Head:
        if not isinstance(targets, NumericTargets):
            self.reject_targets(targets, "numeric targets")
        if self.activation == "relu" and targets.log:
            message = "'relu' conflicts with data.target_transform 'log', which already keeps predictions positive"
            raise ConfigError(message, ("activation",), hint="remove one of the two settings")
        if self.moments and self.activation == "relu":
            raise ConfigError("conflicts with the activation 'relu'", ("moments",), hint="set the type to tweedie")
        if self.moments:
            return self.moments.build(targets)
        return LinearHead(targets, non_negative=self.activation == "relu")


class SigmoidSpec(BaseHeadSpec):
    """Binary classification, or multi-label classification with independent labels."""

    task_hint: ClassVar = "classes or labels"
    type: Literal["sigmoid"]

    def build(self, targets: Targets) -> Head:
        if not isinstance(targets, CategoricalTargets) or not is_binary(targets):
            self.reject_targets(targets, "targets with 2 classes")
        return SigmoidHead(targets)


class SoftmaxSpec(BaseHeadSpec):
    """Multiclass classification."""

    task_hint: ClassVar = "classification"
    type: Literal["softmax"]

    def build(self, targets: Targets) -> Head:
        if not isinstance(targets, ClassTargets):
            self.reject_targets(targets, "one categorical target")
        return SoftmaxHead(targets)


class PerceptronSpec(BaseHeadSpec):
    """Classification without probabilities. With no hidden layers, it is trained by Rosenblatt's rule."""

    task_hint: ClassVar = "classification"
    type: Literal["perceptron"]

    def build(self, targets: Targets) -> Head:
        if not isinstance(targets, ClassTargets):
            self.reject_targets(targets, "one categorical target")
        return PerceptronHead(targets)


class MixtureSpec(BaseHeadSpec):
    """A mixture density network: Gaussian components for numeric targets, and Bernoulli components for binary ones."""

    task_hint: ClassVar = "numbers or labels"
    supports_log_targets: ClassVar = True
    type: Literal["mixture"]
    components: int = Field(3, ge=1, le=100)
    """The number of components. One component gives heteroscedastic regression."""
    covariance: Literal["diagonal", "isotropic"] = "diagonal"
    """Whether a Gaussian has a standard deviation for each target, or one for all the standardized targets."""
    min_std: float = Field(1e-3, ge=1e-9, le=1)
    """The minimum standard deviation of a Gaussian, as a fraction of the target's standard deviation."""

    def build(self, targets: Targets) -> Head:
        if isinstance(targets, NumericTargets):
            return GaussianMixtureHead(targets, self.components, self.covariance == "isotropic", self.min_std)
        if not isinstance(targets, CategoricalTargets) or not is_binary(targets):
            self.reject_targets(targets, "numeric targets or targets with 2 classes")
        return BernoulliMixtureHead(targets, self.components)


class NumericHeadSpec(BaseHeadSpec):
    """The modules of these heads are imported on demand, to save start-up time."""

    task_hint: ClassVar = "regression"

    def build(self, targets: Targets) -> Head:
        if not isinstance(targets, NumericTargets):
            self.reject_targets(targets, "numeric targets")
        return self.build_numeric(targets)

    def build_numeric(self, targets: NumericTargets) -> Head:
        raise NotImplementedError


class LogLinkSpec(NumericHeadSpec):
    support: ClassVar[Support]
    moments: MomentsSpec | None = None
    """Fit the mean and the variance instead of the likelihood with a log link. The automatic head sets this."""

    @property
    def target_scaling(self) -> TargetScaling:
        return "standardize" if self.moments else "none"

    @property
    def target_support(self) -> Support | None:
        return None if self.moments else self.support

    def build_numeric(self, targets: NumericTargets) -> Head:
        family = self.build_family(targets)
        return self.moments.build(targets, family) if self.moments else family

    def build_family(self, targets: NumericTargets) -> LogLinkHead:
        raise NotImplementedError


class DispersedSpec(LogLinkSpec):
    dispersion: Dispersion = "constant"
    """Whether the dispersion is one number, as in a generalized linear model, or depends on the inputs."""


class PoissonSpec(LogLinkSpec):
    """Poisson regression of counts, whose variance equals their mean."""

    support: ClassVar = "count"
    type: Literal["poisson"]

    def build_family(self, targets: NumericTargets) -> LogLinkHead:
        from nntrain.heads.poisson import PoissonHead

        return PoissonHead(targets)


class NegativeBinomialSpec(DispersedSpec):
    """Negative binomial regression of overdispersed counts: variance = mean + dispersion * mean^2."""

    support: ClassVar = "count"
    type: Literal["negative_binomial"]

    def build_family(self, targets: NumericTargets) -> LogLinkHead:
        from nntrain.heads.negative_binomial import NegativeBinomialHead

        return NegativeBinomialHead(targets, self.dispersion == "constant")


class GammaSpec(DispersedSpec):
    """Gamma regression of positive amounts: variance = dispersion * mean^2."""

    support: ClassVar = "positive"
    type: Literal["gamma"]

    def build_family(self, targets: NumericTargets) -> LogLinkHead:
        from nntrain.heads.gamma import GammaHead

        return GammaHead(targets, self.dispersion == "constant")


class TweedieSpec(DispersedSpec):
    """Tweedie (compound Poisson-gamma) regression of amounts that may be 0: variance = dispersion * mean^power."""

    support: ClassVar = "non_negative"
    type: Literal["tweedie"]
    power: float = Field(1.5, ge=1.01, le=1.99)
    """The variance power. Near 1 the distribution resembles a scaled Poisson, and near 2 a gamma distribution."""

    def build_family(self, targets: NumericTargets) -> LogLinkHead:
        from nntrain.heads.tweedie import TweedieHead

        return TweedieHead(targets, self.power, self.dispersion == "constant")


class StudentTSpec(NumericHeadSpec):
    """Robust regression with heavy-tailed noise from Student's t distribution."""

    type: Literal["student_t"]
    degrees_of_freedom: float | None = Field(None, gt=2, le=1e6)
    """Smaller values give heavier tails. By default learned for each target."""
    dispersion: Dispersion = "constant"
    """Whether the scale of the noise is one number, or depends on the inputs."""
    min_scale: float = Field(1e-6, ge=1e-9, le=1)
    """The minimum scale before calibration, as a fraction of the target's standard deviation. A value such as 0.3
    keeps training from concentrating on the rows that are already fitted closely."""

    def build_numeric(self, targets: NumericTargets) -> Head:
        from nntrain.heads.student_t import StudentTHead

        return StudentTHead(targets, self.degrees_of_freedom, self.min_scale, self.dispersion == "constant")


class QuantileSpec(NumericHeadSpec):
    """Quantile regression with the pinball loss. The quantiles never cross, and the median is always predicted."""

    supports_log_targets: ClassVar = True
    type: Literal["quantile"]
    levels: list[Annotated[float, Field(gt=0, lt=1)]] = Field([0.05, 0.5, 0.95], min_length=1, max_length=199)
    """The levels of the quantiles, each between 0 and 1."""

    @field_validator("levels")
    @classmethod
    def _check_levels(cls, levels: list[float]) -> list[float]:
        if duplicates := [level for level in levels if levels.count(level) > 1]:
            raise ValueError(f"lists {duplicates[0]:g} twice; remove the duplicate")
        return levels

    def build_numeric(self, targets: NumericTargets) -> Head:
        from nntrain.heads.quantile import QuantileHead

        return QuantileHead(targets, self.levels)


HeadSpec = Annotated[
    LinearSpec
    | SigmoidSpec
    | SoftmaxSpec
    | PerceptronSpec
    | MixtureSpec
    | PoissonSpec
    | NegativeBinomialSpec
    | GammaSpec
    | TweedieSpec
    | StudentTSpec
    | QuantileSpec,
    Field(discriminator="type"),
]


def add_implied_type(output: Any) -> Any:
    """Add the missing `type` to a raw `output` block with a key that only one type has, such as `components`."""
    if isinstance(output, dict) and "type" not in output:
        specs: dict[str, type[BaseHeadSpec]] = {"linear": LinearSpec, "mixture": MixtureSpec, "quantile": QuantileSpec}
        for name, spec in specs.items():
            specific_keys = spec.model_fields.keys() - BaseHeadSpec.model_fields.keys()
            if output.keys() & specific_keys:
                return {"type": name} | output
    return output


def choose_default_head(targets: Targets) -> HeadSpec:
    if isinstance(targets, NumericTargets):
        return LinearSpec(type="linear")
    return SigmoidSpec(type="sigmoid") if is_binary(targets) else SoftmaxSpec(type="softmax")


def is_binary(targets: Targets) -> bool:
    """Return whether every one of `targets` has two classes."""
    return isinstance(targets, CategoricalTargets) and len(targets.classes[0]) == 2


def describe_targets(targets: Targets) -> str:
    """Return a clause for an error message, such as "'species' has 3 classes"."""
    if isinstance(targets, ClassTargets):
        return f"{targets.names[0]!r} has {len(targets.classes[0]):,} classes"
    if isinstance(targets, NumericTargets):
        return f"{targets.names[0]!r} is numeric"
    if not isinstance(targets, CategoricalTargets):
        return f"there are {len(targets.names):,} targets"
    return f"the targets are {len(targets.names):,} binary labels"
