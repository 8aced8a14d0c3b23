"""The automatic choice of a split: by duplicates, by a repeating identifier, or by time."""

import calendar
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from nntrain.config.data import DataSpec
from nntrain.config.data_splits import load_training_rows
from nntrain.data.split_selection.choice import AmbiguousIdentifierError
from nntrain.data.splits import make_bagging_folds, make_folds, make_split_masks
from nntrain.runs.history import read_history
from tests.commands import assert_error, read_run_outputs, run_cli, write_csv
from tests.splits import build_splits

FIRST_DAY = np.datetime64("2020-01-01")
SUBJECTS = np.repeat(np.arange(60), 6)


@pytest.fixture(params=range(2))
def rng(request):
    return np.random.default_rng(request.param)


def name_columns(matrix):
    return {f"x{index}": values for index, values in enumerate(matrix.T)}


def take_rows(table, indices):
    return {name: np.asarray(values)[indices] for name, values in table.items()}


def shuffle_rows(table, rng):
    return take_rows(table, rng.permutation(len(table["y"])))


def format_codes(codes):
    return np.array([f"S{code}" for code in codes])


def load_rows(source, **settings):
    spec = DataSpec(train=Path("-"), target="y" if isinstance(source, dict) else None, **settings)
    return load_training_rows(spec, source=source)


def get_choice(table, **settings):
    choice = load_rows(table, **settings).split_choice
    return choice.method, choice.group, choice.time_setting, dict(choice.columns)


def assert_never_separated(raw, units):
    """Assert that rows with equal `units` are on the same side of every kind of split of `raw`."""
    keys = raw.split_keys
    held_out = [np.flatnonzero(mask) for mask in make_split_masks(keys, 0.2, 0.2, 0)]
    held_out += [rows for _, rows in make_folds(keys, 5, 0)]
    held_out += make_bagging_folds(keys, 6, 6, 0) if keys.times is None else []
    for rows in held_out:
        assert len(rows)
        assert not set(units[rows]) & set(np.delete(units, rows))


def fit_linear(*overrides, out="run"):
    return run_cli("fit", "data.train=t.csv", "data.target=y", "model.layers=[]", *overrides, "--out", out, "--json")


def read_settings(run="run"):
    return run_cli("fit", f"{run}/config.yaml", "--dry-run", "--json").parse_json()["config"]


# Duplicates


@pytest.mark.parametrize("source_type", ["table", "array", "images", "discrete", "one input", "noisy target"])
def test_copies_are_never_separated(rng, source_type):
    originals = rng.permutation(np.repeat(np.arange(150), 3))
    inputs = rng.normal(size=(150, 5))[originals]
    labels = rng.choice(["a", "b"], 150)[originals]
    numbers = rng.normal(size=150)[originals]
    sources = {
        "table": {"id": np.arange(450), **name_columns(inputs), "y": labels},
        "array": (inputs, numbers),
        "images": (rng.integers(0, 256, (150, 8, 8, 3), np.uint8)[originals], labels),
        "discrete": {**name_columns(np.sign(inputs)), "y": numbers},
        "one input": {"x": inputs[:, 0], "y": numbers},
        "noisy target": {**name_columns(inputs), "y": numbers + rng.normal(0, 0.1, 450)},
    }
    raw = load_rows(sources[source_type])
    assert_never_separated(raw, originals)
    assert raw.describe_split().startswith("at random; 300 duplicate")


def test_copies_in_different_chunks_of_a_streamed_file_are_never_separated(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    originals = np.concatenate([np.arange(200), rng.permutation(200)])
    table = {"x": rng.normal(size=200), "c": rng.choice(list("abc"), 200), "y": rng.normal(size=200)}
    pyarrow.parquet.write_table(pa.table(take_rows(table, originals)), tmp_path / "t.parquet")
    monkeypatch.setattr("nntrain.io.sources.should_load_into_memory", lambda size: False)
    monkeypatch.setattr("nntrain.io.binary_formats.CHUNK_BYTES", 2000)
    raw = load_training_rows(DataSpec(train=tmp_path / "t.parquet", target="y"))
    assert len(list(raw.inputs.iter_chunks())) > 1
    assert_never_separated(raw, originals)


def test_oversampled_class_stays_stratified(rng):
    originals = np.concatenate([np.arange(300), np.repeat(np.arange(300, 320), 5)])
    table = {**name_columns(rng.normal(size=(320, 3))), "y": np.where(np.arange(320) < 300, "a", "b")}
    raw = load_rows(take_rows(table, originals))
    assert_never_separated(raw, originals)
    assert [np.sum(originals[rows] >= 300) for _, rows in make_folds(raw.split_keys, 5, 0)] == [20] * 5


@pytest.mark.parametrize("target", ["parity", "label", "number"])
@pytest.mark.parametrize("column_count", [2, 6, 10])
def test_coincidences_are_not_copies(rng, target, column_count):
    bits = rng.integers(0, 2, (1000, column_count))
    targets = {
        "parity": format_codes(bits.sum(1) % 2),
        "label": rng.choice(["a", "b"], 1000),
        "number": rng.random(1000),
    }
    assert load_rows({**name_columns(bits), "y": targets[target]}).originals is None


def test_rounded_replicates_are_not_copies(rng):
    doses = np.repeat(np.arange(8), 20)
    assert load_rows({"dose": doses, "y": np.round(doses + rng.normal(0, 0.3, 160), 1)}).originals is None


@pytest.mark.parametrize("difference", ["source", "date", "precision"])
def test_copies_that_differ_in_one_column_or_in_precision_are_never_separated(rng, difference):
    batches, originals = np.divmod(np.arange(400), 200)
    table = take_rows({**name_columns(rng.normal(size=(200, 4))), "y": rng.choice(["a", "b"], 200)}, originals)
    if difference == "precision":
        table |= {name: np.where(batches, table[name].astype(np.float32), table[name]) for name in ("x0", "x1")}
    else:
        table["k"] = format_codes(batches) if difference == "source" else FIRST_DAY + rng.integers(0, 2000, 400)
    assert_never_separated(load_rows(table), originals)


def test_rows_that_differ_in_one_relevant_input_are_not_copies(rng):
    ages, mixtures = np.divmod(np.arange(400), 100)
    inputs = rng.normal(size=(100, 4))[mixtures]
    assert load_rows({**name_columns(inputs), "age": ages, "y": inputs[:, 0] + ages}).originals is None


def test_groups_that_share_a_copy_are_merged(rng):
    table = {**name_columns(rng.normal(size=(360, 3))), "y": rng.normal(size=360)}
    table = take_rows(table, np.r_[:359, 0]) | {"g": SUBJECTS}
    assert_never_separated(load_rows(table, group="g"), SUBJECTS % 59)


def test_rows_shared_with_a_test_file_are_reported(working_directory):
    table = name_columns(np.random.default_rng(0).normal(size=(150, 3)))
    write_csv("t.csv", **take_rows(table, np.r_[:100]), y=table["x0"][:100] ** 2)
    write_csv("test.csv", **take_rows(table, np.r_[80:150]), y=table["x0"][80:] ** 2)
    result = fit_linear("data.test=test.csv", "data.validation=0")
    assert "20 of the 70 rows of data.test are duplicates of training rows" in result.err


@pytest.mark.parametrize(("copy_count", "expected_weight"), [(0, None), (50, 0.4), (200, None)])
def test_early_stopping_weights_the_training_loss_by_the_duplicate_rate(working_directory, copy_count, expected_weight):
    table = name_columns(np.random.default_rng(0).normal(size=(200, 4)))
    write_csv("t.csv", **take_rows(table | {"y": table.pop("x3")}, np.r_[:200, :copy_count]))
    overrides = ["model.layers=[{type: dense, units: 64}]", "training.epochs=15", "training.threads=1"]
    best_epoch = fit_linear(*overrides, "data.validation=0.5").parse_json()["best_epoch"]
    weight = read_settings()["early_stopping"].get("train_weight")
    assert weight == (expected_weight and pytest.approx(expected_weight, abs=0.1))
    history = read_history(Path("run/history.csv"))
    scores = np.average([history["train_loss"], history["validation_loss"]], 0, [weight or 0, 1 - (weight or 0)])
    assert best_epoch == 1 + scores.argmin()


# Identifiers


def make_subjects(rng, input_noise=0.02, target_noise=None):
    """Return 6 rows for each of `SUBJECTS`. The target is a label per subject, or a number with `target_noise`."""
    inputs = rng.normal(size=(60, 5))[SUBJECTS] + rng.normal(0, input_noise, (360, 5))
    effects = rng.normal(size=60)[SUBJECTS]
    targets = np.where(effects > 0, "a", "b") if target_noise is None else effects + rng.normal(0, target_noise, 360)
    return {**name_columns(inputs), "y": targets}


@pytest.mark.parametrize("is_text", [False, True], ids=["integer", "text"])
@pytest.mark.parametrize(
    ("name", "input_noise", "target_noise"),
    [("patient_id", 10, 0.5), ("Subject", 10, None), ("deviceId", 10, None), ("k", 0.02, 0.3), ("k", 1, None)],
)
def test_subjects_are_grouped(rng, name, input_noise, target_noise, is_text):
    table = make_subjects(rng, input_noise, target_noise) | {name: format_codes(SUBJECTS) if is_text else SUBJECTS}
    raw = load_rows(table)
    assert raw.split_choice.group == name
    assert_never_separated(raw, SUBJECTS)


def test_ignored_identifier_is_still_a_group(rng):
    table = make_subjects(rng) | {"patient_id": SUBJECTS}
    assert get_choice(table, ignore=["patient_id"]) == ("group", "patient_id", None, {})


@pytest.mark.parametrize("name", ["store_id", "ProductID", "Branch No", "Store"])
def test_identifier_of_an_ordinary_category_is_an_input(rng, name):
    raw = load_rows(make_subjects(rng, 10, 0.1) | {name: 37 * SUBJECTS})
    assert raw.split_choice.method == "random"
    assert raw.schema.column_settings == {name: "category"}


def test_ordinary_columns_are_not_identifiers(rng):
    age = rng.integers(18, 80, 1000)
    cities = rng.integers(0, 50, 1000)
    table = {"age": age, "place": format_codes(cities), "order_id": rng.integers(0, 200, 1000)}
    table |= name_columns(age[:, None] + rng.normal(size=(1000, 8)))
    for targets in (np.where(age > 50, "a", "b"), rng.normal(0, 5, 50)[cities] + rng.normal(size=1000)):
        assert get_choice(table | {"y": targets}) == ("random", None, None, {})


def test_text_code_with_a_constant_label_is_ambiguous(rng):
    with pytest.raises(AmbiguousIdentifierError, match="'k' repeats 60 values"):
        load_rows(make_subjects(rng, 10) | {"k": format_codes(SUBJECTS)})


def test_serial_code_with_similar_inputs_is_ambiguous(rng):
    table = make_subjects(rng, 1, 0.3)
    with pytest.raises(AmbiguousIdentifierError, match="'k' repeats 60 values"):
        load_rows(table | {"k": np.array([f"P{subject:03}" for subject in SUBJECTS])})
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefgh"), (60, 8))])
    assert get_choice(table | {"k": words[SUBJECTS]}) == ("random", None, None, {})


def test_each_hint_for_an_ambiguous_identifier_works(working_directory):
    write_csv("t.csv", **make_subjects(np.random.default_rng(0), 10, 0.1), customer_id=SUBJECTS)
    result = fit_linear()
    assert_error(result, 2, "set data.group to 'customer_id'")
    assert_error(result, 2, "set data.columns to {'customer_id': category}")
    assert fit_linear("data.group=customer_id").parse_json()["validation"]["r2"] < 0.1
    assert fit_linear("data.columns={'customer_id': category}").parse_json()["validation"]["r2"] > 0.9
    run_cli("init", "t.csv", "--target", "y", "-o", "config.yaml")
    assert "columns: {customer_id: category}  # a guess" in Path("config.yaml").read_text()
    assert run_cli("fit", "config.yaml", "--dry-run").exit_code == 0


# Time


def make_walk(rng, row_count=300):
    return {"x": rng.normal(size=row_count), "y": rng.normal(size=row_count).cumsum()}


@pytest.mark.parametrize("name", ["when", "timestamp", "day", "Year", "reading"])
def test_shuffled_random_walk_is_split_by_time(rng, name):
    days = np.arange(300)
    irregular = rng.integers(1, 1000, 300).cumsum()
    times = {"when": FIRST_DAY + days, "timestamp": 10**9 + irregular, "day": days, "Year": 1700 + days}
    raw = load_rows(shuffle_rows(make_walk(rng) | {name: times.get(name, 5000 + days)}, rng))
    assert (raw.split_choice.method, raw.split_choice.time_setting) == ("time", name)
    assert name in raw.schema.input_names


@pytest.mark.parametrize("start", [FIRST_DAY, 5000], ids=["date", "counter"])
def test_persistent_classes_are_split_by_time(rng, start):
    labels = format_codes((rng.random(600) < 0.05).cumsum() % 2)
    assert get_choice({"when": start + np.arange(600), "y": labels})[0] == "time"


@pytest.mark.parametrize("month_labels", [range(1, 13), calendar.month_abbr[1:]], ids=["numbers", "names"])
@pytest.mark.parametrize("names", [["year", "month", "day"], ["YrSold", "MoSold", "DaySold"]])
def test_shuffled_date_parts_are_a_time_axis(rng, names, month_labels):
    steps = rng.permutation(600)
    months, days = np.divmod(steps, 30)
    parts = [2020 + months // 12, np.array(month_labels)[months % 12], 1 + days]
    table = take_rows(make_walk(rng, 600), steps) | dict(zip(names, parts, strict=True))
    assert get_choice(table)[:3] == ("time", None, names)
    for raw in (load_rows(table), load_rows(table, split="time", time=names)):
        assert np.array_equal(make_split_masks(raw.split_keys, 0.2, 0, 0)[1], steps >= 480)


def test_seasonal_effect_of_date_parts_is_not_serial_dependence(rng):
    months = rng.integers(0, 36, 1000)
    targets = np.sin(months * np.pi / 6) + months / 20 + rng.normal(size=1000)
    assert get_choice({"year": 2020 + months // 12, "month": 1 + months % 12, "y": targets})[0] == "random"


def test_dependence_is_found_behind_a_stronger_input(rng):
    table = make_walk(rng) | {"when": FIRST_DAY + np.arange(300)}
    assert get_choice(table | {"y": table["y"] + 100 * table["x"]})[0] == "time"


@pytest.mark.parametrize("name", ["shop", "sensor_id"])
@pytest.mark.parametrize("time", ["when", "week"])
def test_panel_is_split_by_time_with_its_identifier_as_an_input(rng, name, time):
    series, steps = np.divmod(np.arange(40 * 20), 20)
    table = {name: series, time: FIRST_DAY + steps if time == "when" else steps, "x": rng.normal(size=800)}
    raw = load_rows(shuffle_rows(table | {"y": rng.normal(size=(40, 20)).cumsum(axis=1).ravel()}, rng))
    assert (raw.split_choice.method, raw.split_choice.group, raw.split_choice.time_setting) == ("time", None, time)
    assert name in raw.schema.input_names


def test_row_order_that_inputs_encode_is_a_time_axis(rng):
    table = make_walk(rng, 1000)
    assert get_choice(table)[0] == "random"
    assert get_choice(table | {"sensor": rng.normal(size=1000).cumsum()}) == ("time", None, None, {})


@pytest.mark.parametrize("noise", [0, 0.003, 0.03, 0.3])
@pytest.mark.parametrize("sort_key", ["x", "y"])
def test_sorted_file_is_not_a_time_series(rng, noise, sort_key):
    for x in (np.linspace(0, 6, 300), rng.uniform(0, 6, 300)):
        table = {"x": x, "y": np.sin(x) + rng.normal(0, noise, 300)}
        assert get_choice(take_rows(table, np.argsort(table[sort_key])))[0] == "random"


@pytest.mark.parametrize("name", ["birth_date", "signup_date", "year", "month"])
def test_ordinary_effect_of_a_date_is_not_serial_dependence(rng, name):
    days = rng.integers(0, 9000, 1000)
    values = {"year": 1990 + days // 365, "month": 1 + days // 750}.get(name, FIRST_DAY + days)
    table = {name: values, "x": rng.normal(size=1000), "y": np.exp(days / 4000) + rng.normal(size=1000)}
    assert get_choice(table)[0] == "random"


def test_copies_are_not_serial_dependence(rng):
    table = {"when": FIRST_DAY + np.arange(200), "x": rng.normal(size=200), "y": rng.normal(size=200)}
    assert get_choice(take_rows(table, np.repeat(np.arange(200), 3)) | {"id": np.arange(600)})[0] == "random"


def test_undated_rows_are_always_trained_on(rng):
    days = FIRST_DAY + np.arange(300)
    days[5::10] = np.datetime64("NaT", "D")
    keys = load_rows(make_walk(rng) | {"when": days}).split_keys
    train_mask, validation_mask, _ = make_split_masks(keys, 0.2, 0, 0)
    assert train_mask[5::10].all()
    assert np.array_equal(validation_mask, days >= days[240])
    for train_rows, _ in make_folds(keys, 3, 0):
        assert set(range(5, 300, 10)) <= set(train_rows)


def test_subjects_that_follow_each_other_are_split_by_time_and_never_separated(rng):
    subjects = np.repeat(np.arange(150), 4)
    table = {"patient_id": subjects, "when": FIRST_DAY + np.arange(600), "x": rng.normal(size=600)}
    raw = load_rows(table | {"y": rng.normal(size=150).cumsum()[subjects]})
    assert (raw.split_choice.group, raw.split_choice.time_setting) == ("patient_id", "when")
    assert_never_separated(raw, subjects)


def test_visit_dates_do_not_replace_groups(rng):
    table = make_subjects(rng) | {"patient_id": SUBJECTS, "visit": FIRST_DAY + rng.integers(0, 900, 360)}
    assert get_choice(table) == ("group", "patient_id", None, {})


def test_encoder_of_a_refitted_model_covers_the_latest_rows(rng):
    table = make_walk(rng) | {"when": FIRST_DAY + np.arange(300), "c": np.repeat(["old", "new"], [280, 20])}
    splits = build_splits(DataSpec(train=Path("-"), target="y"), raw=load_rows(table))
    assert splits.encoder.schema.categorical_columns[0].categories == ("new", "old")


# Commands


@pytest.mark.parametrize("overrides", [[], ["data.time=when"], ["data.validation=0.2"]])
def test_single_network_is_refitted_on_the_latest_rows(working_directory, overrides):
    x = np.random.default_rng(0).normal(size=100)
    write_csv("t.csv", when=FIRST_DAY + np.arange(100), x=x, y=x + np.repeat([0, 1000], [80, 20]))
    assert fit_linear(*overrides).parse_json()["validation"]["rmse"] > 900
    assert float(run_cli("predict", "run", "t.csv").parse_csv()[-1]["prediction"]) > 500


@pytest.mark.parametrize("split", ["random", "group", "time"])
def test_resolved_config_records_the_split_and_repeats_the_run(working_directory, split):
    rng = np.random.default_rng(0)
    tables = {
        "random": take_rows(make_subjects(rng, 10), np.r_[:300, :60]),
        "group": make_subjects(rng) | {"k": SUBJECTS},
        "time": make_walk(rng) | {"day": np.arange(300)},
    }
    write_csv("t.csv", **tables[split])
    message = {"random": "Split: at random; 60 duplicate", "group": "Split: by the groups", "time": "Split: by time"}
    assert message[split] in fit_linear().err
    assert read_settings()["data"]["split"] == split
    assert run_cli("fit", "run/config.yaml", "--out", "again").exit_code == 0
    assert read_run_outputs("again") == read_run_outputs("run")
    stored_loss = json.loads(Path("run/metrics.json").read_text())["validation"]["loss"]
    assert run_cli("eval", "run", "--json").parse_json()["loss"] == pytest.approx(stored_loss)
    assert message[split] in run_cli("cv", "data.train=t.csv", "data.target=y", "model.layers=[]", "--jobs", 1).err
    assert "Split: at random\n" in fit_linear("data.split=random").err


def test_baseline_warning_names_the_split_by_time(working_directory):
    days = np.arange(200)
    write_csv("t.csv", when=FIRST_DAY + days, y=np.where(days < 160, days + 0.5, 80))
    message = fit_linear().err
    assert "The split is by time, and the latest rows may differ from the earlier ones" in message
    assert "overfits" not in message


def test_conflicting_split_settings_are_rejected(working_directory):
    assert_error(fit_linear("data.split=random", "data.time=day"), 2, "`split` is random, but `time` is 'day'")
    assert_error(fit_linear("data.split=group"), 2, "`split` is group, but `group` is not set")


def test_trials_of_a_sweep_share_the_detected_split(working_directory):
    rng = np.random.default_rng(0)
    write_csv("t.csv", **make_walk(rng), when=FIRST_DAY + np.arange(300))
    arguments = ["data.train=t.csv", "data.target=y", "model.layers=[]", "sweep.space={data.ignore: [[], [when]]}"]
    trials = run_cli("sweep", *arguments, "--jobs", 1, "--out", "run", "--json").parse_json()["trials"]
    assert [trial["state"] for trial in trials] == ["finished"] * 2
    assert read_settings("run/best")["data"]["time"] == "when"
    assert max(trial["validation"]["r2"] for trial in trials) < 0.5
