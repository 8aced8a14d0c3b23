"""The tokenizer, TF-IDF, and the inference and splitting of text columns."""

import math
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrain.config.data import DataSpec
from nntrain.config.data_splits import load_training_rows
from nntrain.data.disk_dataset import DiskDataset, load_into_memory
from nntrain.data.raw_dataset import DiskInputs
from nntrain.data.splits import make_folds
from nntrain.dataset import copy_rows
from nntrain.preprocessing.text.ngrams import MAX_TEXT_LENGTH, iter_ngram_hashes, normalize_text
from nntrain.preprocessing.text.tf_idf import NgramVocabulary
from tests.splits import build_splits
from tests.texts import SCRIPTS, make_messages, make_personal_columns, make_words

ROW_COUNT = 400
TOPICS = np.arange(ROW_COUNT) * 4 // ROW_COUNT
LABELS = np.array(list("abcd"))[TOPICS]


def hash_ngrams(text):
    return np.concatenate([block.values for block in iter_ngram_hashes([text])]).tolist()


def count_ngrams(text):
    """Count the (kind, n-gram) pairs of `text` in plain Python."""
    text = normalize_text(text)
    words = re.findall(r"[a-z0-9é]+|\S", text)
    counts = Counter(("word", ngram) for ngram in [*words, *pairwise(words)])
    stems = [word[:5] for word in words if word.isalnum()]
    for distance in (1, 2, 3):
        counts.update(("word", frozenset(pair)) for pair in zip(stems, stems[distance:], strict=False))
    for padded in (f" {chunk} " for chunk in text.split()):
        counts.update(("character", padded[i : i + n]) for n in (2, 3, 4) for i in range(len(padded) - n + 1))
    return counts


def compute_tf_idf(texts):
    """Return the TF-IDF vector of each of `texts` as a dict, in plain Python."""
    all_counts = [count_ngrams(text) for text in texts]
    frequencies = Counter(ngram for counts in all_counts for ngram in counts)
    idf = {ngram: 1 + math.log((1 + len(texts)) / (1 + df)) for ngram, df in frequencies.items() if df >= 2}
    for counts in all_counts:
        weights = {ngram: (1 + math.log(count)) * idf[ngram] for ngram, count in counts.items() if ngram in idf}
        norms = {kind: math.hypot(*(w for (k, _), w in weights.items() if k == kind)) for kind in ("word", "character")}
        yield {ngram: weight / norms[ngram[0]] for ngram, weight in weights.items()}


def load_rows(columns, /, **settings):
    return load_training_rows(DataSpec(train="-", target="y", **settings), source=columns)


def infer_kinds(columns, /, **settings):
    return {column.name: column.kind for column in load_rows(columns, **settings).schema.columns}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text("abAé1 ?\n中文😀", max_size=20), min_size=1, max_size=8))
def test_tf_idf_inner_products_match_python_oracle(texts):
    vocabulary = NgramVocabulary.from_texts(texts, 10_000)
    tokens = vocabulary.encode_texts(texts)
    vectors = np.zeros((len(texts), len(vocabulary)))
    vectors[np.repeat(np.arange(len(texts)), tokens.lengths[:, 0]), tokens.values["index"]] = tokens.values["weight"]
    oracle = list(compute_tf_idf(texts))
    expected = [[sum(weight * b.get(ngram, 0) for ngram, weight in a.items()) for b in oracle] for a in oracle]
    np.testing.assert_allclose(vectors @ vectors.T, expected, atol=1e-5)


def test_hashes_are_those_of_the_stored_format():
    assert hash_ngrams("Hi 中") == [
        4263073113,
        3947427863,
        2370346385,
        3089426565,
        1525555413,
        1327223033,
        3089426564,
        3761623209,
        287704421,
        1467525611,
        3675047954,
        2492219286,
        2741857280,
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Straße", "STRASSE"),
        ("caf\xe9", "cafe\u0301"),
        ("\uff21\uff22\uff11", "ab1"),
        ("a \t\n b\xa0c", "a b c"),
        ("co\xadop\u200b", "coop"),
        ("don\u2019t", "don't"),
        ("x" * MAX_TEXT_LENGTH + " tail", "x" * MAX_TEXT_LENGTH),
    ],
    ids=range(7),
)
def test_equivalent_spellings_have_equal_ngrams(first, second):
    assert hash_ngrams(first) == hash_ngrams(second)


def test_stem_pairs_ignore_order_inflection_and_punctuation():
    def hash_pairs(text):
        return set(hash_ngrams(text)).difference(*map(hash_ngrams, text.split()))

    assert len(hash_pairs("declined my payment") & hash_pairs("payments, so often declining")) == 1
    assert not hash_pairs("declined my payment") & hash_pairs("payments are so often declining")


def test_vocabulary_limit_keeps_the_most_frequent_ngrams():
    vocabulary = NgramVocabulary.from_texts(["aa", "aa", "aa b", "b"], max_size=len(hash_ngrams("aa")))
    assert vocabulary.hashes.tolist() == sorted(hash_ngrams("aa"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_text_is_inferred_in_any_script(script):
    columns = {"message": make_messages(TOPICS, script), "y": LABELS}
    assert infer_kinds(columns) == {"message": "text"}
    columns["x"] = np.random.default_rng(0).random(ROW_COUNT)
    assert infer_kinds(columns) == {"message": "text", "x": "number"}
    assert infer_kinds(columns, detect_text=False) == {"x": "number"}


@pytest.mark.parametrize("seed", range(6))
def test_names_and_identifiers_without_signal_are_excluded(seed):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.normal(size=ROW_COUNT))
    targets = [x + rng.normal(size=ROW_COUNT), np.exp(3 * x), rng.random(ROW_COUNT) < 0.05][seed % 3]
    serial = [f"Sales order no {row}" for row in range(ROW_COUNT)]  # its digits reveal the order of the sorted rows
    columns = {"x": x, "serial": serial, **make_personal_columns(rng, ROW_COUNT), "y": targets}
    assert infer_kinds(columns, split="random") == {"x": "number"}


def infer_kind_beside_noise(texts, targets):
    x = np.random.default_rng(0).random(len(texts))
    return infer_kinds({"x": x, "note": texts, "y": targets}, split="random").get("note")


@pytest.mark.parametrize("has_signal", [True, False])
def test_template_is_text_only_if_its_wording_predicts_the_target(has_signal):
    words = LABELS if has_signal else np.random.default_rng(0).permutation(LABELS)
    texts = [f"this is a {word} thing seen on day {row} in the bin" for row, word in enumerate(words)]
    assert infer_kind_beside_noise(texts, LABELS) == ("text" if has_signal else None)


@pytest.mark.parametrize("script", ["latin", "han", "kana"])
@pytest.mark.parametrize(("row_count", "class_count"), [(90, 2), (300, 50)])
@pytest.mark.parametrize("word_count", [1, 2, 3])
def test_short_texts_in_a_small_table_are_inferred(script, row_count, class_count, word_count):
    rng = np.random.default_rng(0)
    alphabet, length, separator = SCRIPTS[script]
    classes = np.arange(row_count) % class_count
    suffixes = make_words(rng, class_count, alphabet, length // 2)
    texts = [separator.join(make_words(rng, word_count, alphabet, length)) + suffixes[index] for index in classes]
    assert infer_kind_beside_noise(texts, [f"class {index}" for index in classes]) == "text"


def test_signal_in_a_few_rare_words_is_inferred():
    rng = np.random.default_rng(0)
    words = rng.choice(make_words(rng, 200), (1000, 3))
    words[:24, 0] = make_words(rng, 3) * 8
    is_urgent = (np.arange(1000) < 24) | (rng.random(1000) < 0.1)
    assert infer_kind_beside_noise([" ".join(row) for row in words], is_urgent) == "text"


def test_text_that_repeats_another_input_is_excluded():
    assert infer_kinds(
        {"topic": LABELS, "message": make_messages(TOPICS), "y": TOPICS + np.sin(np.arange(ROW_COUNT) ** 2)},
        split="random",
    ) == {"topic": "category"}


@pytest.mark.parametrize("category_count", [8, 150])
def test_category_with_long_labels_stays_a_category(category_count):
    rng = np.random.default_rng(0)
    labels = np.array([" ".join(make_words(rng, 5)) for _ in range(category_count)])
    codes = rng.integers(0, category_count, 1000)
    y = rng.normal(size=category_count)[codes] + rng.normal(size=1000)
    assert infer_kinds({"store": labels[codes], "x": rng.random(1000), "y": y})["store"] == "category"


def test_listed_or_declared_column_is_text_without_signal():
    rng = np.random.default_rng(0)
    columns = {"x": rng.random(ROW_COUNT), **make_personal_columns(rng, ROW_COUNT), "y": rng.random(ROW_COUNT)}
    assert infer_kinds(columns, inputs=["x", "name"]) == {"x": "number", "name": "text"}
    assert infer_kinds(columns, columns={"email": "text", "x": "text"}) == {"x": "text", "email": "text"}


def test_copies_of_a_text_share_a_fold_although_other_columns_differ():
    messages = make_messages(TOPICS)
    texts = [*messages, *(f"{message.upper()}!" for message in messages[:100]), *[""] * 100]
    x = np.random.default_rng(0).random(len(texts))
    raw = load_rows({"message": texts, "x": x, "y": [*LABELS, *LABELS[:200]]})
    for _, held_out in make_folds(raw.split_keys, 4, seed=0):
        mask = np.isin(np.arange(len(texts)), held_out)
        assert (mask[:100] == mask[ROW_COUNT : ROW_COUNT + 100]).all()
        assert 10 < mask[-100:].sum() < 40


@pytest.mark.parametrize("is_streamed", [False, True])
def test_rows_on_disk_equal_rows_in_memory(tmp_path, monkeypatch, is_streamed):
    path = tmp_path / "texts.parquet"
    titles = [None if row % 7 == 0 else text[:20] for row, text in enumerate(make_messages(TOPICS, "han"))]
    pd.DataFrame({"title": titles, "body": make_messages(TOPICS), "y": LABELS}).to_parquet(path, row_group_size=150)
    spec = DataSpec(train=path, target="y")
    expected = copy_rows(build_splits(spec).train)
    for module in ("data.encoding", "io.sources") if is_streamed else ("data.encoding",):
        monkeypatch.setattr(f"nntrain.{module}.should_load_into_memory", lambda _: False)
    for module in ("disk_dataset", "encoding"):
        monkeypatch.setattr(f"nntrain.data.{module}.CHUNK_BYTES", 50_000)
    raw = load_training_rows(spec)
    train = build_splits(spec, raw=raw).train
    assert isinstance(raw.inputs, DiskInputs) == is_streamed
    assert isinstance(train, DiskDataset)
    actual = load_into_memory(train)
    assert actual.tokens.column_count == 2
    for name in ("tokens", "texts"):
        np.testing.assert_array_equal(getattr(actual, name).values, getattr(expected, name).values)
        np.testing.assert_array_equal(getattr(actual, name).offsets, getattr(expected, name).offsets)
