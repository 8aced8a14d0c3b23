"""The resolved layers and head of one network."""

import math
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Literal, NamedTuple

from numpy.typing import DTypeLike

from nntrain.config.heads import HeadSpec
from nntrain.config.initializers import build_initializer
from nntrain.config.layers import LayerSpec, build_layers
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError, Key
from nntrain.heads.base import Head
from nntrain.heads.targets import NumericTargets, Targets
from nntrain.io.table import find_by_name
from nntrain.layers.base import Sequential
from nntrain.layers.dense import Dense
from nntrain.layers.linear_path import LinearPath
from nntrain.network.network import BodyBuilder, Network, TextInput, get_input_shape
from nntrain.resources import get_memory_limit
from nntrain.stored_format import Settings

if TYPE_CHECKING:
    from nntrain.config.backbone import BackboneArchitecture

PARAMETER_COPIES = 12  # gradients, moments and the best weights, and copies of those while a checkpoint is written
ACTIVATION_COPIES = 128  # a value and a gradient, in the narrowest tiles of a few threads
BACKBONE_ACTIVATION_COPIES = 8  # most of its layers are fused, and their gradients reuse a few buffers
MIN_CHECKED_BYTES = 1 << 26

Direction = Literal["increasing", "decreasing"]


class Architecture(NamedTuple):
    layers: list[LayerSpec]
    output: HeadSpec
    linear_path: bool = False
    max_residual: float | None = None
    robust_noise: bool = True
    monotone: dict[str, Direction] | None = None
    outputs: dict[str, HeadSpec] | None = None  # the head of each of several targets; `output` is then the first
    ngram_dropout: float = 0.0
    text_layer: int | Literal["output"] | None = None
    loss_weights: dict[str, float] | None = None
    backbone: BackboneArchitecture | None = None  # precedes `layers`

    @property
    def has_frozen_backbone(self) -> bool:
        return self.backbone is not None and not self.backbone.fine_tune

    def has_closed_form_head(self, inputs: InputSpec, targets: Targets) -> bool:
        """Return whether the logits are a linear function of a backbone's features, which least squares can fit."""
        is_linear = all(layer.type == "dropout" for layer in self.layers) and not inputs.columns
        return is_linear and not self.output.frozen and self.build_head(targets).canonical_link is not None

    def without_trunk(self) -> Architecture:
        """Return the architecture whose input is the features of `backbone`."""
        return self._replace(backbone=self.backbone.without_trunk()) if self.backbone else self

    @property
    def output_settings(self) -> Settings:
        """The `output` and `outputs` of a resolved `model` block."""
        return {"output": None if self.outputs else self.output, "outputs": self.outputs}

    @property
    def head_specs(self) -> list[HeadSpec]:
        return list(self.outputs.values()) if self.outputs else [self.output]

    def build_head(self, targets: Targets) -> Head:
        if self.outputs:
            from nntrain.heads.composite import CompositeHead

            pairs = zip(self.outputs.items(), targets.by_target, strict=True)
            heads = [self._build_single_head(spec, target, ("outputs", name)) for (name, spec), target in pairs]
            weights = [float(find_by_name(self.loss_weights or {}, name) or 1) for name in self.outputs]
            head: Head = CompositeHead(targets, heads, weights)
        else:
            head = self._build_single_head(self.output, targets, ("output",))
        is_supported = {
            "linear_path": any(part.supports_linear_path for part in head.independent_heads),
            "max_residual": any(part.max_residual for part in head.independent_heads),
        }
        for key, supported in is_supported.items():
            if getattr(self, key) and not supported:
                found = (
                    "no head in model.outputs is linear" if self.outputs else f"model.output is {self.output.type!r}"
                )
                raise ConfigError(
                    f"requires the linear output, but {found}", ("model", key), hint="remove this setting"
                )
        head.robust_noise = self.robust_noise
        return head

    def _build_single_head(self, spec: HeadSpec, targets: Targets, key: Key) -> Head:
        try:
            head = spec.build(targets)
        except ConfigError as error:
            raise error.prefix_key("model", *key) from None
        if isinstance(targets, NumericTargets) and targets.log and not spec.supports_log_targets:
            message = f"model.output {spec.type!r} does not support the transform 'log'"
            raise ConfigError(message, ("data", "target_transform"), hint="set it to 'none'")
        if head.max_residual and self.max_residual:
            head.max_residual = self.max_residual
        head.robust_noise = self.robust_noise
        return head

    def build_network(self, inputs: InputSpec, targets: Targets, dtype: DTypeLike, network_count: int = 1) -> Network:
        """Return an uninitialized network. Raise ConfigError if training `network_count` copies exceeds the memory."""
        try:
            hidden = self._build_hidden_blocks(inputs)
        except ConfigError as error:
            raise error.prefix_key("model") from None
        head = self.build_head(targets)
        if inputs.has_exposure and not head.exposure_logits:
            message = f"requires a count or an amount with a log link, but the model has a {head.title}"
            hint = "set model.output to poisson, negative_binomial, gamma or tweedie, without `moments`"
            raise ConfigError(message, ("data", "exposure"), hint=hint)
        feature_shape = hidden[-1].shape if hidden else get_input_shape(inputs)
        output_layer = Dense("output", feature_shape, head.logit_count, build_initializer(self.output.init or "lecun"))
        for parameter in output_layer.parameters:
            parameter.frozen = self.output.frozen
        if self.linear_path and inputs.outlier_limits is None:
            message = "requires a table with asinh scaling"
            raise ConfigError(
                message, ("model", "linear_path"), hint="set data.scaling to asinh, or remove this setting"
            )
        build_body: BodyBuilder = Sequential
        if self.linear_path:
            units = _find_linear_units(head) if self.outputs or head.logit_count > len(targets.names) else None
            max_target = self.max_residual or math.inf
            build_body = partial(LinearPath, input_spec=inputs, max_target=max_target, target_units=units)
        if self.monotone:
            from nntrain.config.monotone import build_constraints, build_monotone_body

            constraints = build_constraints(self.monotone, inputs, head)
            build_body = partial(build_monotone_body, build_body, inputs, constraints)
        text_input = self._choose_text_input(hidden) if inputs.table_spec.vocabulary_sizes else TextInput()
        network = Network(inputs, targets, hidden, output_layer, head, dtype, build_body, text_input)
        if not network.parameters:
            message = (
                "every layer is frozen, so the network has no trainable parameters; set `frozen` to false on a layer"
            )
            raise ConfigError(message, ("model", "output", "frozen"))
        activation_copies = BACKBONE_ACTIVATION_COPIES if self.backbone else ACTIVATION_COPIES
        value_count = PARAMETER_COPIES * network.storage_size + activation_copies * network.activation_count
        hint = "reduce model.layers or data.size" if network.is_spatial else "reduce the sizes in model.layers"
        if network.text_table:
            hint += ", or data.max_ngrams"
        check_training_memory(network, value_count, hint, ("model", "layers"))
        hint = f"this is the total for {network_count} networks; reduce model.ensemble or model.restarts"
        check_training_memory(network, network_count * value_count, hint, ("model", "ensemble"))
        return network

    def _choose_text_input(self, hidden_blocks: list[Sequential]) -> TextInput:
        dense_indices = [index for index, layer in enumerate(self.layers) if layer.type == "dense"]
        if self.text_layer not in (None, "output", *dense_indices):
            raise ConfigError(
                f"model.layers has no dense layer at index {self.text_layer}",
                ("model", "text_layer"),
                hint=f"set it to one of: {', '.join([*map(str, dense_indices), 'output'])}",
            )
        index = next(iter(dense_indices), "output") if self.text_layer is None else self.text_layer
        gate_stds = {i: layer.text_gate_std for i, layer in enumerate(self.layers) if layer.type == "dense"}
        for gated_index, gate_std in gate_stds.items():
            if gate_std and gated_index != index:
                raise ConfigError(
                    f"this layer reads no text, because model.text_layer is {index}",
                    ("model", "layers", gated_index, "text_gate_std"),
                    hint=f"remove this setting, or set model.text_layer to {gated_index}",
                )
        if isinstance(index, str):
            return TextInput(-1, self.ngram_dropout)
        block_names = [block.name for block in hidden_blocks]  # a backbone and implicit columns are blocks too
        return TextInput(block_names.index(f"layers.{index}"), self.ngram_dropout, gate_stds[index])

    def _build_hidden_blocks(self, inputs: InputSpec) -> list[Sequential]:
        blocks = [self.backbone.build(get_input_shape(inputs))] if self.backbone else []
        shape, first_layer_inputs = (blocks[0].shape, None) if blocks else (get_input_shape(inputs), inputs)
        if inputs.columns is None:
            return blocks + build_layers(self.layers, "", shape, first_layer_inputs)
        from nntrain.config.mixed_layers import build_mixed_layers

        return blocks + build_mixed_layers(self.layers, shape, first_layer_inputs, inputs.columns)

    def to_settings(self) -> Settings:
        """Return the keys of a `model` block that define this architecture, except for `backbone`."""
        layers = [layer.model_dump(mode="json") for layer in self.layers]
        outputs = {name: spec.model_dump(mode="json") for name, spec in (self.outputs or {}).items()} or None
        output = None if outputs else self.output.model_dump(mode="json")
        settings = self._asdict() | {"layers": layers, "output": output, "outputs": outputs}
        del settings["backbone"]
        return settings


def _find_linear_units(head: Head) -> dict[int, int]:
    """Map the index of each target whose part of `head` supports a linear path to its output unit."""
    parts = head.independent_heads
    offsets = list(accumulate((part.logit_count for part in parts), initial=0))
    return {index: offsets[index] for index, part in enumerate(parts) if part.supports_linear_path}


def check_training_memory(network: Network, value_count: int, hint: str, key: Key) -> None:
    """Raise ConfigError for the setting `key` if `value_count` values of `network.dtype` exceed the memory limit."""
    required_bytes = value_count * network.dtype.itemsize
    if required_bytes > MIN_CHECKED_BYTES and required_bytes > (limit := get_memory_limit()):
        size = f"{network.parameter_count:,} parameters and {network.activation_count:,} activations"
        raise ConfigError(
            f"training {size} requires {required_bytes / 1000000000.0:,.1f} GB, but the memory limit is "
            f"{limit / 1000000000.0:,.1f} GB",
            key,
            hint=hint,
        )
