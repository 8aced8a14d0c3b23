"""The defaults and the checks for `weight_decay: evidence`."""

import math
from typing import TYPE_CHECKING, Any

from nntrain.config.optimizer import FullBatchSpec
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.heads.targets import Targets
from nntrain.layers.dense import Dense
from nntrain.network.network import Network, get_input_shape
from nntrain.stored_format import Settings
from nntrain.training.early_stopping import LOG_EVIDENCE
from nntrain.uncertainty.laplace.priors import Priors

if TYPE_CHECKING:
    from nntrain.config.config import Config

MAX_COVARIANCE_SIZE = 10**7  # the model file holds the covariance of the weights
MAX_MAC_COUNT = 2 * 10**11  # in one re-estimation
DEFAULT_PARAMETER_COUNT = 1000
DEFAULT_ROUNDS = 100
_WEIGHT_DECAY_KEY = ("regularizer", "weight_decay")
_FIXED_DECAY_HINT = "set weight_decay to a number"
_DEFAULTS: dict[str, Settings] = {
    "data": {"validation": 0.0, "partial_targets": "skip", "detect_text": False},
    "optimizer": {"type": "lbfgs"},
    "early_stopping": {"metric": LOG_EVIDENCE, "patience": 10},
    "training": {"dtype": "float64"},
}


def add_evidence_defaults(raw_config: Any) -> Any:
    """Add `_DEFAULTS` to the unvalidated `raw_config` if its regularizer.weight_decay is "evidence"."""
    regularizer = raw_config.get("regularizer") if isinstance(raw_config, dict) else None
    if not isinstance(regularizer, dict) or regularizer.get("weight_decay") != "evidence":
        return raw_config
    settings = dict(raw_config)
    for name, defaults in _DEFAULTS.items():
        if isinstance(block := raw_config.get(name, {}), dict):
            settings[name] = block | {key: value for key, value in defaults.items() if block.get(key) is None}
    return settings


def check_evidence(config: Config) -> None:
    """Raise ConfigError if `config` has a setting that requires `weight_decay: evidence`, or conflicts with it."""
    if not config.regularizer.uses_evidence:
        if config.early_stopping and config.early_stopping.metric == LOG_EVIDENCE:
            message = (
                f"{LOG_EVIDENCE!r} is computed only by the evidence framework; set regularizer.weight_decay: evidence"
            )
            raise ConfigError(message, ("early_stopping", "metric"))
    elif not isinstance(config.optimizer, FullBatchSpec):
        cause = (
            f"weight_decay: evidence requires convergence to a minimum, which {config.optimizer.type} does not reach"
        )
        raise ConfigError(cause, ("optimizer",), hint="use lbfgs, cg or scg, or omit the optimizer")
    elif config.data.partial_targets == "keep" and len(config.data.targets) > 1:
        cause = "weight_decay: evidence requires rows that have all targets"
        raise ConfigError(cause, ("data", "partial_targets"), hint=f"remove this setting, or {_FIXED_DECAY_HINT}")
    elif config.model.refit:
        cause = "weight_decay: evidence requires no held-out rows, so model.refit is redundant"
        raise ConfigError(cause, ("model", "refit"), hint="remove model.refit and data.validation")


def adapt_defaults_to_evidence(defaults: Settings, config: Config, inputs: InputSpec, targets: Targets) -> Settings:
    """Return `defaults` with training.epochs in re-estimation rounds, and with one hidden layer as model.layers."""
    optimizer = config.optimizer
    first_stage_epochs = optimizer.after_epochs if isinstance(optimizer, FullBatchSpec) and optimizer.after else 0
    epochs = config.training.epochs or first_stage_epochs + DEFAULT_ROUNDS
    settings = defaults | {"training": defaults["training"] | {"epochs": epochs}}
    if config.model.layers is None:
        settings["model"] = {"layers": [_choose_hidden_layer(inputs, targets)]}
    return settings


def _choose_hidden_layer(inputs: InputSpec, targets: Targets) -> Settings:
    """Return a tanh layer, smooth for the Laplace approximation, with about `DEFAULT_PARAMETER_COUNT` parameters."""
    units = DEFAULT_PARAMETER_COUNT // (math.prod(get_input_shape(inputs)) + 1 + targets.output_count)
    return {"type": "dense", "units": min(max(units, 4), 32), "activation": "tanh"}


def build_priors(network: Network, row_count: int, relevance: bool) -> Priors:
    """Return the priors of `network`, or raise ConfigError if its evidence is undefined or exceeds the cost limits."""
    if not network.head.laplace:
        cause = f"'evidence' requires a linear, sigmoid or softmax output, not a {network.head.title}"
        raise ConfigError(cause, _WEIGHT_DECAY_KEY, hint=f"change model.output, or {_FIXED_DECAY_HINT}")
    if network.uses_batch_statistics:
        cause = "batch norm makes the loss invariant to the scale of the weights, so 'evidence' cannot estimate a decay"
        raise ConfigError(cause, _WEIGHT_DECAY_KEY, hint=f"set batch_norm to false, or {_FIXED_DECAY_HINT}")
    first_layer = next(layer for layer in network.body.children if layer.collect_parameters())
    supports_relevance = (
        isinstance(first_layer, Dense) and first_layer.weight.trainable and len(network.input_spec.shape) == 1
    )
    if relevance and network.text_table:
        cause = "automatic relevance determination does not support text columns"
        raise ConfigError(
            cause, ("regularizer", "relevance"), hint="add them to data.ignore, or set relevance to false"
        )
    if relevance and not supports_relevance:
        cause = "automatic relevance determination requires tabular inputs and a trainable dense first layer"
        raise ConfigError(cause, ("regularizer", "relevance"), hint="change the first layer, or set relevance to false")
    _check_evidence_cost(network, row_count)
    return Priors.from_network(network, relevance)


def _check_evidence_cost(network: Network, row_count: int) -> None:
    weight_count = sum(parameter.size for parameter in network.parameters)
    logit_count = network.head.logit_count
    gradient_count = row_count * logit_count
    matrix_size = weight_count * min(gradient_count, weight_count)
    has_matrix_per_target = network.head.needs_noise and gradient_count > weight_count
    value_count = matrix_size * logit_count if has_matrix_per_target else matrix_size
    if value_count > MAX_COVARIANCE_SIZE:
        cost = f"{value_count:,} values for the covariance, and the limit is {MAX_COVARIANCE_SIZE:,}"
    elif matrix_size * gradient_count > MAX_MAC_COUNT:
        cost = f"{matrix_size * gradient_count:.1e} operations per estimate, and the limit is {MAX_MAC_COUNT:.0e}"
    else:
        return
    subject = f"the evidence for {weight_count:,} weights, {row_count:,} rows and {logit_count:,} output(s)"
    raise ConfigError(
        f"{subject} requires {cost}", _WEIGHT_DECAY_KEY, hint=f"reduce model.layers, or {_FIXED_DECAY_HINT}"
    )
