"""Greedy ensemble selection with replacement (Caruana et al., 2004), on the held-out predictions of candidates."""

from typing import NamedTuple, Self

import numpy as np

from nntrain.dataset import Array

ROUNDS = 20  # each adds one vote, so a weight is a multiple of 1 / ROUNDS


class CandidateScores(NamedTuple):
    """Values of which a mixture of candidates has the weighted mean, so that its loss follows from them.

    They are residuals if `are_residuals`, and otherwise likelihoods.
    """

    values: Array  # (candidates, rows)
    row_weights: Array  # (rows,)
    row_indices: Array  # (rows,), in the dataset
    are_residuals: bool

    def take_rows(self, mask: Array) -> Self:
        return self._replace(
            values=self.values[:, mask], row_weights=self.row_weights[mask], row_indices=self.row_indices[mask]
        )

    def compute_losses(self, mixed_values: Array) -> Array:
        """Return the total squared error, or negative log-likelihood, of each of the (mixtures, rows) values."""
        terms = np.square(mixed_values) if self.are_residuals else -np.log(mixed_values)
        return terms @ self.row_weights


def select_weights(scores: CandidateScores, max_count: int) -> Array:
    """Return (candidates,) mixture weights that sum to 1, of which at most `max_count` are positive.

    Each round votes for the candidate whose addition gives the mixture the lowest loss.
    """
    votes = np.zeros(len(scores.values))
    total = np.zeros(scores.values.shape[1])
    for vote_count in range(1, ROUNDS + 1):
        is_full = np.count_nonzero(votes) >= max_count
        eligible = np.flatnonzero(votes) if is_full else np.arange(len(votes))
        best = eligible[scores.compute_losses((total + scores.values[eligible]) / vote_count).argmin()]
        votes[best] += 1
        total += scores.values[best]
    return votes / ROUNDS
