"""A config in which every automatic default is resolved."""

from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import BaseModel

from nntrain.config.config import Config
from nntrain.config.evidence import check_evidence
from nntrain.config.member import MemberConfig
from nntrain.config.model import ModelSpec
from nntrain.config.optimizer import FullBatchSpec
from nntrain.config.perceptron import check_perceptron
from nntrain.errors import ConfigError
from nntrain.heads.base import Head
from nntrain.heads.targets import Targets
from nntrain.stored_format import Settings


@dataclass(frozen=True)
class ResolvedConfig:
    """Holds the `settings` of a run's config.yaml, and the configs of its `members`, which must share their targets."""

    settings: Config
    members: tuple[MemberConfig, ...]
    threads: int

    @classmethod
    def from_settings(cls, settings: Config, targets: Targets) -> Self:
        """Build the members of `settings`, in which training.epochs and training.threads must be set.

        Those of a portfolio are ordered by fold, and then by candidate.
        """
        if settings.training.time_limit:  # the other settings determine the fit, on a machine of any speed
            settings = settings.with_training(time_limit=None)
        epochs = settings.training.epochs
        threads = settings.training.threads
        if epochs is None or threads is None:
            raise ValueError("training.epochs and training.threads are unset; call resolve_config instead")
        model = settings.model
        architecture = model.resolve_architecture(targets)
        backbone = None
        if model.backbone_source:
            from nntrain.config.backbone import build_pretrained_backbone

            backbone = build_pretrained_backbone(model.backbone_source, model)
            architecture = architecture._replace(backbone=backbone.architecture)
        member = MemberConfig(
            settings.seed,
            architecture,
            settings.optimizer,
            settings.regularizer,
            settings.augmentation,
            settings.early_stopping,
            settings.training,
            epochs,
            threads,
            backbone,
        )
        candidates = model.portfolio.build_candidates(member) if model.portfolio else [member]
        members = (replace(config, fold_index=index) for index in range(model.ensemble) for config in candidates)
        return cls(settings, tuple(members), threads)

    @property
    def seed(self) -> int:
        return self.settings.seed

    @property
    def model(self) -> ModelSpec:
        return self.settings.model

    def check_consistency(self, head: Head) -> None:
        """Raise ConfigError for settings in different blocks that conflict with each other or with `head`."""
        if self.settings.diagnosis:
            self.settings.diagnosis.check_best_error(head)
        check_evidence(self.settings)
        check_moments(self.settings)
        check_perceptron(self.model)


def check_moments(config: Config) -> None:
    """Raise ConfigError if a head with `moments` would be trained by an optimizer with a line search."""
    specs = [config.model.output, *(config.model.outputs or {}).values()]
    if isinstance(config.optimizer, FullBatchSpec) and any(spec and spec.uses_moments for spec in specs):
        message = f"{config.optimizer.type!r} requires a fixed loss, but a head with `moments` reweights the rows"
        raise ConfigError(message, ("optimizer", "type"), hint="use adamw, or set model.output.moments to null")


def dump_settings(config: Config) -> Settings:
    """Serialize `config` for a run's config.yaml: all keys, except nulls that equal their default."""
    return _drop_default_nulls(config, config.model_dump(mode="json"))


def _drop_default_nulls(spec: Any, dumped: Any) -> Any:
    if isinstance(spec, list):
        return [_drop_default_nulls(item, dumped_item) for item, dumped_item in zip(spec, dumped, strict=True)]
    if isinstance(spec, dict):
        return {name: _drop_default_nulls(item, dumped[name]) for name, item in spec.items()}
    if not isinstance(spec, BaseModel):
        return dumped
    fields = type(spec).model_fields
    names = [name for name in dumped if dumped[name] is not None or fields[name].default is not None]
    names.sort(key=lambda name: name != "type")
    return {name: _drop_default_nulls(getattr(spec, name), dumped[name]) for name in names}
