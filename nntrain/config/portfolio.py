"""The spec of `model.portfolio`: candidate configs, whose networks are selected and weighted on held-out rows."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from nntrain.config.augmentation import AugmentationSpec
from nntrain.config.base import Spec
from nntrain.config.layers import LayerSpec
from nntrain.config.optimizer import FirstOrderSpec, IterationCount, MuonSpec, has_decoupled_decay
from nntrain.config.regularizer import RegularizerSpec
from nntrain.errors import ConfigError

if TYPE_CHECKING:
    from nntrain.config.member import MemberConfig

MAX_CANDIDATES = 100


class CandidateSpec(Spec):
    """The settings in which one candidate of a portfolio differs from the rest of the config."""

    layers: list[LayerSpec] | None = None
    """The hidden layers. By default model.layers."""
    learning_rate: float | None = Field(None, gt=0)
    """The learning rate. By default that of the optimizer."""
    rate_factors: dict[str, Annotated[float, Field(ge=0)]] | None = None
    """Learning rate multipliers for parameter arrays. By default those of the optimizer, except for the patterns that
    match no array of the candidate's own `layers`."""
    muon_iterations: IterationCount | None = None
    """Train with muon and this number of Newton-Schulz iterations. The optimizer must be adamw, and supplies the other
    settings."""
    regularizer: RegularizerSpec | None = None
    """The weight decay. By default the `regularizer` block."""
    augmentation: AugmentationSpec | None = None
    """The input noise or the image transformations. By default the `augmentation` block."""
    batch_size: int | None = Field(None, ge=1, le=10**12)
    """The number of rows per step. By default training.batch_size."""
    epoch_factor: float = Field(1.0, gt=0, le=1000)
    """The factor on training.epochs and on early_stopping.patience."""
    early_stopping: Literal[False] | None = None
    """false trains for all epochs and keeps the last weights. By default the `early_stopping` block applies."""

    def apply_to(self, member: MemberConfig) -> MemberConfig:
        """Return `member` with the settings of this candidate."""
        optimizer_settings = self.model_dump(include={"learning_rate", "rate_factors"}, exclude_none=True)
        if optimizer_settings and not isinstance(member.optimizer, FirstOrderSpec):
            raise ConfigError(
                f"the optimizer {member.optimizer.type!r} has no learning rate", (next(iter(optimizer_settings)),)
            )
        optimizer = member.optimizer.model_copy(update=optimizer_settings)
        if self.muon_iterations:
            if not has_decoupled_decay(optimizer):
                cause = f"muon extends adamw, but the optimizer is {optimizer.type!r}"
                raise ConfigError(cause, ("muon_iterations",), hint="set optimizer.type to adamw")
            optimizer = MuonSpec.model_validate(dict(optimizer) | {"type": "muon", "iterations": self.muon_iterations})
        architecture = member.architecture
        if self.layers is not None:
            architecture = architecture._replace(layers=[layer.with_defaults() for layer in self.layers])
        early_stopping = None if self.early_stopping is False else member.early_stopping
        if early_stopping and early_stopping.patience:
            early_stopping = early_stopping.model_copy(update={"patience": self._scale(early_stopping.patience)})
        training_settings = self.model_dump(include={"batch_size"}, exclude_none=True)
        return replace(
            member,
            architecture=architecture,
            optimizer=optimizer,
            regularizer=self.regularizer or member.regularizer,
            augmentation=self.augmentation or member.augmentation,
            training=member.training.model_copy(update=training_settings),
            early_stopping=early_stopping,
            epochs=self._scale(member.epochs),
            candidate_keys=frozenset(key for key, value in self if value is not None),
        )

    def _scale(self, epochs: int) -> int:
        return math.ceil(self.epoch_factor * epochs)


class PortfolioSpec(Spec):
    """Trains several candidates on the same folds, stops the weak ones, and weights the others by greedy selection."""

    candidates: dict[str, CandidateSpec] = Field(min_length=1, max_length=MAX_CANDIDATES)
    """The candidates, by name. {} is a candidate with the settings of the config itself."""
    screening_members: int = Field(1, ge=1)
    """The number of members that every candidate trains. Only those that are selected then train the rest of
    model.ensemble."""
    max_selected: int = Field(3, ge=1)
    """The maximum number of candidates that are selected."""

    def build_candidates(self, member: MemberConfig) -> list[MemberConfig]:
        """Return `member` with the settings and the name of each candidate."""
        configs = []
        for name, spec in self.candidates.items():
            try:
                configs.append(replace(spec.apply_to(member), candidate=name))
            except ConfigError as error:
                raise error.prefix_key("model", "portfolio", "candidates", name) from None
        return configs
