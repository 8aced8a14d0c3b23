"""Trains the experiments' configs in memory. Unlike `nntrain sweep`, it keeps the model of every trial."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nntrain.config.config import Config
from nntrain.config.data import PATH_KEYS
from nntrain.config.data_splits import load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.document import ConfigDocument
from nntrain.config.loading import load_document
from nntrain.config.member import MemberConfig
from nntrain.data.builtin.synthetic import SYNTHETIC_DATASETS, serialize_splits
from nntrain.dataset import Array
from nntrain.errors import DivergedError
from nntrain.model.callbacks import Callback
from nntrain.model.fit import fit_model
from nntrain.model.model import Model
from nntrain.network.network import Network
from nntrain.search.search_space import SearchSpace
from nntrain.stored_format import HistoryRow

REPOSITORY_ROOT = Path(__file__).parents[2]
DEFAULT_MNIST_PATH = REPOSITORY_ROOT / "data" / "mnist"

type Overrides = Mapping[str, Any]


class _HistoryRecorder(Callback):
    def __init__(self) -> None:
        self.rows: list[HistoryRow] = []

    def on_epoch_end(self, row: HistoryRow) -> None:
        self.rows.append(row)


class _TrainingResult(NamedTuple):
    model: Model
    history: list[HistoryRow]


class Trial:
    """A config of a single network, and its data splits. Training runs on the first access to one of its results."""

    def __init__(self, user_config: Config) -> None:
        self.splits = load_splits(user_config)
        self.config = resolve_config(user_config, self.splits)

    @property
    def member_config(self) -> MemberConfig:
        return self.config.members[0]

    @property
    def has_diverged(self) -> bool:
        return isinstance(self._outcome, DivergedError)

    @property
    def model(self) -> Model:
        return self._get_result().model

    @property
    def network(self) -> Network:
        """The trained network."""
        return self.model.primary_member.network

    def build_initial_network(self) -> Network:
        """Return a new network with the weights from which training starts."""
        encoder = self.splits.encoder
        return self.member_config.build_network(encoder.input_spec, encoder.targets, self.splits.train)

    def get_history(self, column: str) -> Array:
        """Return the (epochs,) values of the history's `column`."""
        return np.array([row[column] for row in self._get_result().history], float)

    def compute_metric(self, metric: str, split: str = "validation") -> float:
        return self.model.compute_metrics(self.splits.datasets[split].iter_chunks())[metric]

    def compute_error_rate(self, split: str = "validation") -> float:
        """Return the fraction of misclassified rows in `split`."""
        return 1 - self.compute_metric("accuracy", split)

    @cached_property
    def _outcome(self) -> _TrainingResult | DivergedError:
        history = _HistoryRecorder()
        try:
            model = fit_model(self.config, self.splits, [history])
        except DivergedError as error:
            return error
        return _TrainingResult(model, history.rows)

    def _get_result(self) -> _TrainingResult:
        """Return the model and its history, or raise DivergedError if training diverged."""
        if isinstance(self._outcome, DivergedError):
            raise self._outcome
        return self._outcome


@dataclass
class ConfigRunner:
    """Creates trials from the configs in configs/classic/, and generates their datasets in `data_directory`.

    `overrides` apply to every config. `loaded_config_paths` records the path of each config that is loaded.
    """

    data_directory: Path
    mnist_path: Path = DEFAULT_MNIST_PATH
    seed: int = 0
    overrides: Overrides = field(default_factory=dict)
    loaded_config_paths: list[Path] = field(default_factory=list)

    def create_trial(self, config_name: str, overrides: Overrides | None = None) -> Trial:
        return Trial(self._load_document(config_name, overrides or {}).validate(Config))

    def create_grid_trials(self, config_name: str) -> list[Trial]:
        """Return a trial for each point of the config's `sweep.space` grid, with the last key varying fastest."""
        document = self._load_document(config_name, {})
        space = SearchSpace(document, document.validate(Config))
        return [
            Trial(space.build_config(space.get_settings(space.get_grid_point(index))))
            for index in range(space.trial_count)
        ]

    def _load_document(self, config_name: str, overrides: Overrides) -> ConfigDocument:
        """Load the config `config_name` with one thread, so that the results do not depend on the core count."""
        config_path = (REPOSITORY_ROOT / "configs" / "classic" / f"{config_name}.yaml").resolve()
        self.loaded_config_paths.append(config_path)
        document = load_document(config_path, {"seed": self.seed, "training.threads": 1, **overrides, **self.overrides})
        data_settings = document.values["data"]
        for key in PATH_KEYS:
            if isinstance(data_settings.get(key), str):
                data_settings[key] = str(self._ensure_dataset(Path(data_settings[key]).name))
        return document

    def _ensure_dataset(self, file_name: str) -> Path:
        """Return the path of the dataset `file_name`, generating a synthetic dataset if its file does not exist."""
        if file_name == "mnist":
            return self.mnist_path.resolve()
        path = self.data_directory / file_name
        if not path.exists():
            dataset_name = path.stem.removesuffix("-test")
            splits = SYNTHETIC_DATASETS[dataset_name].generate_splits(self.seed)
            for split_path, content in serialize_splits(splits, path.with_stem(dataset_name)).items():
                split_path.write_bytes(content)
        return path
