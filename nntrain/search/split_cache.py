"""The data of a sweep's trials: read once, encoded once for each distinct preprocessing, and without test rows."""

from dataclasses import replace
from pathlib import Path

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits, SplitOptions, load_config_rows, split_dataset
from nntrain.config.defaults.data import resolve_data_spec
from nntrain.config.model import NO_BACKBONE
from nntrain.data.raw_dataset import RawDataset
from nntrain.search.executors.base import SharedData


class SplitCache:
    def __init__(self) -> None:
        self._raw_datasets: dict[str, RawDataset] = {}
        self._splits: dict[tuple[str, SplitOptions], SharedData[DataSplits]] = {}

    def get_splits(self, config: Config) -> SharedData[DataSplits]:
        """Return the training and validation splits that `fit` would use for `config`."""
        options = SplitOptions.from_config(config)
        key = repr((config.data, _get_size_settings(config))), options
        if key not in self._splits:
            self._splits[key] = SharedData(self._build_splits(config, options))
        return self._splits[key]

    def _build_splits(self, config: Config, options: SplitOptions) -> DataSplits:
        """Split the data without opening a test file. The resolved spec keeps data.test, for `eval` on the best run."""
        spec = config.data
        raw = self._get_raw_dataset(config)
        test_split = resolve_data_spec(spec, raw).test
        if isinstance(test_split, Path):
            spec = spec.model_copy(update={"test": 0.0})
        splits = split_dataset(spec, options, raw)
        return replace(splits, test=None, spec=splits.spec.model_copy(update={"test": test_split}))

    def _get_raw_dataset(self, config: Config) -> RawDataset:
        options = SplitOptions.from_config(config)
        exposure_scaling = options.target_scaling if config.data.exposure else None
        model_settings = options.target_support, exposure_scaling, _get_size_settings(config)
        key = config.data.model_dump_json(exclude={"scaling", "target_transform"}) + repr(model_settings)
        if key not in self._raw_datasets:
            first = next(iter(self._raw_datasets.values()), None)
            self._raw_datasets[key] = _load_with_same_split(config, first)
        return self._raw_datasets[key]


def _get_size_settings(config: Config) -> tuple[bool, bool]:
    """Return the settings of the `model` block that affect the default size of photos."""
    return config.model.backbone == NO_BACKBONE, config.model.backbone is None


def _load_with_same_split(config: Config, first: RawDataset | None) -> RawDataset:
    """Load `config.data` with the split that was detected for `first`, so that all trials score the same rows."""
    if first is None:
        return load_config_rows(config)
    spec = config.data
    choice = first.split_choice
    columns = {name: kind for name, kind in choice.columns.items() if name not in spec.ignore}
    settings = {
        "split": choice.method,
        "group": choice.group,
        "time": choice.time_setting,
        "group_duplicates": first.originals is not None,
        "columns": columns | spec.columns,
    }
    raw = load_config_rows(config.with_data(**settings))
    return replace(raw, split_choice=replace(choice, columns=columns))
