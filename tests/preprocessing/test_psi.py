"""The histograms, the sample and the noise correction behind the population stability index."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from nntrain.preprocessing.drift.histograms import choose_edges, count_in_bins, get_medians, sort_statistics
from nntrain.preprocessing.drift.psi import bin_categories, compute_psi
from nntrain.preprocessing.drift.sample import select_rows


def compare_numbers(training, new):
    training, new = (values.astype(np.float32) for values in (training, new))
    edges = choose_edges(sort_statistics(training))
    return compute_psi(count_in_bins(training, edges), count_in_bins(new, edges), test_count=len(edges))


def compare_categories(training_counts, counts):
    """Compare counts over the same categories, of which the model knows only those that occur in training."""
    is_known = training_counts > 0
    observed = np.append(counts[~is_known].sum(), counts[is_known])
    reference, observed = bin_categories(np.append(0, training_counts[is_known]), observed)
    return compute_psi(reference[None], observed[None]).corrected.item()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([np.nan, -2.5, 0, 0, 0, 1, 7, 1e9]) | st.floats(-9, 9, width=16), min_size=1))
def test_histograms_and_medians_equal_numpy(cells):
    values = np.array(cells, np.float32)[:, None]
    [edges] = choose_edges(sort_statistics(values))
    present = values[~np.isnan(values)]
    expected = np.bincount(np.searchsorted(edges, present, side="right"), minlength=len(edges) + 1)
    assert count_in_bins(values, edges[None]).tolist() == [[*expected, len(values) - len(present)]]
    assert not np.isin(edges, present).any()
    np.testing.assert_allclose(get_medians(sort_statistics(values)), np.median(present) if len(present) else np.nan)


def test_psi_of_large_samples_is_the_symmetric_kl_divergence():
    reference = np.array([5, 3, 2]) * 10**7
    observed = np.array([2, 3, 5]) * 10**6
    expected = stats.entropy(reference, observed) + stats.entropy(observed, reference)
    assert compute_psi(reference[None], observed[None]).corrected == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("training_row_count", "row_count"), [(600, 150), (5000, 40), (60, 1000)])
def test_correction_removes_false_alarms_of_small_samples(training_row_count, row_count):
    rng = np.random.default_rng(0)
    psi = compare_numbers(rng.normal(size=(training_row_count, 1000)), rng.normal(size=(row_count, 1000)))
    assert psi.uncorrected.max() > 0.25
    assert psi.corrected.max() == 0


def test_shift_of_small_sample_is_estimated_without_upward_bias():
    rng = np.random.default_rng(0)
    training = rng.normal(size=(2000, 100))
    expected = compare_numbers(training, rng.normal(0.8, size=(10_000, 100))).corrected.mean()
    psi = compare_numbers(training, rng.normal(0.8, size=(150, 100))).corrected
    assert psi.mean() == pytest.approx(expected, rel=0.12)
    assert (psi > 0.25).mean() > 0.95


@pytest.mark.parametrize("exponent", [0, 1], ids=["uniform", "zipf"])
@pytest.mark.parametrize("category_count", [30, 500, 20_000])
@pytest.mark.parametrize("row_count", [150, 5000])
def test_many_categories_shift_only_if_their_frequencies_do(exponent, category_count, row_count):
    rng = np.random.default_rng(0)
    frequencies = rng.permutation(np.arange(1.0, category_count + 1) ** -exponent)
    frequencies /= frequencies.sum()
    for _ in range(10):
        training_counts = rng.multinomial(5000, frequencies)
        counts = rng.multinomial(row_count, frequencies)
        assert compare_categories(training_counts, counts) < 0.1
        counts[np.where(training_counts, training_counts, np.inf).argmin()] += row_count // 3
        assert compare_categories(training_counts, counts) > 0.25


def test_selected_rows_ignore_chunk_boundaries_and_periods():
    rows = select_rows(0, 8000, 8)
    chunks = [select_rows(start, min(start + 333, 8000), 8) for start in range(0, 8000, 333)]
    np.testing.assert_array_equal(np.concatenate(chunks), rows)
    np.testing.assert_allclose(np.bincount(rows % 8), 125, atol=3)
