"""Selects defaults for the settings that a config omits, from the size and the type of the data."""

import math

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.ensemble import choose_ensemble_settings, choose_train_weight, is_bagged
from nntrain.config.defaults.images import choose_image_defaults
from nntrain.config.defaults.portfolio import add_portfolio_defaults, is_portfolio_automatic
from nntrain.config.defaults.robustness import choose_robustness_settings
from nntrain.config.defaults.tables import choose_table_defaults
from nntrain.config.evidence import adapt_defaults_to_evidence
from nntrain.config.full_batch import adapt_defaults_to_full_batch
from nntrain.config.optimizer import FullBatchSpec, LbfgsSpec
from nntrain.config.resolved import ResolvedConfig
from nntrain.config.training import EarlyStoppingSpec
from nntrain.dataset import InputSpec
from nntrain.heads.targets import CategoricalTargets
from nntrain.network.network import get_input_shape
from nntrain.resources import get_core_count
from nntrain.stored_format import Settings
from nntrain.training.validation import WEIGHTED_LOSS

DEFAULT_STEP_COUNT = 20_000  # the typical step count to convergence, independent of the row count
MAX_SELECTED_HEADS = 20  # more numeric targets share one linear head, which is faster


def resolve_config(config: Config, splits: DataSplits, budget: float = 1.0) -> ResolvedConfig:
    """Return `config` with its omitted settings inferred from `splits`. Resolution is idempotent.

    `budget` multiplies the training cost of the default portfolio.
    """
    targets = splits.encoder.targets
    if config.model.monotone:
        from nntrain.config.monotone import check_monotone

        check_monotone(config, splits)
    config = select_default_heads(config, splits)
    if _is_generalized_linear_model(config, splits.encoder.input_spec):
        config = config.model_copy(update={"optimizer": LbfgsSpec(type="lbfgs")})
    user_settings = config.model_dump(exclude_unset=True, exclude={"data", "sweep"})
    defaults = _choose_defaults(config, splits, budget, has_optimizer_type="type" in user_settings.get("optimizer", ()))
    defaults_run_all_epochs = defaults.pop("early_stopping", {}) is None
    if defaults_run_all_epochs and "early_stopping" not in user_settings:
        user_settings["early_stopping"] = None
    elif config.early_stopping:
        epochs = defaults["training"]["epochs"]
        user_settings["early_stopping"] = _resolve_early_stopping(config.early_stopping, config, splits, epochs)
    settings = Config.model_validate(_merge_settings(defaults, user_settings) | {"data": splits.spec})
    architecture = settings.model.resolve_architecture(targets)
    ensemble_settings = choose_ensemble_settings(settings.model, config, splits)
    settings = settings.with_model(layers=architecture.layers, **architecture.output_settings, **ensemble_settings)
    if architecture.outputs:
        from nntrain.config.defaults.loss_weights import choose_loss_weights

        settings = settings.with_model(loss_weights=choose_loss_weights(architecture, splits.train))
    return ResolvedConfig.from_settings(settings, targets)


def select_default_heads(config: Config, splits: DataSplits) -> Config:
    """Return `config` with the heads that `splits` select for its numeric targets, unless it sets them."""
    if not _should_select_heads(config, splits):
        return config
    from nntrain.config.defaults.likelihood import select_heads

    return select_heads(config, splits)


def _should_select_heads(config: Config, splits: DataSplits) -> bool:
    """Return whether the heads of numeric targets are selected from the data. An exposure rules out the linear head."""
    targets = splits.encoder.targets
    inputs = splits.encoder.input_spec
    if config.model.output or isinstance(targets, CategoricalTargets):
        return False
    is_default_table = (
        config.model.layers is None and len(inputs.shape) == 1 and len(targets.names) <= MAX_SELECTED_HEADS
    )
    uses_line_search = isinstance(config.optimizer, FullBatchSpec)
    return inputs.has_exposure or (is_default_table and config.model.select_output and not uses_line_search)


def _choose_defaults(config: Config, splits: DataSplits, budget: float, has_optimizer_type: bool) -> Settings:
    inputs = splits.encoder.input_spec
    targets = splits.encoder.targets
    row_count = len(splits.train)
    input_shape = get_input_shape(inputs)
    defaults: Settings = {
        "optimizer": {"type": "adam", "learning_rate": 3e-3},
        "training": _choose_training_defaults(config, row_count),
    }
    pixel_count = 0
    if backbone := _choose_backbone(config, splits):
        from nntrain.config.defaults.photos import choose_photo_defaults

        defaults = _merge_settings(defaults, choose_photo_defaults(config, splits, backbone, has_optimizer_type))
    elif config.model.layers is None and len(input_shape) == 3:
        pixel_count = math.prod(input_shape[1:])
        batch_norm = config.training.get_batch_size(row_count) > 1
        image_defaults = choose_image_defaults(inputs, targets, row_count, has_optimizer_type, batch_norm)
        defaults = _merge_settings(defaults, image_defaults)
    elif config.model.layers is None:
        table_defaults = choose_table_defaults(
            inputs, row_count, has_optimizer_type, config.has_automatic_ensemble, targets.output_count
        )
        table_defaults["model"] |= choose_robustness_settings(config, splits)
        if inputs.vocabulary_sizes:
            from nntrain.config.defaults.text import adapt_defaults_to_text

            adapt_defaults_to_text(table_defaults, config, splits, budget)
        elif is_portfolio_automatic(config, splits):
            add_portfolio_defaults(table_defaults, config, splits, budget)
        defaults = _merge_settings(defaults, table_defaults)
    epochs = config.training.epochs or defaults["training"]["epochs"]
    defaults["training"]["epochs"] = epochs
    defaults["optimizer"]["schedule"] = {"type": "cosine", "warmup": min(1.0, epochs / 20)}
    if isinstance(config.optimizer, FullBatchSpec):
        defaults = adapt_defaults_to_full_batch(
            defaults, config.optimizer, config.training.epochs, row_count, pixel_count
        )
    if config.regularizer.uses_evidence:
        defaults = adapt_defaults_to_evidence(defaults, config, inputs, targets)
    if has_optimizer_type:
        # A learning rate that suits new layers would erase pretrained weights.
        optimizer = defaults.pop("optimizer")
        if backbone and optimizer.get("rate_factors") and not isinstance(config.optimizer, FullBatchSpec):
            defaults["optimizer"] = {key: optimizer[key] for key in ("learning_rate", "rate_factors")}
    return defaults


def _choose_backbone(config: Config, splits: DataSplits) -> str | None:
    if not splits.encoder.schema.shape and not config.model.has_backbone_settings:
        return None
    from nntrain.config.defaults.backbone import choose_backbone

    return choose_backbone(config, splits.encoder)


def _choose_training_defaults(config: Config, row_count: int) -> Settings:
    default_batch_size = min(256, max(16, 2 ** round(math.log2(max(row_count, 1) / 64))))
    batch_size = config.training.get_batch_size(row_count) if config.training.batch_size else default_batch_size
    steps_per_epoch = math.ceil(row_count / batch_size)
    epochs = config.training.epochs or min(2000, max(10, DEFAULT_STEP_COUNT // steps_per_epoch))
    return {"epochs": epochs, "batch_size": default_batch_size, "threads": get_core_count()}


def _is_generalized_linear_model(config: Config, inputs: InputSpec) -> bool:
    """Return whether `config` is linear or logistic regression, with no setting that requires gradient descent.

    L-BFGS is then the default, because gradient descent stops far from the minimum if the inputs are correlated.
    """
    training = config.training
    requests_descent = config.optimizer.model_fields_set or training.batch_size or training.sampling != "shuffled"
    is_convex = config.model.layers == [] and config.model.head_types.isdisjoint(("mixture", "perceptron"))
    return is_convex and len(inputs.shape) == 1 and not requests_descent and not config.augmentation


def _resolve_early_stopping(
    spec: EarlyStoppingSpec, config: Config, splits: DataSplits, epochs: int
) -> Settings | None:
    targets = splits.encoder.targets
    head = config.model.resolve_architecture(targets).build_head(targets)
    has_validation = bool(splits.validation) or is_bagged(config, splits)
    metric = spec.resolve_metric(head, has_validation, has_class_weights=config.training.class_weights is not None)
    if metric is None:
        return None
    settings = spec.model_dump() | {"metric": metric, "patience": spec.patience or _choose_patience(config, epochs)}
    if spec.train_weight is None and metric in ("validation_loss", f"validation_{WEIGHTED_LOSS}"):
        has_text = bool(splits.encoder.input_spec.vocabulary_sizes)  # rows that share only a text are not copies
        settings["train_weight"] = None if has_text else choose_train_weight(splits.split_keys)
    return settings


def _choose_patience(config: Config, epochs: int) -> int:
    """Return the default early_stopping.patience for `epochs`. It is larger for a first-order optimizer, whose loss
    still improves late in the learning rate schedule.
    """
    return max(50, epochs // 10) if isinstance(config.optimizer, FullBatchSpec) else max(10, epochs // 2)


def _merge_settings(defaults: Settings, overrides: Settings) -> Settings:
    """Merge `overrides` into each block of `defaults`. A null keeps the default, except for `schedule`."""
    merged = defaults | overrides
    for name, default_block in defaults.items():
        if isinstance(block := overrides.get(name), dict):
            merged[name] = default_block | {
                key: value for key, value in block.items() if value is not None or key == "schedule"
            }
    return merged
