"""Selects the columns of free text that become inputs: those whose n-grams are associated with the targets.

Names and addresses look like text, but a network overfits their n-grams if they have no signal. So a text must explain
some of the residuals of a ridge regression on the other inputs. Both tests are linear in the number of n-grams.
"""

from collections.abc import Sequence

import numpy as np

from nntrain.data.split_selection.sample import standardize
from nntrain.dataset import Array, Dataset, RaggedArray, sample_dataset
from nntrain.io.cells import encode_labels
from nntrain.io.limits import DEFAULT_MAX_NGRAMS
from nntrain.preprocessing.column_types.base import Column, ParsedColumn
from nntrain.preprocessing.column_types.text import FreeTextColumn, hash_texts
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.text.detection import TextProfile, remove_digits
from nntrain.preprocessing.text.tf_idf import NgramVocabulary, sample_text_indices
from nntrain.rng import make_rng, sample_indices

MIN_TESTED_TEXTS = 30
MIN_TESTED_SENTENCES = 300  # the tests often miss an effect in fewer texts, so those sentences are always selected
MAX_SAMPLED_ROWS = 10_000
MAX_SAMPLED_CHARACTERS = 2_000_000
MAX_COMPARED_ROWS = 3000
MIN_RESPONSES = 8
MAX_RESPONSE_CELLS = 20_000  # rows x responses: a small table has one response for each of many classes
MAX_DESIGN_COLUMNS = 300
MAX_ONE_HOT_CATEGORIES = 30
RANDOM_FEATURE_COUNT = 100
RANDOM_FEATURE_SCALE = 0.3
RIDGE_PENALTY = 5.0
MIN_Z_SCORE = 2.5
MIN_EXPLAINED_VARIANCE = 0.005
MIN_BAYES_FACTOR = 20.0
TILTS = np.array([-4, -2, -1, -0.5, -0.25, 0.25, 0.5, 1, 2, 4])  # effects of an n-gram, per standard deviation


def select_text_columns(
    parser: ColumnParser,
    possible_texts: Sequence[ParsedColumn],
    candidates: Sequence[ParsedColumn],
    target_columns: Sequence[Column],
    targets: Array,
    labeled_rows: Array,
    has_image: bool,
) -> list[str]:
    """Return the names of the `possible_texts`, a subset of the input `candidates`, that are relevant free text.

    A column that is usable as a category must have sentences, and is kept as a category unless they are relevant.
    If the model would otherwise have no input, no text is rejected.
    """
    profiles = {}
    for parsed in possible_texts:
        profile = TextProfile(parser, parsed.column.name)
        if profile.has_words if parsed.exclusion_reason else profile.has_sentences:
            profiles[parsed.column.name] = profile
    inputs = [parsed for parsed in candidates if not parsed.exclusion_reason]
    covariates = [parsed for parsed in inputs if parsed.column.name not in profiles]
    if len(profiles) == 1 and not inputs and not has_image:
        return list(profiles)
    selected = []
    for name, profile in profiles.items():
        rows, texts = _sample_distinct_texts(parser, name, labeled_rows)
        is_category = any(parsed.column.name == name for parsed in inputs)
        is_sentences = profile.has_sentences and not profile.is_template and not is_category
        responses = _encode_responses(target_columns, targets[rows]) if len(rows) >= MIN_TESTED_TEXTS else None
        if responses is None or not responses.any():  # the first chunk of a sorted file may have a single class
            is_relevant = is_sentences
        elif is_sentences and len(rows) < MIN_TESTED_SENTENCES:
            is_relevant = True
        else:
            residuals = _compute_residuals(responses, _encode_covariates(covariates, rows))
            is_relevant = is_text_relevant(list(map(remove_digits, texts)) if profile.is_template else texts, residuals)
        if is_relevant:
            selected.append(name)
    return selected if selected or inputs or has_image else list(profiles)


def _sample_distinct_texts(parser: ColumnParser, name: str, rows: Array) -> tuple[Array, list[str]]:
    """Return a sample of `rows` with distinct, non-empty texts, and those texts. Copies would predict each other."""
    values = FreeTextColumn(name).parse_values(parser)
    rows = rows[np.array([bool(text) for text in values.names])[values.codes[rows]]]
    rows = rows[sample_indices(len(rows), MAX_SAMPLED_ROWS)]
    rows = rows[sample_text_indices(values[rows].tolist(), MAX_SAMPLED_CHARACTERS)]
    _, first_indices = np.unique(hash_texts(encode_labels(values[rows].tolist())), return_index=True)
    rows = rows[np.sort(first_indices)]
    return rows, values[rows].tolist()


def _encode_responses(columns: Sequence[Column], targets: Array) -> Array:
    """Return centered columns: standardized numbers, and indicators of classes or, if too many, of sets of them."""
    max_count = max(MIN_RESPONSES, MAX_RESPONSE_CELLS // len(targets))
    responses = []
    for column, values in zip(columns, targets.T, strict=True):
        if column.is_categorical:
            indicators = values[:, None] % max_count == np.arange(min(len(column.categories), max_count))
            is_present = values[:, None] >= 0
            centered = is_present * (indicators - (indicators & is_present).sum(0) / max(1, is_present.sum()))
            responses.append(centered[:, 1:] if len(column.categories) == 2 else centered)
        else:
            responses.append(standardize(values[:, None].astype(float)))
    return np.hstack(responses)[:, :max_count]


def _encode_covariates(covariates: Sequence[ParsedColumn], rows: Array) -> list[Array]:
    """Return the numeric features and the most frequent one-hot categories of `covariates` in `rows`."""
    blocks = []
    for parsed in covariates[:MAX_DESIGN_COLUMNS]:
        values = parsed.values[rows]
        if parsed.column.is_categorical:
            blocks.append(_encode_frequent_categories(values.codes))
        elif features := parsed.column.compute_numeric_features(values):
            blocks.append(standardize(np.array(features, float).T))
    return blocks


def _encode_frequent_categories(codes: Array) -> Array:
    return codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:MAX_ONE_HOT_CATEGORIES]


def _compute_residuals(responses: Array, blocks: Sequence[Array]) -> Array:
    """Return the centered leave-one-out residuals of a ridge regression of `responses` on the columns of `blocks`.

    Random ReLU features of those columns model their curvature and their interactions.
    """
    if not blocks:
        return responses
    inputs = np.hstack(blocks, dtype=float)[:, :MAX_DESIGN_COLUMNS]
    inputs -= inputs.mean(0)
    rng = make_rng(0, "sketch")
    projections = inputs @ rng.standard_normal((inputs.shape[1], RANDOM_FEATURE_COUNT))
    hidden = np.maximum(standardize(projections) + rng.standard_normal(RANDOM_FEATURE_COUNT), 0)
    design = np.hstack([inputs, (hidden - hidden.mean(0)) * RANDOM_FEATURE_SCALE])
    smoother = design @ np.linalg.inv(design.T @ design + RIDGE_PENALTY * np.eye(design.shape[1]))
    leverages = np.einsum("ij,ij->i", smoother, design)
    residuals = (responses - smoother @ (design.T @ responses)) / (1 - leverages[:, None])
    return residuals - residuals.mean(0)


@np.errstate(all="ignore")
def is_text_relevant(texts: Sequence[str], residuals: Array) -> bool:
    """Return whether similar `texts` have similar (rows, responses) `residuals`, or one n-gram predicts them."""
    tokens = NgramVocabulary.from_texts(texts, DEFAULT_MAX_NGRAMS).encode_texts(texts)
    if not len(tokens.values):
        return False
    return _has_diffuse_effect(tokens, residuals) or _compute_bayes_factor(tokens, residuals) > MIN_BAYES_FACTOR


def compare_text_with_other_inputs(encoder: Encoder, train: Dataset) -> tuple[float, float]:
    """Estimate the fractions of the target variance in `train` that the texts add, and that other inputs explain."""
    is_other = np.array([not column.is_text for column in encoder.columns])
    rows = sample_dataset(train, MAX_COMPARED_ROWS)
    assert rows.tokens is not None
    assert rows.targets is not None
    responses = _encode_responses(encoder.schema.targets, rows.targets)
    numeric = rows.numeric[:, is_other[encoder.feature_column_indices[: rows.numeric.shape[1]]]]
    one_hots = map(_encode_frequent_categories, rows.category_codes.T + 1)  # an unseen category has the code -1
    residuals = _compute_residuals(responses, [standardize(numeric.astype(float)), *one_hots] if is_other.any() else [])
    with np.errstate(invalid="ignore", divide="ignore"):
        unexplained = residuals.var() / responses.var()
        correlation, _ = _correlate_with_similar_rows(rows.tokens, residuals)
    return float(np.fmax(correlation * abs(correlation) * unexplained, 0)), float(np.fmax(1 - unexplained, 0))


def _has_diffuse_effect(tokens: RaggedArray, residuals: Array) -> bool:
    correlation, z_score = _correlate_with_similar_rows(tokens, residuals)
    return bool(z_score > MIN_Z_SCORE and correlation**2 > MIN_EXPLAINED_VARIANCE)


def _correlate_with_similar_rows(tokens: RaggedArray, residuals: Array) -> tuple[float, float]:
    """Return the correlation of the `residuals` r_i with p_i = sum_{j != i} (x_i . x_j) r_j, and its z-score.

    x is the centered TF-IDF vector. This is the score test of a random effect with the linear kernel.
    """
    row_count = len(residuals)
    rows = np.repeat(np.arange(row_count), tokens.lengths.sum(1))
    indices = tokens.values["index"].astype(np.intp)
    weights = tokens.values["weight"].astype(float)
    mean = np.bincount(indices, weights) / row_count
    squared_norms = np.bincount(rows, weights * (weights - 2 * mean[indices]), row_count) + mean @ mean
    predictions = np.empty_like(residuals)
    for column, response in enumerate(residuals.T):
        direction = np.bincount(indices, weights * response[rows])
        projections = np.bincount(rows, weights * direction[indices], row_count) - mean @ direction
        predictions[:, column] = projections - squared_norms * response
    products = (predictions * residuals).sum(1)
    correlation = products.sum() / np.sqrt(np.square(predictions).sum() * np.square(residuals).sum())
    return correlation, products.sum() / np.sqrt(2 * np.square(products).sum())  # each pair of rows occurs twice


def _compute_bayes_factor(tokens: RaggedArray, residuals: Array) -> float:
    """Return the evidence that one n-gram shifts one column of `residuals`, against no effect.

    This is the mean of prod(exp(t r) / mean(exp(t r))) over the n-grams, the responses and the `TILTS` t, where the
    product is over the rows with the n-gram. Without an effect its expectation is at most 1, for any distribution of r.
    So a few rows of a rare class are significant, but a single outlier is not.
    """
    indices = tokens.values["index"].astype(np.intp)
    counts = np.bincount(indices)
    factors = []
    for response in (residuals / np.maximum(residuals.std(0), np.finfo(float).tiny)).T:
        log_normalizers = np.logaddexp.reduce(np.outer(response, TILTS)) - np.log(len(response))
        sums = np.bincount(indices, np.repeat(response, tokens.lengths[:, 0]))
        factors.append(np.exp(np.outer(sums, TILTS) - np.outer(counts, log_normalizers)).mean())
    return float(np.mean(factors))
