"""Migrates archives and configs from earlier format versions, so that other modules handle only `FORMAT_VERSION`."""

from typing import Any, Literal

from nntrain.stored_format import Settings

type ArchiveKind = Literal["model", "checkpoint", "sweep"]

_FORMAT_1_DATE_FORMAT = {"century_start": 1969, "time_zone": "UTC"}
_FORMAT_1_LAYOUT = {"fill_merged_cells": False, "skip_rows": "minimal"}
_FORMAT_1_DEFAULTS = {
    **{f"data.{key}": value for key, value in (_FORMAT_1_DATE_FORMAT | _FORMAT_1_LAYOUT).items()},
    "data.detect_codes": False,
    "data.drop_index": False,
    "data.duration_unit": "stored",
    "data.encoder_rows": "train",
    "data.group_duplicates": False,
    "data.merge_labels": False,
    "data.percent": "points",
    "data.sentinel_dates": "keep",
    "model.robust_noise": False,
    "model.small_sample_correction": False,
}
_FORMAT_2_LAYOUT = {"partial_targets": "skip"}
_FORMAT_2_DEFAULTS = {f"data.{key}": value for key, value in _FORMAT_2_LAYOUT.items()} | {
    "data.detect_text": False,
    "model.select_output": False,
}
_FORMAT_3_DEFAULTS: dict[str, Any] = {"model.prior_shrinkage": False, "data.sentinel_numbers": "keep"}
_FORMAT_4_DEFAULTS: dict[str, Any] = {"model.conditional_calibration": False}


def migrate_tree(tree: dict[str, Any], kind: ArchiveKind, format_version: int) -> Any:
    """Return the `tree` of an archive that was written in `format_version`, in the types of stored_format.py."""
    if format_version < 2:
        tree = _migrate_format_1(tree, kind)
    if format_version < 3:
        tree = _migrate_format_2(tree, kind)
    if format_version < 4:
        tree = _migrate_format_3(tree, kind)
    if format_version < 5:
        tree = _migrate_format_4(tree, kind)
    return tree


def migrate_settings(settings: Settings, format_version: int) -> Settings:
    """Return a copy of the config `settings` with the explicit settings that reproduce a run of `format_version`.

    `settings` may be resolved, or as the user wrote it: unvalidated, and with any block omitted.
    """
    if format_version < 2:
        settings = _add_defaults(settings, _get_format_1_defaults(settings))
    if format_version < 3:
        settings = _add_defaults(settings, _get_format_2_defaults(settings))
    if format_version < 4:
        settings = _add_defaults(settings, _get_format_3_defaults(settings))
    if format_version < 5:
        settings = _add_defaults(settings, _FORMAT_4_DEFAULTS)
    return settings


def _get_format_1_defaults(settings: Settings) -> dict[str, Any]:
    """Return the values, by "block.key", that a run of format 1 with `settings` used for keys that it does not set."""
    data = _get_block(settings, "data")
    model = _get_block(settings, "model")
    split = next((key for key in ("time", "group") if data.get(key)), "random")
    defaults = _FORMAT_1_DEFAULTS | {"data.split": split}
    is_ensemble_swept = "model.ensemble" in _get_block(_get_block(settings, "sweep"), "space")
    if split == "time" and model.get("layers") is not None and model.get("ensemble", 1) == 1 and not is_ensemble_swept:
        defaults["model.refit"] = False
    if model.get("layers") is None and _get_block(settings, "regularizer").get("weight_decay") != "evidence":
        defaults["data.scaling"] = "robust"
    return defaults


def _get_format_2_defaults(settings: Settings) -> dict[str, Any]:
    """Return the values, by "block.key", that a run of format 2 with `settings` used for keys that it does not set."""
    defaults: dict[str, Any] = dict(_FORMAT_2_DEFAULTS)
    if _get_block(settings, "model").get("layers") is None:
        defaults["model.backbone"] = "none"
    return defaults


def _get_format_3_defaults(settings: Settings) -> dict[str, Any]:
    """Return the values, by "block.key", that a run of format 3 with `settings` used for keys that it does not set."""
    has_layers = _get_block(settings, "model").get("layers") is not None
    return _FORMAT_3_DEFAULTS | ({} if has_layers else {"model.portfolio": False})


def _get_block(settings: Settings, name: str) -> Settings:
    block = settings.get(name)
    return block if isinstance(block, dict) else {}


def _add_defaults(settings: Settings, defaults: dict[str, Any]) -> Settings:
    """Return a copy of `settings` in which each "block.key" of `defaults` is set, if it was omitted or null."""
    settings = dict(settings)
    for dotted_key, value in defaults.items():
        name, key = dotted_key.split(".")
        block = settings.get(name) or {}
        if isinstance(block, dict) and block.get(key) is None:
            settings[name] = block | {key: value}
    return settings


def _migrate_format_4(tree: dict[str, Any], kind: ArchiveKind) -> dict[str, Any]:
    """Add to the `tree` of `kind` the keys that format 5 introduced, and the settings that were implicit before it."""
    return tree | {"calibration_curves": []} if kind == "model" else _migrate_stored_configs(tree, kind, 4)


def _migrate_format_3(tree: dict[str, Any], kind: ArchiveKind) -> dict[str, Any]:
    """Add to the `tree` of `kind` the keys that format 4 introduced, and the settings that were implicit before it."""
    if kind != "model":
        return _migrate_stored_configs(_add_portfolio_state(tree, kind), kind, 3)
    if tree["training_range"]:
        tree["training_range"]["prior_logits"] = []
    return tree | {"input_summary": None, "reference": None}


def _add_portfolio_state(tree: dict[str, Any], kind: ArchiveKind) -> dict[str, Any]:
    """Record in the trainer state of a checkpoint, or of a sweep's best trial, that no candidate is selected."""
    if kind == "checkpoint":
        return tree | {"selected": []}
    return tree | {"winner": tree["winner"] and tree["winner"] | {"selected": []}}


def _migrate_stored_configs(tree: dict[str, Any], kind: ArchiveKind, format_version: int) -> dict[str, Any]:
    """Apply `migrate_settings` to each config in the `tree` of a checkpoint or a sweep."""
    if kind == "sweep":
        origin = tree["origin"]
        return tree | {"origin": origin | {"config": migrate_settings(origin["config"], format_version)}}
    return tree | {
        key: migrate_settings(tree[key], format_version) for key in ("given", "first_config") if tree.get(key)
    }


def _migrate_format_2(tree: dict[str, Any], kind: ArchiveKind) -> dict[str, Any]:
    """Add to the `tree` of `kind` the settings that were implicit up to format 2."""
    if kind != "model":
        return _migrate_stored_configs(tree, kind, 2)
    schema = tree["encoder"]["schema"]
    schema["layout"] = schema.get("layout", {}) | _FORMAT_2_LAYOUT
    return tree


def _migrate_format_1(tree: dict[str, Any], kind: ArchiveKind) -> dict[str, Any]:
    """Add the keys that format 2 introduced, and defaults for the keys that were optional, to the `tree` of `kind`."""
    match kind:
        case "model":
            settings = migrate_settings({"model": tree["architecture"]}, 1)["model"]
            architecture = {key: settings[key] for key in ("layers", "output", "robust_noise")}
            return tree | {
                "architecture": settings,
                "encoder": _migrate_format_1_encoder(tree["encoder"]),
                "estimated": tree.get("estimated", False),
                "members": [{"architecture": architecture, "weight": 1.0} | member for member in tree["members"]],
                "training_range": None,
            }
        case "checkpoint":
            no_warm_start: dict[str, Any] = {"reading": {}, "scaling": {}, "table": None}
            warm_start = no_warm_start | tree.get("borrowed", {})
            if warm_start["table"]:
                warm_start["table"] = _migrate_format_1_encoder(warm_start["table"])
            configs = {key: migrate_settings(tree[key], 1) for key in ("given", "first_config") if tree.get(key)}
            return {"given": None, "fold_logits": []} | tree | configs | {"borrowed": warm_start}
        case "sweep":
            origin = tree["origin"] | {"config": migrate_settings(tree["origin"]["config"], 1)}
            return tree | {"origin": origin, "trials": [{"estimated": False} | trial for trial in tree["trials"]]}


def _migrate_format_1_encoder(encoder: dict[str, Any]) -> dict[str, Any]:
    """Record in `encoder` how format 1 read rows, merged cells, dates, percentages and typed durations."""
    schema = encoder["schema"]
    schema["layout"] = dict(_FORMAT_1_LAYOUT)
    for column in filter(None, (*schema["columns"], *schema["targets"], schema["weights"])):
        if column["kind"] == "date":
            column |= _FORMAT_1_DATE_FORMAT
        elif column["kind"] == "number":
            column["duration_unit"] = "stored"
            if column.get("unit") == "%":
                column["percent"] = "points"
    return encoder | {"scaling": encoder["scaling"] | {"outlier_limit": None}}
