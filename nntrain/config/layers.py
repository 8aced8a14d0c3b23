"""Specs of hidden layers. Each spec builds a Sequential of primitive layers."""

from typing import Annotated, Literal, Self

from pydantic import Field

from nntrain.config.embedding import EmbeddingSpec
from nntrain.config.initializers import build_initializer
from nntrain.config.layer_base import ActivationName, HiddenSpec, LinearBlockSpec, Probability, UnitCount
from nntrain.config.spatial_layers import ConvSpec, GlobalPoolSpec, PoolSpec, check_is_spatial
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.layers.activations import Activation
from nntrain.layers.base import Layer, Sequential, Shape
from nntrain.layers.dense import Dense
from nntrain.layers.dropout import Dropout
from nntrain.layers.pooling import build_global_pool
from nntrain.layers.residual import Residual
from nntrain.layers.scale import Scale
from nntrain.layers.squeeze_excitation import SqueezeExcitation


class DenseSpec(LinearBlockSpec):
    """A fully connected layer. An image input is flattened first."""

    type: Literal["dense"]
    units: UnitCount
    """The number of output units."""
    text_gate_std: float | None = Field(None, gt=0, le=100)
    """If this layer reads text, the standard deviation of fixed random gates on its n-gram sums. They depend on the
    categories of the row, so that the effect of an n-gram can differ between categories."""

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        assert self.init
        has_bias = not self.batch_norm
        is_followed_by_relu = self.activation == "relu" and not self.batch_norm
        dense = Dense(name, input_shape, self.units, build_initializer(self.init), has_bias, is_followed_by_relu)
        return self._build_linear_block(name, dense)


class SqueezeExcitationSpec(HiddenSpec):
    """Multiplies each channel by a factor from 0 to 1, which two dense layers compute from the channel means."""

    type: Literal["squeeze_excitation"]
    units: UnitCount
    """The number of units of the hidden layer."""
    activation: ActivationName = "relu"
    """The activation function of the hidden layer."""
    frozen: bool = False
    """Exclude this layer's parameters from training."""

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        check_is_spatial(input_shape)
        specs: list[LayerSpec] = [
            DenseSpec(type="dense", units=self.units, activation=self.activation),
            DenseSpec(type="dense", units=input_shape[0], activation="sigmoid"),
        ]
        excitation = [build_global_pool(input_shape), *build_layers(specs, f"{name}.", input_shape[:1])]
        return [SqueezeExcitation(input_shape, Sequential(excitation))]


class DropoutSpec(HiddenSpec):
    """A standalone dropout layer, for example for input dropout."""

    type: Literal["dropout"]
    rate: Probability
    """The dropout probability of each element during training."""

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        return [Dropout(name, input_shape, self.rate)]


class ScaleSpec(HiddenSpec):
    """Multiplies each feature or channel by a learned scale factor."""

    type: Literal["scale"]
    init: Literal["ones", "correlation"] = "ones"
    """The initializer of the scale factors. correlation makes the factor of each numeric feature of a table
    proportional to its squared correlation (r^2) with the target."""
    frozen: bool = False
    """Exclude this layer's parameters from training."""

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        if self.init == "correlation":
            raise ConfigError(
                "'correlation' requires tabular data and the first position in model.layers",
                ("init",),
                hint="move the layer to index 0, or set `init` to 'ones'",
            )
        return [Scale(name, input_shape)]

    def build_input_sublayers(self, name: str, input_shape: Shape, input_spec: InputSpec) -> list[Layer]:
        if self.init == "correlation" and len(input_spec.shape) == 1:
            return [Scale(name, input_shape, screened_count=input_spec.shape[0])]
        return self.build_sublayers(name, input_shape)


class ResidualSpec(HiddenSpec):
    """A residual block, whose skip connection adds the block's input to its output."""

    type: Literal["residual"]
    layers: list[LayerSpec] = Field(min_length=1)
    """The layers of the residual branch."""
    shortcut: list[LayerSpec] | None = Field(None, min_length=1)
    """The layers of the skip connection. By default none, or a linear projection if the branch changes the shape."""
    activation: ActivationName = "identity"
    """The activation function applied after the addition."""
    frozen: bool = False
    """Exclude all parameters of the block from training."""

    def with_defaults(self) -> Self:
        layers = [layer.with_defaults() for layer in self.layers]
        shortcut = self.shortcut and [layer.with_defaults() for layer in self.shortcut]
        return self.model_copy(update={"layers": layers, "shortcut": shortcut})

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        branch = Sequential(build_layers(self.layers, f"{name}.", input_shape))
        shortcut = None
        if self.shortcut:
            shortcut = Sequential(build_layers(self.shortcut, f"{name}.", input_shape, key="shortcut"))
            if shortcut.shape != branch.shape:
                message = f"the output shape {shortcut.shape} differs from that of `layers`, {branch.shape}"
                raise ConfigError(message, ("shortcut",))
        block = Residual(name, input_shape, branch, shortcut)
        return [block] if self.activation == "identity" else [block, Activation(name, block.shape, self.activation)]


class ColumnsSpec(HiddenSpec):
    """For a table with an image column: flattens the image features, and appends the other columns. If it is omitted,
    they are appended before the first dense layer."""

    type: Literal["columns"]
    layers: list[LayerSpec] = Field(default_factory=list)
    """The layers that the other columns pass through first, as in a table without images."""

    def with_defaults(self) -> Self:
        return self.model_copy(update={"layers": [layer.with_defaults() for layer in self.layers]})

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        message = (
            "a columns layer requires an image column beside other inputs, and occurs once, in model.layers itself"
        )
        raise ConfigError(message, hint="remove this layer")


LayerSpec = Annotated[
    DenseSpec
    | ConvSpec
    | PoolSpec
    | GlobalPoolSpec
    | SqueezeExcitationSpec
    | DropoutSpec
    | ResidualSpec
    | EmbeddingSpec
    | ScaleSpec
    | ColumnsSpec,
    Field(discriminator="type"),
]


def build_layers(
    specs: list[LayerSpec],
    name_prefix: str,
    input_shape: Shape,
    input_spec: InputSpec | None = None,
    key: str = "layers",
    first_index: int = 0,
) -> list[Sequential]:
    """Build one Sequential per spec of the list `key`. Parameter names follow the config keys, as in `layers.0.weight`.

    `input_spec` is passed if `specs[0]` is the first layer of the network.
    """
    blocks: list[Sequential] = []
    for index, spec in enumerate(specs, first_index):
        name = f"{name_prefix}{key}.{index}"
        try:
            blocks.append(spec.build(name, blocks[-1].shape) if blocks else spec.build(name, input_shape, input_spec))
        except ConfigError as error:
            raise error.prefix_key(key, index) from None
    return blocks
