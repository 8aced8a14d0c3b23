"""Resolves `model.output` and `model.outputs` to one head for each of several targets."""

from collections.abc import Iterable, Mapping, Sequence

from nntrain.config.heads import HeadSpec, choose_default_head
from nntrain.errors import ConfigError
from nntrain.heads.targets import MixedTargets, Targets
from nntrain.io.table import find_by_name, format_names

JOINT_HEAD_TYPES = ("linear", "sigmoid", "mixture")  # one such head predicts several targets of the same kind
LAYER_KEYS = ("init", "frozen")


def resolve_outputs(
    output: HeadSpec | None,
    outputs: Mapping[str, HeadSpec] | None,
    targets: Targets,
    loss_weights: Mapping[str, float] | None = None,
) -> dict[str, HeadSpec] | None:
    """Return the head of each of `targets`, or None if one head predicts all of them.

    A target's head is its entry in `outputs`, or else `output`, or else its default.
    """
    outputs = outputs or {}
    _check_target_names("outputs", outputs, targets.names)
    _check_target_names("loss_weights", loss_weights or (), targets.names)
    if loss_weights and len(targets.names) == 1:
        raise ConfigError("requires several targets", ("model", "loss_weights"), hint="remove this setting")
    is_joint = not output or (output.type in JOINT_HEAD_TYPES and not output.uses_moments)
    if not (outputs or loss_weights) and not isinstance(targets, MixedTargets) and is_joint:
        return None
    resolved = {
        name: find_by_name(outputs, name) or output or choose_default_head(encoding)
        for name, encoding in zip(targets.names, targets.by_target, strict=True)
    }
    for name, spec in resolved.items():
        if spec.type == "perceptron":
            key = ("model", "output") if spec is output else ("model", "outputs", name)
            message = "'perceptron' has no likelihood, so it cannot be one of several heads"
            raise ConfigError(message, key, hint="use sigmoid or softmax")
    layer_settings = {key: _find_layer_setting(resolved, key) for key in LAYER_KEYS}
    layer_settings["init"] = layer_settings["init"] or "lecun"
    return {name: spec.model_copy(update=layer_settings) for name, spec in resolved.items()}


def _check_target_names(key: str, names: Iterable[str], target_names: Sequence[str]) -> None:
    for name in names:
        if find_by_name(dict.fromkeys(target_names, True), name) is None:
            hint = f"the targets are {format_names(target_names)}"
            raise ConfigError(f"{name!r} is not a target", ("model", key, name), hint=hint)


def _find_layer_setting(outputs: Mapping[str, HeadSpec], key: str) -> object:
    """Return the value of `key` for the output layer, which all heads share. Those that set it must agree."""
    values = {name: getattr(spec, key) for name, spec in outputs.items() if key in spec.model_fields_set}
    values = {name: value for name, value in values.items() if value is not None}
    shared = next(iter(values.values()), getattr(next(iter(outputs.values())), key))
    for name, value in values.items():
        if value != shared:
            message = f"the heads share one output layer, but `{key}` differs from that of {next(iter(values))!r}"
            raise ConfigError(message, ("model", "outputs", name, key), hint="set it for one head only")
    return shared
