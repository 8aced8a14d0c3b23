"""The root spec of an unresolved config, which `defaults.resolve_config` converts to a `ResolvedConfig`."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from nntrain.config.augmentation import AugmentationSpec
from nntrain.config.base import Spec, expand_type_shorthand
from nntrain.config.data import DataSpec
from nntrain.config.diagnosis import DiagnosisSpec
from nntrain.config.evidence import add_evidence_defaults
from nntrain.config.model import ModelSpec
from nntrain.config.optimizer import AdamSpec, FullBatchSpec, OptimizerSpec
from nntrain.config.perceptron import add_perceptron_defaults
from nntrain.config.regularizer import RegularizerSpec
from nntrain.config.sweep import SweepSpec
from nntrain.config.training import EarlyStoppingSpec, TrainingSpec


class Config(Spec):
    seed: int = Field(0, ge=0, lt=2**63)
    """The random seed of the splits, the initial weights, the row order, dropout and augmentation."""
    data: DataSpec
    """The input files, and their parsing, splitting and scaling options."""
    model: ModelSpec = Field(default_factory=ModelSpec)
    """The architecture and the ensemble."""
    augmentation: AugmentationSpec | None = None
    """Random transformations of the training rows, resampled in each epoch."""
    optimizer: OptimizerSpec = Field(default_factory=AdamSpec)
    """The optimizer. Without `type`, its keys override those of the automatically selected optimizer. With `type`,
    omitted keys have that type's defaults."""
    regularizer: RegularizerSpec = Field(default_factory=RegularizerSpec)
    """Weight decay and other penalties."""
    early_stopping: EarlyStoppingSpec | None = Field(default_factory=EarlyStoppingSpec)
    """Early stopping restores the weights of the best epoch. null trains for all epochs and keeps the last weights."""
    training: TrainingSpec = Field(default_factory=TrainingSpec)
    """Epochs, batches, threads and precision."""
    diagnosis: DiagnosisSpec | None = None
    """Assumptions for the bias-variance diagnosis at the end of a fit."""
    sweep: SweepSpec | None = None
    """The hyperparameter search. Only `nntrain sweep` reads this block."""

    @field_validator("optimizer", mode="before")
    @classmethod
    def _expand_optimizer_shorthand(cls, optimizer: Any) -> Any:
        if isinstance(optimizer, list):
            raise ValueError(
                "expected one optimizer, not a list; for two stages, write "
                "{type: lbfgs, after: adam, after_epochs: 100}"
            )
        return expand_type_shorthand(optimizer)

    @model_validator(mode="before")
    @classmethod
    def _add_method_defaults(cls, settings: Any) -> Any:
        return add_perceptron_defaults(add_evidence_defaults(_merge_single_output(settings)))

    @property
    def has_automatic_ensemble(self) -> bool:
        """Whether `model.ensemble` is selected automatically. It is not for a full-batch optimizer, which is slow."""
        is_fixed = "ensemble" in self.model.model_fields_set or isinstance(self.optimizer, FullBatchSpec)
        return self.model.layers is None and not is_fixed

    @property
    def requested_bagging(self) -> bool | None:
        """Whether folds replace the automatic validation split. None enables bagging only for tabular data."""
        if self.model.bagging is not None:
            return self.model.bagging
        if self.data.time or self.data.split == "time":
            return False
        return None if self.has_automatic_ensemble else self.model.ensemble > 1

    def with_data(self, **settings: Any) -> Self:
        """Return a copy with `settings` applied to the `data` block, without validation."""
        return self.model_copy(update={"data": self.data.model_copy(update=settings)})

    def with_model(self, **settings: Any) -> Self:
        """Return a copy with `settings` applied to the `model` block, without validation."""
        return self.model_copy(update={"model": self.model.model_copy(update=settings)})

    def with_training(self, **settings: Any) -> Self:
        """Return a copy with `settings` applied to the `training` block, without validation."""
        return self.model_copy(update={"training": self.training.model_copy(update=settings)})


def _merge_single_output(raw_config: Any) -> Any:
    """Move the entry of a single target from model.outputs to model.output, in the unvalidated `raw_config`."""
    match raw_config:
        case {"data": {"target": str(name) | [str(name)]}, "model": {"outputs": dict(outputs), **model}}:
            if list(outputs) == [name]:
                return raw_config | {"model": model | {"output": outputs[name]}}
    return raw_config
