from typing import NamedTuple

import numpy as np
import pytest
import sklearn.metrics
from scipy import stats

from nntrain.distributions.base import Distribution
from nntrain.distributions.discrete import BernoulliMixture, Categorical
from nntrain.distributions.gaussian import GaussianMixture
from nntrain.heads.base import Head
from nntrain.heads.columns import ColumnOptions
from nntrain.heads.linear import LinearHead
from nntrain.heads.sigmoid import SigmoidHead
from nntrain.heads.softmax import SoftmaxHead
from nntrain.heads.targets import ClassTargets, MultiLabelTargets, NumericTargets
from nntrain.metrics import curves
from tests.networks import make_dataset

ROW_COUNT = 300
parametrize_sample_weights = pytest.mark.parametrize(
    "weights", [None, np.random.default_rng(9).uniform(0, 2, ROW_COUNT)], ids=["unweighted", "weighted"]
)


class MetricCase(NamedTuple):
    head: Head
    distribution: Distribution
    encoded: np.ndarray


def make_multiclass_case(class_count):
    logits = np.random.default_rng(class_count).normal(size=(ROW_COUNT, class_count))
    distribution = Categorical.from_logits(logits.round(1))  # rounding creates ties
    head = SoftmaxHead(ClassTargets(("y",), (tuple("abcd"[:class_count]),)))
    return MetricCase(head, distribution, distribution.sample(1, seed=0)[:, 0].astype(float))


def make_multi_label_case():
    distribution = BernoulliMixture.from_logits(np.random.default_rng(0).normal(size=(ROW_COUNT, 3)))
    head = SigmoidHead(MultiLabelTargets(tuple("xyz"), (("0", "1"),) * 3))
    return MetricCase(head, distribution, distribution.sample(1, seed=0)[:, 0].astype(float))


def make_regression_case(is_log=False):
    targets = NumericTargets(("y", "z"), shift=np.array([3.0, -1]), scale=np.array([0.5, 1.5]), log=is_log)
    means, noise = np.random.default_rng(0).normal(size=(2, ROW_COUNT, 2))
    distribution = GaussianMixture.from_means(means, np.array([0.5, 0.4]), targets)
    return MetricCase(LinearHead(targets), distribution, means + noise / 2)


def compute_metrics(head, distribution, encoded, weights=None, threshold=None, names=None):
    accumulator = head.create_accumulator(names or head.metric_names, threshold)
    accumulator.update(distribution, encoded, weights)
    return accumulator.compute_metrics()


def compute_baseline_metrics(head, encoded):
    dataset = make_dataset(encoded, encoded)
    return head.compute_baseline_metrics(dataset, dataset)


def assert_metrics_close(actual, **expected):
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-10, err_msg=name)


@parametrize_sample_weights
@pytest.mark.parametrize(("class_count", "threshold"), [(2, None), (2, 0.3), (4, None)])
def test_multiclass_metrics_match_scikit_learn(class_count, threshold, weights):
    head, distribution, encoded = make_multiclass_case(class_count)
    y_pred, *probability_columns = head.build_columns(distribution, ColumnOptions(threshold=threshold)).values()
    y_true = np.array(head.class_labels)[encoded[:, 0].astype(int)]
    probabilities = np.column_stack(probability_columns)
    y_score = probabilities[:, 1] if class_count == 2 else probabilities
    assert_metrics_close(
        compute_metrics(head, distribution, encoded, weights, threshold),
        rows=ROW_COUNT,
        accuracy=sklearn.metrics.accuracy_score(y_true, y_pred, sample_weight=weights),
        log_loss=sklearn.metrics.log_loss(y_true, probabilities, sample_weight=weights),
        macro_f1=sklearn.metrics.f1_score(y_true, y_pred, average="macro", sample_weight=weights),
        roc_auc=sklearn.metrics.roc_auc_score(y_true, y_score, multi_class="ovr", sample_weight=weights),
        confusion=sklearn.metrics.confusion_matrix(y_true, y_pred, sample_weight=weights),
    )


@parametrize_sample_weights
@pytest.mark.parametrize("threshold", [None, 0.3, 1.0])
@pytest.mark.parametrize("positive_index", [0, 1])
def test_positive_class_metrics_match_scikit_learn(positive_index, threshold, weights):
    _, distribution, encoded = make_multiclass_case(2)
    head = SoftmaxHead(ClassTargets(("y",), (("a", "b"),), positive_index=positive_index))
    y_true = encoded[:, 0] == positive_index
    y_score = distribution.compute_probabilities()[:, positive_index]
    y_pred = distribution.predict_classes() == positive_index if threshold is None else y_score >= threshold
    assert_metrics_close(
        compute_metrics(head, distribution, encoded, weights, threshold),
        average_precision=sklearn.metrics.average_precision_score(y_true, y_score, sample_weight=weights),
        precision=sklearn.metrics.precision_score(y_true, y_pred, sample_weight=weights, zero_division=0),
        recall=sklearn.metrics.recall_score(y_true, y_pred, sample_weight=weights),
    )


@pytest.mark.parametrize("case", [make_multiclass_case(2), make_multi_label_case(), make_regression_case()])
def test_merged_accumulators_equal_one_pass(case):
    weights = np.random.default_rng(0).uniform(0, 2, ROW_COUNT)
    merged = case.head.create_evaluator()
    for rows in np.array_split(np.arange(ROW_COUNT), 3):
        part = case.head.create_evaluator()
        part.update(case.distribution.take(rows), case.encoded[rows], weights[rows])
        merged.merge(part)
    assert_metrics_close(merged.compute_metrics(), **compute_metrics(*case, weights))


@parametrize_sample_weights
def test_multi_label_metrics_match_scikit_learn(weights):
    head, distribution, y_true = make_multi_label_case()
    probabilities = distribution.compute_probabilities()
    y_pred = probabilities > 0.5
    assert_metrics_close(
        compute_metrics(head, distribution, y_true, weights),
        accuracy=sklearn.metrics.accuracy_score(y_true, y_pred, sample_weight=weights),
        label_accuracy=1 - sklearn.metrics.hamming_loss(y_true, y_pred, sample_weight=weights),
        log_loss=np.average(-stats.bernoulli(probabilities).logpmf(y_true).mean(1), weights=weights),
        macro_f1=sklearn.metrics.f1_score(y_true, y_pred, average="macro", sample_weight=weights),
        roc_auc=sklearn.metrics.roc_auc_score(y_true, probabilities, sample_weight=weights),
        average_precision=sklearn.metrics.average_precision_score(y_true, probabilities, sample_weight=weights),
        precision=sklearn.metrics.precision_score(y_true, y_pred, average="macro", sample_weight=weights),
        recall=sklearn.metrics.recall_score(y_true, y_pred, average="macro", sample_weight=weights),
        confusion=sklearn.metrics.multilabel_confusion_matrix(y_true, y_pred, sample_weight=weights),
    )


@parametrize_sample_weights
@pytest.mark.parametrize("is_log", [False, True])
def test_regression_metrics_match_scikit_learn_and_scipy(is_log, weights):
    head, distribution, encoded = make_regression_case(is_log)
    y_true = head.targets.decode(encoded)
    y_pred = distribution.compute_mean()
    means = distribution.means[:, 0] * head.targets.scale + head.targets.shift
    stds = [0.25, 0.6]
    reference = stats.lognorm(stds, scale=np.exp(means)) if is_log else stats.norm(means, stds)
    is_covered = (distribution.compute_quantile(0.05) <= y_true) & (y_true <= distribution.compute_quantile(0.95))
    assert_metrics_close(
        compute_metrics(head, distribution, encoded, weights),
        rmse=sklearn.metrics.root_mean_squared_error(y_true, y_pred, sample_weight=weights),
        mae=sklearn.metrics.mean_absolute_error(y_true, y_pred, sample_weight=weights),
        r2=sklearn.metrics.r2_score(y_true, y_pred, sample_weight=weights),
        nll=np.average(-reference.logpdf(y_true).sum(1), weights=weights),
        coverage_90=np.average(is_covered.mean(1), weights=weights),
    )


def test_calibration_error_matches_manual_calculation():
    head = make_multiclass_case(2).head
    distribution = Categorical(np.log([[0.1, 0.9], [0.1, 0.9], [0.55, 0.45], [0.55, 0.45]]))
    metrics = compute_metrics(head, distribution, np.array([[1.0], [0], [0], [0]]), names=["calibration_error"])
    assert metrics == {"calibration_error": pytest.approx((0.4 + 0.45) / 2)}


@pytest.mark.parametrize(
    "case",
    [make_multiclass_case(2), make_multiclass_case(4), make_multi_label_case(), make_regression_case()],
    ids=["binary", "multiclass", "multi-label", "regression"],
)
def test_chunked_accumulation_matches_single_update(case):
    accumulator = case.head.create_accumulator(case.head.metric_names)
    for rows in (slice(0, 1), slice(1, 1), slice(1, 100), slice(100, None)):
        accumulator.update(case.distribution.take(rows), case.encoded[rows])
    metrics = accumulator.compute_metrics()
    assert tuple(metrics) == case.head.metric_names
    assert_metrics_close(metrics, **compute_metrics(*case))


def test_histogram_roc_auc_approximates_exact_value(monkeypatch):
    case = make_multiclass_case(4)
    exact = compute_metrics(*case)["roc_auc"]
    monkeypatch.setattr(curves, "MAX_BUFFERED_VALUES", 10)
    assert compute_metrics(*case)["roc_auc"] == pytest.approx(exact, abs=1e-4)


def test_histogram_average_precision_approximates_exact_value(monkeypatch):
    case = make_multiclass_case(2)
    exact = compute_metrics(*case)["average_precision"]
    monkeypatch.setattr(curves, "MAX_BUFFERED_VALUES", 10)
    assert compute_metrics(*case)["average_precision"] == pytest.approx(exact, abs=5e-3)  # the bins merge near ties


def test_roc_auc_is_none_if_only_one_class_occurs():
    head, distribution, encoded = make_multiclass_case(2)
    assert compute_metrics(head, distribution, np.zeros_like(encoded))["roc_auc"] is None


def test_regression_metrics_are_none_for_constant_nan_or_empty_targets():
    head, distribution, encoded = make_regression_case()
    assert compute_metrics(head, distribution, np.full_like(encoded, 0.1))["r2"] is None
    assert compute_metrics(head, distribution, np.full_like(encoded, np.nan))["rmse"] is None
    assert head.create_accumulator(["rows", "mae"]).compute_metrics() == {"rows": 0, "mae": None}


def test_prediction_interval_of_non_negative_output_covers_zero_targets():
    targets = NumericTargets(("y",), shift=np.array([0.7]), scale=np.array([0.3]))
    encoded_zeros = np.full((5, 1), -0.7 / 0.3)
    distribution = GaussianMixture.from_means(encoded_zeros, np.ones(1), targets, non_negative=True)
    assert compute_metrics(LinearHead(targets, non_negative=True), distribution, encoded_zeros)["coverage_90"] == 1


def test_multiclass_baseline_accuracy_is_majority_class_frequency():
    head, _, encoded = make_multiclass_case(4)
    _, class_counts = np.unique(encoded, return_counts=True)
    assert compute_baseline_metrics(head, encoded)["accuracy"] == pytest.approx(class_counts.max() / ROW_COUNT)


def test_multi_label_baseline_log_loss_is_mean_label_entropy():
    head, _, encoded = make_multi_label_case()
    expected = stats.bernoulli(encoded.mean(0)).entropy().mean()
    assert compute_baseline_metrics(head, encoded)["log_loss"] == pytest.approx(expected)


def test_regression_baseline_rmse_is_mean_target_standard_deviation():
    head, _, encoded = make_regression_case()
    expected = head.targets.decode(encoded).std(0).mean()
    assert compute_baseline_metrics(head, encoded)["rmse"] == pytest.approx(expected)
