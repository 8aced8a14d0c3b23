"""The defaults for tables: a bagged ensemble of small networks on embedded columns. See docs/defaults.md."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nntrain.config.embedding import EmbeddingSpec
from nntrain.dataset import InputSpec
from nntrain.engine.buffers import ALIGNMENT, round_up
from nntrain.stored_format import Settings

MIN_ROWS_FOR_WIDE_LAYERS = 2000
MAX_EMBEDDED_FEATURES = 100  # embeddings of more numeric features overfit, and cost more than the rest of the network
MAX_DENSE_UPDATE_CATEGORIES = 40_000  # in all columns; updating more vectors in every step would dominate its cost
MIN_ROWS_PER_FEATURE = 20  # below this, a table with many numeric features uses feature screening
DEFAULT_ACTIVATIONS = ("relu", "swish", "swish")  # ReLU for sharp boundaries; after swish, dropout adds less bias
DEFAULT_EPOCHS = 64
MIN_EPOCHS = 8
MIN_STEPS = 600
MAX_MEMBERS = 6  # the member count is even, because two cores train two members at a time
MEMBER_MAC_BUDGET = 5e11  # for the forward passes of one member; a larger table trains for fewer epochs
ENSEMBLE_MAC_BUDGET = 2e12  # for all members; a larger table has fewer members
ENSEMBLE_WEIGHT_BUDGET = 20_000_000  # for all members, about 1 GB in training; a wider table has fewer members


class NetworkPlan(NamedTuple):
    embedding: EmbeddingSpec
    units: int
    batch_size: int
    epochs: int
    mac_count: int  # of one row's forward pass, which is about the number of weights


def choose_table_defaults(
    inputs: InputSpec, row_count: int, has_optimizer_type: bool, use_ensemble: bool, output_count: int = 1
) -> Settings:
    """Return the default settings for a table with `row_count` training rows and `output_count` classes or targets.

    If `has_optimizer_type` (the config sets optimizer.type), the AdamW defaults and their weight decay are omitted.
    """
    plan = _plan_network(inputs, row_count, output_count)
    input_layers: list[Settings] = [plan.embedding.model_dump(), {"type": "scale"}]
    numeric_count = inputs.shape[0]
    if numeric_count > MAX_EMBEDDED_FEATURES and row_count < MIN_ROWS_PER_FEATURE * numeric_count:
        input_layers = [{"type": "scale", "init": "correlation"}]
    layers = [*input_layers, *choose_dense_layers(inputs, plan.units)]
    defaults: Settings = {
        "model": {"layers": layers, "calibrate": True, "conditional_calibration": True},
        "training": {"epochs": plan.epochs, "batch_size": plan.batch_size},
    }
    if use_ensemble:
        member_count = count_affordable_members(inputs, row_count, output_count)
        defaults["model"]["ensemble"] = max(2, min(MAX_MEMBERS, member_count))
    if not has_optimizer_type:
        optimizer = {"type": "adamw", "learning_rate": 5e-3, "beta2": 0.95, "rate_factors": {"*.factor": 4.0}}
        defaults |= {"optimizer": optimizer, "regularizer": {"weight_decay": 0.3}}
    return defaults


def count_affordable_members(inputs: InputSpec, row_count: int, output_count: int, budget: float = 1.0) -> int:
    """Return the even number of default networks that fit in memory, and in `budget` times ENSEMBLE_MAC_BUDGET."""
    plan = _plan_network(inputs, row_count, output_count)
    max_members_in_budget = 2 * round(budget * ENSEMBLE_MAC_BUDGET / (row_count * plan.mac_count * plan.epochs) / 2)
    return min(max_members_in_budget, 2 * (ENSEMBLE_WEIGHT_BUDGET // plan.mac_count // 2))


def estimate_weight_count(inputs: InputSpec, row_count: int, output_count: int) -> int:
    """Estimate the stored values of one default network, including its vectors of categories and of n-grams."""
    plan = _plan_network(inputs, row_count, output_count)
    category_count = plan.embedding.category_units * sum(inputs.cardinalities)
    return plan.mac_count + category_count + round_up(output_count, ALIGNMENT) * sum(inputs.vocabulary_sizes)


def _plan_network(inputs: InputSpec, row_count: int, output_count: int) -> NetworkPlan:
    has_many_features = inputs.shape[0] > MAX_EMBEDDED_FEATURES
    bins = 0 if has_many_features else min(128, max(8, 8 * round(math.sqrt(row_count) / 10)))
    lazy_update = sum(inputs.cardinalities) > MAX_DENSE_UPDATE_CATEGORIES
    embedding = EmbeddingSpec(type="embedding", bins=bins, lazy_update=lazy_update)
    units = 128 if row_count < MIN_ROWS_FOR_WIDE_LAYERS else 192
    batch_size = min(256, max(16, 2 ** round(math.log2(4 * row_count) / 2)))
    mac_count = _estimate_mac_count(inputs, embedding, units, output_count)
    preferred_epochs = max(DEFAULT_EPOCHS, MIN_STEPS // math.ceil(row_count / batch_size))
    epochs = max(MIN_EPOCHS, min(round(MEMBER_MAC_BUDGET / (row_count * mac_count)), preferred_epochs))
    return NetworkPlan(embedding, units, batch_size, epochs, mac_count)


def _estimate_mac_count(inputs: InputSpec, embedding: EmbeddingSpec, units: int, output_count: int) -> int:
    """Estimate the multiply-accumulate count of one row's forward pass, with `embedding` and layers of `units`."""
    per_numeric_feature = units
    if embedding.bins:
        per_numeric_feature += embedding.units * (embedding.bins + units)
    categorical = sum(
        units * (cardinality if cardinality <= embedding.most_one_hot else embedding.category_units)
        for cardinality in inputs.cardinalities
    )
    return inputs.shape[0] * per_numeric_feature + categorical + units * (2 * units + output_count)


def choose_dense_layers(
    inputs: InputSpec, units: int, activations: Sequence[str] = DEFAULT_ACTIVATIONS, dropout: float = 0.1
) -> list[Settings]:
    """Return a layer of `units` for each of `activations`."""
    layers: list[Settings] = [
        {"type": "dense", "units": units, "activation": activation, "dropout": dropout} for activation in activations
    ]
    # He initialization with the column count as the fan-in: embeddings start at 0, and a one-hot vector has a single 1.
    std = math.sqrt(2 / (inputs.shape[0] + len(inputs.cardinalities)))
    for layer in layers[:1]:
        layer["init"] = {"type": "normal", "std": float(f"{std:.2g}")}
    return layers
