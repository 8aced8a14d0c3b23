import pytest

from nntrain.search.pruning import MedianPruner
from nntrain.search.trial import Trial

FINISHED_TRIALS = [Trial(score, {}, {}, "finished", score, learning_curve=[score] * 10) for score in range(1, 6)]


@pytest.mark.parametrize(("metric", "better_score", "worse_score"), [("rmse", 2.9, 3.1), ("accuracy", 3.1, 2.9)])
def test_only_curve_worse_than_median_is_pruned(metric, better_score, worse_score):
    pruner = MedianPruner.from_trials(metric, FINISHED_TRIALS)
    assert not pruner.should_prune([better_score] * 3)
    assert pruner.should_prune([worse_score] * 3)


@pytest.mark.parametrize("metric", ["rmse", "accuracy"])
@pytest.mark.parametrize("score", [0, 9])
def test_pruning_requires_three_milestones_and_five_finished_trials(metric, score):
    assert not MedianPruner.from_trials(metric, FINISHED_TRIALS).should_prune([score] * 2)
    assert not MedianPruner.from_trials(metric, FINISHED_TRIALS[1:]).should_prune([score] * 3)
