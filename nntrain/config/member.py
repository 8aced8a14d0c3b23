"""The resolved settings of one network, and the construction of its trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nntrain.config.architecture import Architecture
from nntrain.config.augmentation import AugmentationSpec
from nntrain.config.evidence import build_priors
from nntrain.config.full_batch import check_full_batch_training
from nntrain.config.optimizer import FirstOrderSpec, FullBatchSpec, MuonSpec, OptimizerSpec
from nntrain.config.regularizer import RegularizerSpec, find_parameters, select_matching_patterns
from nntrain.config.training import EarlyStoppingSpec, TrainingSpec
from nntrain.dataset import Dataset, InputSpec
from nntrain.errors import ConfigError, Key
from nntrain.heads.targets import Targets
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.network.passes import Objective
from nntrain.stored_format import Cutoff, HistoryRow
from nntrain.training.early_stopping import LOG_EVIDENCE, EarlyStopping
from nntrain.training.minibatch import MinibatchMethod
from nntrain.training.train_step import TrainStep, UpdateSettings
from nntrain.training.trainer import Trainer, TrainingMethod
from nntrain.training.validation import WEIGHTED_LOSS, Validator
from nntrain.training.weight_decay import expand_per_weight

if TYPE_CHECKING:
    from nntrain.config.backbone import PretrainedBackbone

# The last part of each is the key of a candidate that replaces it.
_REPLACEABLE_KEYS: tuple[Key, ...] = (
    ("model", "layers"),
    ("optimizer", "rate_factors"),
    ("regularizer",),
    ("augmentation",),
    ("training", "batch_size"),
)


@dataclass(frozen=True)
class MemberConfig:
    """The training settings of one member. `epochs` and `threads` take precedence over those in `training`."""

    seed: int
    architecture: Architecture
    optimizer: OptimizerSpec
    regularizer: RegularizerSpec
    augmentation: AugmentationSpec | None
    early_stopping: EarlyStoppingSpec | None
    training: TrainingSpec
    epochs: int
    threads: int
    backbone: PretrainedBackbone | None = None
    fold_index: int = 0  # among the `model.ensemble` members of its candidate; with bagging, it selects their folds
    candidate: str | None = None  # its name in `model.portfolio`
    cutoff: Cutoff | None = None  # its entry in `training.cutoffs`
    candidate_keys: frozenset[str] = frozenset()  # the settings that the candidate replaces

    @property
    def trains_on_features(self) -> bool:
        """Whether the backbone's features of an image are the same in every epoch."""
        is_stochastic = self.augmentation or self.regularizer.tangent_propagation
        return self.architecture.has_frozen_backbone and not is_stochastic

    def build_network(self, inputs: InputSpec, targets: Targets, train: Dataset, network_count: int = 1) -> Network:
        """Return the network, initialized from `seed` and `train`. The memory check covers `network_count` copies."""
        with self._locate_candidate_errors():
            network = self.architecture.build_network(inputs, targets, self.training.dtype, network_count)
            network.initialize_parameters(self.seed, train)
        if self.backbone:
            network.load_matching_weights(self.backbone.get_initial_weights(inputs))
        return network

    def build_loss(self, network: Network, train: Dataset) -> Loss:
        tangents = self.regularizer.tangent_propagation
        with self._locate_candidate_errors():
            loss = Loss(
                class_weights=self.training.build_class_weights(network.targets, train),
                augmentation=self.augmentation.build(network.input_spec) if self.augmentation else None,
                tangents=tangents.build(network.input_spec) if tangents else None,
            )
        return loss.with_normalized_weights(train)

    def build_trainer(self, network: Network, train: Dataset, validation: Dataset | None) -> Trainer:
        loss = self.build_loss(network, train)
        early_stopping = self.early_stopping.build() if self.early_stopping else None
        validator = self._build_validator(network, validation, loss, early_stopping) if validation else None
        compute_train_loss = None
        if early_stopping and early_stopping.monitored_metric == "train_loss":
            compute_train_loss = Validator(network, train, loss, (), self.threads).compute_loss
        with self._locate_candidate_errors():
            method, extra_metrics = self._build_method(network, loss, train, early_stopping)
        return Trainer(network, method, self.epochs, validator, early_stopping, extra_metrics, compute_train_loss)

    @contextmanager
    def _locate_candidate_errors(self) -> Iterator[None]:
        """Move the key of a ConfigError under `model.portfolio`, if the candidate replaces that setting."""
        try:
            yield
        except ConfigError as error:
            for key in _REPLACEABLE_KEYS:
                if key[-1] in self.candidate_keys and error.key[: len(key)] == key:
                    candidate_key = ("model", "portfolio", "candidates", str(self.candidate))
                    error.key = (*candidate_key, *error.key[len(key) - 1 :])
            raise

    def _select_rate_factors(self, optimizer: FirstOrderSpec, network: Network) -> dict[str, float]:
        """Return `optimizer.rate_factors`, without the inherited patterns that a candidate's own layers do not have."""
        if "layers" not in self.candidate_keys or "rate_factors" in self.candidate_keys:
            return optimizer.rate_factors
        return select_matching_patterns(network, optimizer.rate_factors)

    def _build_method(
        self, network: Network, loss: Loss, train: Dataset, early_stopping: EarlyStopping | None
    ) -> tuple[TrainingMethod, HistoryRow | None]:
        """Return the training method, and the additional history columns that it updates in place."""
        optimizer = self.optimizer
        if not isinstance(optimizer, FullBatchSpec):
            return self._build_minibatch_method(optimizer, self.epochs, network, loss, train), None
        from nntrain.training.evidence import EvidenceMethod  # most fits need none of these modules
        from nntrain.training.full_batch import FullBatchMethod
        from nntrain.training.staged import StagedMethod

        check_full_batch_training(optimizer, self.training, self.epochs, network, loss, len(train))
        objective = Objective(network, train, loss, self.threads)
        decays = expand_per_weight(network, self.regularizer.build(network))
        plain_method = FullBatchMethod(optimizer.build(network.dtype), objective, decays)
        full_batch: FullBatchMethod | EvidenceMethod = plain_method
        extra_metrics = None
        if self.regularizer.uses_evidence:
            priors = build_priors(network, len(train), self.regularizer.relevance)
            full_batch = EvidenceMethod(plain_method, priors, self.threads)
            extra_metrics = full_batch.extra_metrics
        if not optimizer.after:
            return full_batch, extra_metrics
        first_stage = self._build_minibatch_method(optimizer.after, optimizer.after_epochs, network, loss, train)
        return StagedMethod(first_stage, optimizer.after_epochs, full_batch, network, early_stopping), extra_metrics

    def _build_validator(
        self, network: Network, validation: Dataset, loss: Loss, early_stopping: EarlyStopping | None
    ) -> Validator:
        self.training.check_metrics(network.head)
        metric_names = list(self.training.metrics)
        if early_stopping:
            monitored = early_stopping.monitored_metric.removeprefix("validation_")
            if monitored not in ("train_loss", LOG_EVIDENCE, WEIGHTED_LOSS):
                metric_names.append(monitored)
        return Validator(network, validation, loss, metric_names, self.threads)

    def _build_minibatch_method(
        self, optimizer: FirstOrderSpec, epochs: int, network: Network, loss: Loss, train: Dataset
    ) -> MinibatchMethod:
        sampler = self.training.build_sampler(network, len(train))
        learning_rate_multipliers = {
            parameter.name: multiplier
            for pattern, multiplier in self._select_rate_factors(optimizer, network).items()
            for parameter in find_parameters(network, pattern, ("optimizer", "rate_factors", pattern))
        }
        decays = self.regularizer.build(network)
        update = UpdateSettings(optimizer.build(), optimizer.clip_norm, decays, learning_rate_multipliers)
        arguments = (network, loss, update, sampler.batch_size, self.threads)
        step: TrainStep
        if isinstance(optimizer, MuonSpec):
            from nntrain.training.muon_step import MuonTrainStep

            step = MuonTrainStep(*arguments, optimizer.iterations)
        else:
            step = TrainStep(*arguments)
        return MinibatchMethod(step, train, sampler, optimizer.build_schedule(epochs), self.seed)
