"""The defaults for a table with text columns. See docs/text.md.

A hidden layer that reads n-grams can identify each training row, so it overfits before it has learned a precise
function of the other inputs. If those inputs matter more than the text, the text is therefore only a linear term.
"""

import math
from typing import NamedTuple

import numpy as np

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.data import MAX_VALIDATION_ROWS
from nntrain.config.defaults.ensemble import MAX_FOLDS
from nntrain.config.defaults.portfolio import add_portfolio_defaults, is_portfolio_automatic
from nntrain.config.defaults.tables import ENSEMBLE_WEIGHT_BUDGET, MAX_MEMBERS, MEMBER_MAC_BUDGET
from nntrain.config.heads import LinearSpec
from nntrain.data.text_screening import compare_text_with_other_inputs
from nntrain.dataset import InputSpec, sample_dataset
from nntrain.engine.buffers import ALIGNMENT, round_up
from nntrain.stored_format import Settings

TEXT_WEIGHTS = "*.text_weight"
NGRAM_DROPOUT = 0.8

TEXT_VARIANCE_FACTOR = 2  # the estimate of a text's explained variance is too low by at least this factor
MAX_WEAK_INPUT_VARIANCE = 0.3  # inputs that explain less gain little from a deep network
WEAK_INPUT_FACTOR = 20  # beside such inputs, a text that explains this many times less variance still leads
MAX_NOISY_TARGET_VARIANCE = 0.3  # a numeric target of which all inputs explain less is regularized more
MIN_STRONG_TEXT_VARIANCE = 0.2  # a text that explains less has noisy labels, which require early stopping

CLASS_LINEAR_RATE_FACTOR = 3.0
NUMERIC_LINEAR_RATE_FACTORS = (0.5, 8.0)  # the limits
LINEAR_RATE_PER_VARIANCE = 30  # per fraction of the other inputs' residual variance that the text explains
MAX_CANDIDATE_TEXT_WEIGHTS = 500_000  # with padding; the default portfolio holds about 40 networks in memory

INITIAL_STD = 0.4  # the other inputs then gate the hidden units, so that they interact with the text
TEXT_ONLY_INITIAL_STD = 0.1
CATEGORY_UNITS = 16  # more than for tables, so that the effect of a text can differ between many categories
MAX_SMALL_VOCABULARY = 12_000
MIN_ROWS_FOR_MAX_FOLDS = 4000  # a tenth is then enough to validate, so each member can train on more rows
MIN_VALIDATED_ROWS = 1500  # by all members together, if they have no early stopping
MAX_SMALL_FOLDS = 30
ROWS_PER_RATE_SHIFT = 600  # see `_choose_likelihood_settings`
MAX_RATE_SHIFT = 7
BATCH_SIZE = 64
MAX_SMALL_BATCH_ROWS = 30_000
MIN_EPOCHS = 4
DEFAULT_EPOCHS = 16
MIN_STEPS = 1000
MIN_NOISY_TARGET_STEPS = 600
SHIFTED_RATE_EPOCHS = 32  # the n-grams learn more slowly at a shifted rate
MAX_SHIFTED_RATE_STEPS = 5000
SPARSE_MAC_COST = 8  # of a multiply-accumulate on an n-gram's weights, relative to one in a dense layer


class ShallowSettings(NamedTuple):
    """The hyperparameters of the network with one hidden layer that depend on its loss."""

    units: int
    member_counts: tuple[int, int]  # for a small and a large vocabulary, whose weights dominate the time and model.h5
    hidden_dropout: float
    ngram_dropout: float
    ngram_weight_decay: float
    optimizer: Settings
    min_steps: int = MIN_STEPS
    has_shifted_rate: bool = False


def adapt_defaults_to_text(defaults: Settings, config: Config, splits: DataSplits, budget: float) -> None:
    """Modify the `defaults` for tables in place, for the text columns of `splits` and the heads of `config`.

    `budget` multiplies the training cost of the portfolio for tables, if that applies.
    """
    text_variance, other_variance = compare_text_with_other_inputs(splits.encoder, splits.train)
    text_factor = WEAK_INPUT_FACTOR if other_variance < MAX_WEAK_INPUT_VARIANCE else TEXT_VARIANCE_FACTOR
    if text_factor * text_variance < other_variance:
        _use_linear_term(defaults, splits, text_variance / max(1 - other_variance, 1e-6))
        if is_portfolio_automatic(config, splits):
            _add_table_portfolio(defaults, config, splits, budget)
        return
    inputs = splits.encoder.input_spec
    batch_size = defaults["training"]["batch_size"]
    if len(splits.train) <= MAX_SMALL_BATCH_ROWS:
        batch_size = min(batch_size, BATCH_SIZE)
    heads = config.model.resolve_architecture(splits.encoder.targets).head_specs
    is_least_squares = all(isinstance(head, LinearSpec) or head.uses_moments for head in heads)
    is_noisy = text_variance + other_variance < MAX_NOISY_TARGET_VARIANCE
    if is_least_squares:
        settings = _choose_least_squares_settings(batch_size, is_noisy)
        _set_category_rate(defaults["model"]["layers"][0], settings.optimizer, inputs)
    else:
        settings = _choose_likelihood_settings(splits)
    _use_shallow_network(defaults, splits, settings, batch_size)
    supports_gates = bool(inputs.cardinalities) and config.model.text_layer != "output"
    if is_least_squares and is_noisy and supports_gates and is_portfolio_automatic(config, splits):
        _add_gated_portfolio(defaults, splits)
    is_strong_sole_input = text_variance >= MIN_STRONG_TEXT_VARIANCE and not _has_other_inputs(inputs)
    if is_strong_sole_input and settings.has_shifted_rate and "optimizer" in defaults:
        # Overconfidence raises the validation loss while the error still falls, and calibration corrects it.
        defaults["early_stopping"] = None
        _shrink_folds(defaults["model"], len(splits.train))


def _shrink_folds(model: Settings, row_count: int) -> None:
    """Hold out fewer rows from each member of `model`, as only the metrics and the calibration require them."""
    if "folds" in model:
        model["folds"] = min(max(model["folds"], model["ensemble"] * row_count // MIN_VALIDATED_ROWS), MAX_SMALL_FOLDS)


def _has_only_class_targets(splits: DataSplits) -> bool:
    return all(column.is_categorical for column in splits.encoder.schema.targets)


def _use_linear_term(defaults: Settings, splits: DataSplits, residual_fraction: float) -> None:
    """Add the n-grams to the output layer. They explain `residual_fraction` of what the other inputs do not."""
    defaults["model"] |= {"text_layer": "output", "ngram_dropout": NGRAM_DROPOUT}
    if "optimizer" not in defaults:
        return
    if _has_only_class_targets(splits):
        rate_factor = CLASS_LINEAR_RATE_FACTOR
    else:
        rate_factor = float(np.clip(LINEAR_RATE_PER_VARIANCE * residual_fraction, *NUMERIC_LINEAR_RATE_FACTORS))
    defaults["optimizer"]["rate_factors"][TEXT_WEIGHTS] = round(rate_factor, 1)
    _set_ngram_weight_decay(defaults, 0.0)


def _add_table_portfolio(defaults: Settings, config: Config, splits: DataSplits, budget: float) -> None:
    """Add the portfolio for tables, with the linear term of `defaults` in each candidate, unless it is too large."""
    row_stride = round_up(splits.encoder.targets.output_count, ALIGNMENT)
    if row_stride * sum(splits.encoder.input_spec.vocabulary_sizes) > MAX_CANDIDATE_TEXT_WEIGHTS:
        return
    add_portfolio_defaults(defaults, config, splits, budget)
    if portfolio := defaults["model"].get("portfolio"):
        for candidate in portfolio["candidates"].values():
            candidate["rate_factors"][TEXT_WEIGHTS] = defaults["optimizer"]["rate_factors"][TEXT_WEIGHTS]
            candidate["regularizer"]["groups"] |= defaults["regularizer"]["groups"]


def _set_ngram_weight_decay(defaults: Settings, weight_decay: float) -> None:
    """Give the n-grams their own decay, as a lazy update decays frequent ones the most, which overfit the least."""
    defaults["regularizer"]["groups"] = {"text": {"arrays": [TEXT_WEIGHTS], "weight_decay": weight_decay}}


def _choose_least_squares_settings(batch_size: int, is_noisy: bool) -> ShallowSettings:
    """Return the settings for standardized numeric targets with a squared error.

    Adam's epsilon exceeds the typical gradient, so a step is proportional to the gradient, as in SGD. Rare n-grams and
    categories are then shrunk as in ridge regression, where a small epsilon would give each a step of the same size.
    """
    optimizer: Settings = {
        "learning_rate": 0.02,
        "epsilon": 0.05 * BATCH_SIZE / batch_size,  # like the gradient of an n-gram that occurs in one row of a batch
        "rate_factors": {TEXT_WEIGHTS: 25.0, "output.weight": 0.5, "output.bias": 0.5},
    }
    return ShallowSettings(
        units=48,
        member_counts=(10, 6),
        hidden_dropout=0.33 if is_noisy else 0.15,
        ngram_dropout=0.65,
        ngram_weight_decay=0.04 if is_noisy else 0.0,
        optimizer=optimizer,
        min_steps=MIN_NOISY_TARGET_STEPS if is_noisy else MIN_STEPS,
    )


def _choose_likelihood_settings(splits: DataSplits) -> ShallowSettings:
    """Return the settings for classes, and for other heads whose gradients have no known scale.

    With more rows of classes, the learning rate shifts from the n-grams to the output layer, and training is longer.
    The n-grams then learn a representation that the classes share, instead of the labels of single rows.
    """
    row_count = len(splits.train)
    is_classification = _has_only_class_targets(splits)
    rate_shift = min(max(1, row_count // ROWS_PER_RATE_SHIFT), MAX_RATE_SHIFT) if is_classification else 1
    optimizer = {
        "learning_rate": 3e-3 if is_classification else 1.5e-3,  # logits span a wider range than standardized numbers
        "rate_factors": {TEXT_WEIGHTS: round(8 / rate_shift, 1), "output.weight": float(rate_shift)},
    }
    return ShallowSettings(
        units=64,
        member_counts=(6, 6),
        hidden_dropout=0.1,
        ngram_dropout=0.85 if rate_shift > 1 else NGRAM_DROPOUT,
        ngram_weight_decay=0.0,
        optimizer=optimizer,
        has_shifted_rate=rate_shift > 1,
    )


def _set_category_rate(first_layer: Settings, optimizer: Settings, inputs: InputSpec) -> None:
    """Raise the learning rate of category embeddings, whose gradients are as sparse as those of n-grams."""
    max_cardinality = max(inputs.cardinalities, default=0)
    if first_layer["type"] == "embedding" and max_cardinality > first_layer["most_one_hot"]:
        optimizer["rate_factors"]["*.categories.*"] = 12.0
        # The pattern must also match in a fold of the resolved config, which has fewer categories.
        first_layer["most_one_hot"] = min(first_layer["most_one_hot"], max_cardinality // 2)


def _use_shallow_network(defaults: Settings, splits: DataSplits, settings: ShallowSettings, batch_size: int) -> None:
    """Replace the dense layers of `defaults` with one that reads the n-grams, and shorten the training."""
    model = defaults["model"]
    inputs = splits.encoder.input_spec
    model["layers"] = _choose_shallow_layers(model["layers"], settings, inputs)
    model["ngram_dropout"] = settings.ngram_dropout
    if model.get("linear_path"):
        model["linear_path"] = False
    if "ensemble" in model:
        model["ensemble"] = _choose_member_count(model["ensemble"], settings, sum(inputs.vocabulary_sizes))
        if MIN_ROWS_FOR_MAX_FOLDS <= len(splits.train) <= MAX_FOLDS * MAX_VALIDATION_ROWS:
            model["folds"] = MAX_FOLDS
    defaults["training"] = {"epochs": _choose_epochs(splits, settings, batch_size), "batch_size": batch_size}
    if "optimizer" in defaults:
        defaults["optimizer"] |= {"beta2": 0.999} | settings.optimizer
        defaults["regularizer"]["weight_decay"] = 0.05
        _set_ngram_weight_decay(defaults, settings.ngram_weight_decay)


def _add_gated_portfolio(defaults: Settings, splits: DataSplits) -> None:
    """Add a portfolio of two variants of the network of `defaults` with `CategoryGates`, unless it is too large.

    Hidden units learn interactions of a text with categories only from a strong signal, whereas the gates are fixed.
    They multiply the effective learning rate of the n-grams by 1 + text_gate_std^2, which the rate factors offset.
    """
    model = defaults["model"]
    inputs = splits.encoder.input_spec
    *input_layers, dense = model["layers"]
    weight_count = 2 * model["ensemble"] * dense["units"] * (sum(inputs.vocabulary_sizes) + sum(inputs.cardinalities))
    if len(splits.train) > MAX_SMALL_BATCH_ROWS or weight_count > ENSEMBLE_WEIGHT_BUDGET:
        return
    rate_factors = defaults["optimizer"]["rate_factors"]
    relu = {
        "layers": [*input_layers, dense | {"text_gate_std": 1.2}],
        "rate_factors": rate_factors | {TEXT_WEIGHTS: 13.0},
    }
    nearly_linear_layer = {"activation": "leaky_relu", "coefficient": 0.4, "dropout": 0.2, "text_gate_std": 1.8}
    nearly_linear = {
        "layers": [*input_layers, dense | nearly_linear_layer],
        "rate_factors": rate_factors | {TEXT_WEIGHTS: 7.0},
        "epoch_factor": 0.65,
        "early_stopping": False,  # a small fold stops at a noisy epoch, and the selection already rejects overfitting
    }
    candidates = {"relu": relu, "nearly_linear": nearly_linear}
    model["portfolio"] = {"candidates": candidates, "screening_members": model["ensemble"]}


def _has_other_numbers(inputs: InputSpec) -> bool:
    return inputs.shape[0] > len(inputs.vocabulary_sizes)  # each text has one numeric feature, its length


def _has_other_inputs(inputs: InputSpec) -> bool:
    return _has_other_numbers(inputs) or bool(inputs.cardinalities)


def _choose_shallow_layers(
    table_layers: list[Settings], settings: ShallowSettings, inputs: InputSpec
) -> list[Settings]:
    """Return the input layers of `table_layers`, followed by one dense layer."""
    dense_index = [layer["type"] for layer in table_layers].index("dense")
    first, *input_layers, dense = table_layers[: dense_index + 1]
    if first["type"] == "embedding":
        first = first | {"category_units": CATEGORY_UNITS, "bins": first["bins"] if _has_other_numbers(inputs) else 0}
    max_std = INITIAL_STD if _has_other_inputs(inputs) else TEXT_ONLY_INITIAL_STD
    init = dense["init"] | {"std": min(dense["init"]["std"], max_std)}
    return [first, *input_layers, dense | {"units": settings.units, "dropout": settings.hidden_dropout, "init": init}]


def _choose_member_count(table_member_count: int, settings: ShallowSettings, ngram_count: int) -> int:
    member_count = settings.member_counts[ngram_count > MAX_SMALL_VOCABULARY]
    if table_member_count < MAX_MEMBERS:  # the table is large enough to be limited by time or memory
        member_count = min(member_count, table_member_count)
    max_members_in_memory = 2 * (ENSEMBLE_WEIGHT_BUDGET // (settings.units * ngram_count) // 2)
    return max(2, min(member_count, max_members_in_memory))


def _choose_epochs(splits: DataSplits, settings: ShallowSettings, batch_size: int) -> int:
    row_count = len(splits.train)
    tokens = sample_dataset(splits.train, 1000).tokens
    assert tokens is not None
    epoch_mac_count = row_count * SPARSE_MAC_COST * settings.units * max(1.0, float(np.mean(tokens.lengths.sum(1))))
    steps_per_epoch = math.ceil(row_count / batch_size)
    preferred_epochs = max(DEFAULT_EPOCHS, settings.min_steps // steps_per_epoch)
    if settings.has_shifted_rate:
        preferred_epochs = max(preferred_epochs, min(SHIFTED_RATE_EPOCHS, MAX_SHIFTED_RATE_STEPS // steps_per_epoch))
    return max(MIN_EPOCHS, min(round(MEMBER_MAC_BUDGET / epoch_mac_count), preferred_epochs))
