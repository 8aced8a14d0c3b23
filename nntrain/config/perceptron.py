"""The defaults and the checks for `output: perceptron`."""

from typing import Any

from nntrain.config.base import expand_type_shorthand
from nntrain.config.model import ModelSpec
from nntrain.errors import ConfigError

ROSENBLATT_OPTIMIZER = {
    "type": "sgd",
    "learning_rate": 1.0,
}  # from zero weights, the learning rate only scales the result


def add_perceptron_defaults(raw_config: Any) -> Any:
    """Default a perceptron's `raw_config` to Rosenblatt's rule: no hidden layers, zero weights, batch size 1."""
    model = raw_config.get("model") if isinstance(raw_config, dict) else None
    if not isinstance(model, dict) or model.get("layers"):
        return raw_config
    output = expand_type_shorthand(model.get("output"))
    if not isinstance(output, dict) or output.get("type") != "perceptron":
        return raw_config
    settings = raw_config | {"model": model | {"layers": []}}
    optimizer = expand_type_shorthand(raw_config.get("optimizer", {}))
    training = raw_config.get("training", {})
    if isinstance(optimizer, dict) and isinstance(training, dict) and optimizer.get("type", "sgd") == "sgd":
        settings["model"]["output"] = {"init": "zeros"} | output
        settings |= {"optimizer": ROSENBLATT_OPTIMIZER | optimizer, "training": {"batch_size": 1} | training}
    return settings


def check_perceptron(model: ModelSpec) -> None:
    """Raise ConfigError if `model` combines a perceptron with a setting that requires probabilities."""
    if model.head_type != "perceptron":
        return
    is_enabled = {"ensemble": model.ensemble > 1, "calibrate": model.calibrate, "threshold": model.threshold}
    for name, enabled in is_enabled.items():
        if enabled:
            cause = f"`{name}` requires probabilities, which model.output 'perceptron' does not predict"
            raise ConfigError(cause, ("model", name), hint="remove it, or use a sigmoid or softmax output")
