"""Recommendations for a model with a pretrained backbone. Those for a network from scratch would erase its weights."""

from collections.abc import Iterator
from dataclasses import dataclass

from nntrain.backbones.names import DEFAULT_BACKBONE, LARGER_BACKBONE
from nntrain.config.defaults.photos import choose_fine_tuning
from nntrain.inspection.recommendations import MORE_ROWS, Recommendation, Recommender, make_recommendation


@dataclass
class BackboneRecommender(Recommender):
    def iter_bias_recommendations(self) -> Iterator[Recommendation]:
        if self._is_fine_tuned:
            yield from self._recommend_lower_learning_rate()
            yield self._recommend_more_epochs(factor=2, min_epochs=1)
        yield from self._recommend_better_features()
        if self._trainable_layers:
            yield from self._recommend_less_regularization()
            yield from self._recommend_wider_layers()

    def iter_variance_recommendations(self) -> Iterator[Recommendation]:
        yield from self._recommend_better_features()
        yield MORE_ROWS
        if self._trainable_layers:  # otherwise a closed-form fit selects its own penalty
            yield from self._recommend_more_weight_decay()
            yield from self._recommend_more_dropout()

    @property
    def _is_fine_tuned(self) -> bool:
        """Whether the backbone was trained, which it is not in the first epoch."""
        return bool(self.config.model.fine_tune) and self.config.training.epochs != 1

    def _recommend_better_features(self) -> Iterator[Recommendation]:
        if not self._is_fine_tuned:
            settings = choose_fine_tuning(self.train_row_count)
            overrides = {
                "model.fine_tune": True,
                "optimizer": settings["optimizer"],
                "training.epochs": settings["training"]["epochs"],
            }
            yield make_recommendation("fine-tuning", overrides)
        if self.config.model.backbone == DEFAULT_BACKBONE:
            yield make_recommendation("a larger backbone", {"model.backbone": LARGER_BACKBONE})
