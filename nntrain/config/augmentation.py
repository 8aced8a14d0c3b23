"""Specs of data augmentation and tangent propagation."""

from typing import Literal, Self

from pydantic import Field, model_validator

from nntrain.config.base import Spec
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError, Key
from nntrain.network.augmentation import Transformations
from nntrain.network.loss import TangentPenalty
from nntrain.network.network import get_input_shape


class GeometricTransformSpec(Spec):
    """Defines the continuous geometric transformations that augmentation and tangent propagation share."""

    shift: float = Field(0.0, ge=0, le=10_000)
    """The maximum translation in pixels, in either direction along each axis."""
    rotation: float = Field(0.0, ge=0, le=180)
    """The maximum rotation in degrees, in either direction."""
    scale: float = Field(0.0, ge=0, le=10)
    """Zoom in or out by a factor of up to 1 + scale."""
    shear: float = Field(0.0, ge=0, le=80)
    """The maximum shear angle in degrees, in either direction."""
    elastic: float = Field(0.0, ge=0, le=1000)
    """Elastic distortion: the standard deviation, in pixels, of a smooth random displacement field."""
    smoothness: float = Field(4.0, ge=1, le=10_000)
    """The length scale, in pixels, over which the elastic displacement field is smoothed."""

    def _get_enabled_keys(self) -> list[str]:
        """Return the config key of each geometric transformation whose magnitude is nonzero."""
        magnitudes = {
            "shift": self.shift,
            "rotation": self.rotation,
            "scale": self.scale,
            "shear": self.shear,
            "elastic": self.elastic,
        }
        return [name for name, magnitude in magnitudes.items() if magnitude]

    def _check_input_shape(self, inputs: InputSpec, section_key: Key) -> None:
        """Raise a ConfigError under `section_key` if an enabled transformation does not apply to `inputs`."""
        enabled_keys = self._get_enabled_keys()
        if enabled_keys and len(get_input_shape(inputs)) != 3:
            raise ConfigError(
                f"{enabled_keys[0]} requires image or signal inputs, but the data is tabular",
                (*section_key, enabled_keys[0]),
                hint="remove this setting, or set data.shape if the columns are pixels or signal samples",
            )
        for name in ("rotation", "shear"):
            if name in enabled_keys and 1 in inputs.shape[:2]:
                raise ConfigError(
                    f"{name} requires a 2D image, but the input is a signal of shape {inputs.shape}",
                    (*section_key, name),
                    hint="use shift, scale or elastic",
                )

    def _build_transformations(self) -> Transformations:
        return Transformations(
            shift=self.shift,
            rotation=self.rotation,
            scale=self.scale,
            shear=self.shear,
            elastic=self.elastic,
            smoothness=self.smoothness,
        )


class AugmentationSpec(GeometricTransformSpec):
    crop: float = Field(0.0, ge=0, le=0.9)
    """Random resized crops: the maximum fraction of the height, and of the width, that is cut off before the rest is
    stretched to the original size."""
    flip: Literal["horizontal", "vertical", "both"] | bool = False
    """Flip each image with probability 0.5. true means horizontal (left to right)."""
    noise: float = Field(0.0, ge=0)
    """The standard deviation of Gaussian noise added to the standardized numeric inputs. It also applies to tables."""

    def _get_enabled_keys(self) -> list[str]:
        return super()._get_enabled_keys() + [key for key in ("crop", "flip") if getattr(self, key)]

    def build(self, inputs: InputSpec) -> Transformations | None:
        """Return the augmentation of `inputs`, or None if every transformation is disabled."""
        self._check_input_shape(inputs, ("augmentation",))
        if not self._get_enabled_keys() and not self.noise:
            return None
        return self._build_transformations()._replace(
            crop=self.crop,
            flip_horizontal=self.flip in (True, "horizontal", "both"),
            flip_vertical=self.flip in ("vertical", "both"),
            noise=self.noise,
        )


class TangentSpec(GeometricTransformSpec):
    strength: float = Field(1.0, gt=0)
    """The coefficient lambda of the penalty (lambda / 2) |J tau|^2, where J is the Jacobian of the logits and tau is
    the tangent vector of a transformation."""

    @model_validator(mode="after")
    def _require_transformation(self) -> Self:
        if not self._get_enabled_keys():
            raise ValueError(
                "no transformation is enabled; "
                "specify a transformation to which the outputs should be invariant, such as shift: 1 or rotation: 10"
            )
        return self

    def build(self, inputs: InputSpec) -> TangentPenalty:
        self._check_input_shape(inputs, ("regularizer", "tangent_propagation"))
        return TangentPenalty(self.strength, self._build_transformations())
