"""The default portfolio of a table: its candidates, and how many folds each trains. See docs/portfolio.md."""

import math
from itertools import islice
from typing import NamedTuple

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.candidates import (
    CANDIDATES,
    EXTRA_CANDIDATES,
    LARGE_TABLE_CANDIDATES,
    LARGE_TABLE_EXTRA_CANDIDATES,
    Candidate,
)
from nntrain.config.defaults.encoded_columns import choose_target_encoding
from nntrain.config.defaults.ensemble import MAX_FOLDS, MIN_FOLDS, is_bagged
from nntrain.config.defaults.tables import (
    MAX_MEMBERS,
    MIN_ROWS_FOR_WIDE_LAYERS,
    count_affordable_members,
    estimate_weight_count,
)
from nntrain.stored_format import Settings

MIN_ROWS = 500  # with fewer, the held-out rows cannot rank the candidates
MIN_SCREENING_ROWS = 1500
MAX_SCREENING_MEMBERS = 3
MIN_LARGE_TABLE_ROWS = 8192  # from which the default batch size is 256
UNITS = 128
SMALL_TABLE_UNITS = 96
SMALL_TABLE_EPOCH_FACTOR = 2  # for the candidates that train longer than the default, whose epochs are then cheap
MIN_AFFORDABLE_MEMBERS = 8  # a table for which the budgets allow fewer default networks trains identical members
MAX_TIER_WEIGHTS = 40_000_000  # of all networks, about 2 GB in training
LOW_BUDGET = 0.25
LOW_BUDGET_CANDIDATES = ("standard", "regularized", "target_encoded", "linear")


class Tier(NamedTuple):
    """The size of the portfolio from a `budget`, which is roughly its cost relative to the default."""

    budget: float
    member_count: int
    extra_candidate_count: int
    max_selected: int
    screening_factor: float = 1  # on the fraction of the rows that rank the candidates

    @property
    def network_count(self) -> float:
        """An estimate for a small table, which has the most screening members."""
        stopped_count = len(CANDIDATES) + self.extra_candidate_count - self.max_selected
        return self.max_selected * self.member_count + stopped_count * min(self.screening_factor / 2, 1) * MAX_FOLDS


# Members come first, because they lower the loss of most tables. More candidates then need more rows to rank them.
TIERS = (
    Tier(1, MIN_FOLDS, 0, 3),  # with more candidates, prediction would take over twice as long as an ensemble's
    Tier(1.4, 7, 0, 3),
    Tier(1.8, 8, 0, 3),
    Tier(2.2, 10, 0, 3),
    Tier(3, 10, 1, 3),
    Tier(3.5, 10, 1, 4),
    Tier(4, 10, 2, 4),
    Tier(5, 10, 3, 4),
    Tier(6, 10, 4, 5),
    Tier(8, 10, 6, 6),
    Tier(12, 10, 6, 6, 2),
    Tier(20, 20, 6, 6, 2),
    Tier(32, 30, 6, 6, 5),
)


def is_portfolio_automatic(config: Config, splits: DataSplits) -> bool:
    """Return whether `splits` can rank candidates, and `config` leaves open all settings in which they differ."""
    has_hyperparameters = config.optimizer.model_fields_set or config.regularizer.model_fields_set
    is_fixed = has_hyperparameters or config.augmentation or config.training.epochs or config.model.restarts > 1
    can_rank = len(splits.train) >= MIN_ROWS and (bool(splits.validation) or is_bagged(config, splits))
    return config.model.portfolio is None and config.has_automatic_ensemble and can_rank and not is_fixed


def add_portfolio_defaults(defaults: Settings, config: Config, splits: DataSplits, budget: float = 1.0) -> None:
    """Add model.portfolio to the `defaults` of a table, unless it is too large. `budget` multiplies its cost."""
    inputs = splits.encoder.input_spec
    row_count = len(splits.train)
    output_count = splits.encoder.targets.output_count
    if count_affordable_members(inputs, row_count, output_count, max(budget, 1)) < MIN_AFFORDABLE_MEMBERS:
        return
    input_layers = [layer for layer in defaults["model"]["layers"] if layer["type"] != "dense"]
    has_embedding = input_layers[0]["type"] == "embedding"
    target_encoding = choose_target_encoding(splits, config.model.monotone or ()) if has_embedding else None
    is_small = row_count < MIN_ROWS_FOR_WIDE_LAYERS
    is_large = row_count >= MIN_LARGE_TABLE_ROWS and config.training.batch_size is None
    tier = _choose_tier(budget, estimate_weight_count(inputs, row_count, output_count))
    candidates = {
        name: candidate.to_settings(input_layers, inputs, SMALL_TABLE_UNITS if is_small else UNITS, target_encoding)
        for name, candidate in _choose_candidates(budget, tier, is_small, is_large).items()
        if (target_encoding or not candidate.encodes_targets)
        and not (candidate.batch_size and config.training.batch_size)
    }
    default_member_count = MAX_MEMBERS if is_small else MIN_FOLDS
    screening_count = round(MIN_SCREENING_ROWS * default_member_count / row_count)
    screened_fraction = min(max(screening_count, 1), MAX_SCREENING_MEMBERS) / default_member_count
    member_count = max(tier.member_count, default_member_count)
    fold_count = min(member_count, MAX_FOLDS)
    defaults["model"]["ensemble"] = member_count
    defaults["model"]["portfolio"] = {
        "candidates": candidates,
        "screening_members": min(round(tier.screening_factor * screened_fraction * fold_count), fold_count),
        "max_selected": tier.max_selected,
    }
    defaults["training"]["epochs"] = math.ceil(min(budget, 1) * defaults["training"]["epochs"])


def _choose_tier(budget: float, weight_count: int) -> Tier:
    """Return the last tier for `budget` whose networks of `weight_count` weights fit in memory, or else the first."""
    tiers = (tier for tier in TIERS if tier.budget <= budget and tier.network_count * weight_count <= MAX_TIER_WEIGHTS)
    return max(tiers, default=TIERS[0])


def _choose_candidates(budget: float, tier: Tier, is_small: bool, is_large: bool) -> dict[str, Candidate]:
    """Return the default candidates, with fewer for a low `budget` and with extra ones for a high one."""
    candidates = LARGE_TABLE_CANDIDATES if is_large else CANDIDATES
    if budget < LOW_BUDGET:
        return {name: candidates[name] for name in LOW_BUDGET_CANDIDATES}
    extras = LARGE_TABLE_EXTRA_CANDIDATES if is_large else EXTRA_CANDIDATES
    candidates = candidates | dict(islice(extras.items(), tier.extra_candidate_count))
    return {
        name: candidate._replace(epoch_factor=SMALL_TABLE_EPOCH_FACTOR * candidate.epoch_factor)
        if is_small and candidate.epoch_factor > 1
        else candidate
        for name, candidate in candidates.items()
    }
