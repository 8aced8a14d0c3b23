"""Recommendations for a portfolio, whose candidates already vary the capacity and the regularization."""

from collections.abc import Iterator
from dataclasses import dataclass

from nntrain.inspection.recommendations import MORE_ROWS, Recommendation, Recommender


@dataclass
class PortfolioRecommender(Recommender):
    def iter_bias_recommendations(self) -> Iterator[Recommendation]:
        yield self._recommend_more_epochs()

    def iter_variance_recommendations(self) -> Iterator[Recommendation]:
        yield MORE_ROWS
