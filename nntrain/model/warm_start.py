"""Warm starts: loads the weights of the `--init-from` model, and the preprocessing that they were trained with."""

import logging
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Self

import numpy as np

from nntrain.config.architecture import Architecture
from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.ensemble import choose_ensemble_settings
from nntrain.config.member import MemberConfig
from nntrain.config.model import NO_BACKBONE
from nntrain.config.optimizer import FirstOrderSpec
from nntrain.config.portfolio import PortfolioSpec
from nntrain.config.regularizer import select_matching_patterns
from nntrain.config.resolved import ResolvedConfig
from nntrain.dataset import Array
from nntrain.errors import ConfigError
from nntrain.heads.targets import Targets
from nntrain.model.model import Model
from nntrain.model.remap_input_weights import remap_input_weights
from nntrain.network.network import Network
from nntrain.preprocessing.encoder import Encoder
from nntrain.stored_format import Settings, WarmStartState, Weights

log = logging.getLogger("nntrain")


@dataclass
class SourcePreprocessing:
    """The read options and input scaling of the source model. Stored in checkpoints, so resuming does not load it."""

    data_settings: Settings = field(default_factory=dict)
    pixel_scaling: dict[str, Array] = field(default_factory=dict)  # empty, or each channel's `shift` and `scale`
    table_encoder: Encoder | None = None

    @classmethod
    def from_encoder(cls, source: Encoder, user_config: Config) -> Self:
        data = user_config.data
        if source.schema.has_mixed_inputs:
            settings = source.schema.image_settings | source.schema.percent_settings
            return cls({"scaling": source.table_encoder.scaler.method} | settings, table_encoder=source)
        is_table = data.target and data.train.suffix not in (".npz", ".h5", ".hdf5")
        if data.train.is_dir() or (is_table and source.schema.reads_image_files):  # an array has its own size
            return cls(source.schema.image_settings)
        if source.schema.shape:
            return cls()
        return cls({"scaling": source.scaler.method} | source.schema.percent_settings, table_encoder=source)

    def apply_to_config(self, config: Config) -> Config:
        """Return `config` with `data_settings` as the defaults for the keys that it does not set explicitly."""
        explicit = config.data.model_dump(include=set(self.data_settings), exclude_unset=True, exclude_none=True)
        return config.with_data(**self.data_settings | explicit)

    def apply_to_splits(self, splits: DataSplits) -> DataSplits:
        """Return `splits` with `pixel_scaling`. The network scales pixels itself, so the datasets do not change."""
        if not self.pixel_scaling:
            return splits
        scaler = replace(splits.encoder.scaler, shift=self.pixel_scaling["shift"], scale=self.pixel_scaling["scale"])
        return replace(splits, encoder=replace(splits.encoder, scaler=scaler))

    def state_dict(self) -> WarmStartState:
        table = self.table_encoder.state_dict() if self.table_encoder else None
        return {"reading": self.data_settings, "scaling": self.pixel_scaling, "table": table}

    @classmethod
    def from_state_dict(cls, state: WarmStartState) -> Self:
        table_encoder = Encoder.from_state_dict(state["table"]) if state["table"] else None
        return cls(state["reading"], state["scaling"], table_encoder)


def choose_pixel_scaling(source: Encoder, fitted: Encoder, config: Config) -> dict[str, Array]:
    """Return the pixel scaling of `source` if `fitted` has a compatible format and value range, and otherwise {}.

    Reusing the scaling preserves brightness differences between the two datasets.
    """
    if not source.schema.shape or not fitted.schema.shape or config.data.scaling == "none":
        return {}
    if (source.schema.shape[2], source.schema.bit_depth) != (fitted.schema.shape[2], fitted.schema.bit_depth):
        return {}
    low, high = source.scaler.expected_range
    if (fitted.scaler.low < low).any() or (fitted.scaler.high > high).any():
        return {}
    return {"shift": source.scaler.shift, "scale": source.scaler.scale}


def use_source_backbone(config: Config, source: Model) -> Config:
    """Return `config` with the backbone of the image model `source`, or with none, unless `config` names one."""
    if config.model.backbone or not source.encoder.schema.shape:
        return config
    keys = [key for key in ("intermediate_features", "upsample") if getattr(config.model, key) is None]
    inherited = {key: getattr(source.spec, key) for key in keys}
    return config.with_model(backbone=source.spec.backbone or NO_BACKBONE, **inherited)


def adapt_to_source(config: ResolvedConfig, user_config: Config, source: Model, splits: DataSplits) -> ResolvedConfig:
    """Return `config` with the folds and the layers of `source`, where `user_config` omits them."""
    config = _use_source_folds(config, user_config, source, splits)
    return _use_source_layers(config, user_config, source, splits.encoder)


def _use_source_folds(config: ResolvedConfig, user_config: Config, source: Model, splits: DataSplits) -> ResolvedConfig:
    """With other folds of the same file, a member would be validated and calibrated on rows that it has learned."""
    if not (user_config.has_automatic_ensemble and config.model.bagging and source.spec.folds):
        return config
    settings = config.settings.with_model(ensemble=source.spec.ensemble, folds=source.spec.folds)
    settings = settings.with_model(**choose_ensemble_settings(settings.model, user_config, splits))
    return ResolvedConfig.from_settings(settings, splits.encoder.targets)


def _use_source_layers(config: ResolvedConfig, user_config: Config, source: Model, encoder: Encoder) -> ResolvedConfig:
    """Return `config` with the layers of `source`, unless `user_config` sets layers or the input shape differs.

    The sizes of the default layers depend on the row count, so they might not match the weights of `source`.
    """
    if user_config.model.layers is not None or encoder.schema.shape != source.encoder.schema.shape:
        return config
    architecture = source.primary_member.architecture
    linear_path = config.model.linear_path and architecture.linear_path
    settings = config.settings.with_model(
        layers=architecture.layers, linear_path=linear_path, text_layer=architecture.text_layer
    )
    if config.model.portfolio and not user_config.model.portfolio:
        settings = settings.with_model(portfolio=_get_selected_portfolio(source, user_config))
    if not user_config.model.head_types and encoder.targets.has_same_outputs(source.targets):
        settings = _use_source_heads(settings, architecture, encoder.targets)
    resolved = ResolvedConfig.from_settings(settings, encoder.targets)
    if "rate_factors" in user_config.optimizer.model_fields_set:
        return resolved
    return _drop_unmatched_rate_factors(resolved, encoder)


def _drop_unmatched_rate_factors(config: ResolvedConfig, encoder: Encoder) -> ResolvedConfig:
    """Return `config` without the default `optimizer.rate_factors` for arrays that the source's layers do not have."""
    optimizer = config.settings.optimizer
    if not isinstance(optimizer, FirstOrderSpec) or not optimizer.rate_factors:
        return config
    rate_factors: dict[str, float] = {}
    for member in config.members:
        if member.fold_index == 0:
            network = member.architecture.build_network(encoder.input_spec, encoder.targets, member.training.dtype)
            rate_factors |= select_matching_patterns(network, optimizer.rate_factors)
    optimizer = optimizer.model_copy(update={"rate_factors": rate_factors})
    return ResolvedConfig.from_settings(config.settings.model_copy(update={"optimizer": optimizer}), encoder.targets)


def _get_selected_portfolio(source: Model, user_config: Config) -> PortfolioSpec | None:
    """Return the portfolio of the candidates that have members in `source`, each with its layers written out."""
    if not source.spec.portfolio:
        return None
    layers = {member.candidate: member.architecture.layers for member in source.members}
    overridden = {"batch_size": None} if user_config.training.batch_size else {}
    candidates = {
        name: spec.model_copy(update={"layers": layers[name], **overridden})
        for name, spec in source.spec.portfolio.candidates.items()
        if name in layers
    }
    return source.spec.portfolio.model_copy(update={"candidates": candidates})


def _use_source_heads(settings: Config, source: Architecture, targets: Targets) -> Config:
    """Return `settings` with selected heads whose logits mean what those of `source` do, where the support allows."""
    selected = settings.model.resolve_architecture(targets).head_specs
    source_specs = source.head_specs * (1 if source.outputs else len(targets.names))
    specs = {}
    for name, spec, source_spec in zip(targets.names, cycle(selected), source_specs):
        if source_spec.target_scaling == spec.target_scaling and source_spec.type in ("linear", spec.type):
            spec = source_spec.model_copy(update={"init": spec.init, "frozen": spec.frozen})
        elif source_spec.uses_moments and spec.target_scaling == "standardize":
            spec = spec.model_copy(update={"moments": getattr(source_spec, "moments", None)})
        specs[name] = spec
    first, *others = specs.values()
    if not source.outputs and all(spec == first for spec in others):
        return settings.with_model(output=first, outputs=None)
    return settings.with_model(output=None, outputs=specs)


def select_initial_weights(source: Model, config: ResolvedConfig, splits: DataSplits, origin: str) -> list[Weights]:
    """Return the initial weights that the members of `config` cycle through."""
    names = splits.encoder.feature_names
    is_table = not splits.encoder.schema.shape and not source.encoder.schema.shape
    if is_table and (new_count := len(set(names) - set(source.encoder.feature_names))):
        log.warning("--init-from %s has no weights for %s of the %s input features", origin, new_count, len(names))
    candidates = [member for member in config.members if member.fold_index == 0]
    transfers = [_transfer_weights(source, candidate, splits, is_table) for candidate in candidates]
    loaded_names = [set(network.load_matching_weights(weights[0])) for network, weights in transfers]
    best = max(range(len(transfers)), key=lambda index: len(loaded_names[index]))
    _log_transferred_layers(transfers[best][0], loaded_names[best], origin)
    return [weights for by_fold in zip(*(weights for _, weights in transfers), strict=True) for weights in by_fold]


def _transfer_weights(
    source: Model, config: MemberConfig, splits: DataSplits, is_table: bool
) -> tuple[Network, list[Weights]]:
    """Return the network of `config`, and the weights that match it from each member of one candidate of `source`.

    That is the candidate of the same name, or else the one with the largest weight. The output layer is included only
    if `splits` has the same targets as `source`.
    """
    encoder = splits.encoder
    network = config.build_network(encoder.input_spec, encoder.targets, splits.train)
    has_candidate = any(member.candidate == config.candidate for member in source.members)
    candidate = config.candidate if has_candidate else source.primary_member.candidate
    sources = [member.network for member in source.members if member.candidate == candidate]
    if is_table:
        member_weights = remap_input_weights(sources, source.encoder, network, encoder)
    else:
        member_weights = [source_network.state_dict() for source_network in sources]
    has_same_outputs = encoder.targets.has_same_outputs(source.targets)
    selected = [_drop_mismatched_layers(weights, network, has_same_outputs) for weights in member_weights]
    if not has_same_outputs or source.spec.monotone != config.architecture.monotone:
        selected = [_drop_monotone_layers(weights) for weights in selected]
    return network, selected


def _get_layer_name(parameter_name: str) -> str:
    return parameter_name.rpartition(".")[0]


def _drop_mismatched_layers(weights: Weights, network: Network, keep_output: bool) -> Weights:
    """Return `weights` without the layers whose weight shape differs in `network`.

    Their biases and running statistics are dropped too, as they are incompatible with reinitialized weights. The output
    layer is dropped unless `keep_output` is set, and buffers always are, because they describe the training rows.
    """
    mismatched = {
        _get_layer_name(name)
        for name, parameter in network.named_parameters.items()
        if name.endswith(".weight") and np.shape(weights.get(name, ())) != parameter.shape
    }
    if not keep_output:
        mismatched.add("output")
    names = [name for name in weights if name not in network.buffers and _get_layer_name(name) not in mismatched]
    return {name: weights[name] for name in names}


def _drop_monotone_layers(weights: Weights) -> Weights:
    return {name: array for name, array in weights.items() if not name.startswith("monotone.")}


def _log_transferred_layers(network: Network, loaded_names: set[str], origin: str) -> None:
    if not any(name.endswith("weight") for name in loaded_names):
        raise ConfigError(
            f"--init-from {origin}: none of its weights match this network by name and shape",
            hint="use the same model.layers and data.inputs as that model",
        )
    not_loaded = [parameter for name, parameter in network.named_parameters.items() if name not in loaded_names]
    new_layers = ", ".join(dict.fromkeys(_get_layer_name(parameter.name) for parameter in not_loaded))
    log.info("Starting from the weights of %s%s", origin, f", with new weights in {new_layers}" if new_layers else "")
    frozen = [parameter for parameter in not_loaded if parameter.frozen and parameter.role == "weight"]
    if frozen:
        frozen_layers = ", ".join(_get_layer_name(parameter.name) for parameter in frozen)
        log.warning(
            "--init-from %s has no weights that match %s, so untrained weights are frozen in those layers",
            origin,
            frozen_layers,
        )
