"""The pages that `nntrain report` writes for fits, sweeps and cross-validations."""

import csv
import json
import shutil
from copy import replace
from pathlib import Path

import numpy as np
import pytest

from nntrain.data.disk_dataset import spill_to_disk
from nntrain.model.member import Member
from nntrain.runs.load import load_run, reload_splits
from tests.commands import PENGUINS, run_cli, write_csv, write_linear_data
from tests.heads.test_custom_head import head_spec  # noqa: F401
from tests.report.pages import fit_and_report, fit_run, generate_report

pytestmark = [
    pytest.mark.usefixtures("working_directory"),
    pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"),
]
X, Z = np.random.default_rng(0).normal(size=(2, 200))
SIGNS = np.where(X > 0, "up", "down")
DATES = np.datetime64("2020-01-01") + np.arange(200)


def read_json(path):
    return json.loads(Path(path).read_text())


def update_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def build_untrained_member(model, weight=1.0, **architecture_changes):
    architecture = replace(model.primary_member.architecture, **architecture_changes)
    network = architecture.build_network(model.encoder.input_spec, model.targets, model.encoder.dtype)
    network.initialize_parameters(seed=0)
    return Member(architecture, network, weight)


def report_with_members(monkeypatch, model, members):
    monkeypatch.setattr("nntrain.report.report_data.load_run", lambda run: replace(model, members=members, metrics={}))
    return generate_report()


def test_classification_page_matches_stored_metrics_and_is_deterministic():
    page = fit_and_report(PENGUINS, "data.target=species", "data.test=0.2")
    metrics = read_json("run/metrics.json")
    section_ids = ["diagnosis", "training", "classification", "feature-importance", "largest-errors"]
    assert list(page.sections) == [*section_ids, "metrics", "network", "config"]
    counts = [[int(cell) if cell.isdigit() else 0 for cell in row[1:4]] for row in page.tables["classification"][1:]]
    assert counts == metrics["validation"]["confusion"]
    assert f"{metrics['test']['accuracy']:.1%}on 69 test rows" in page.text
    assert f"best epoch {metrics['best_epoch']}" in page.sections["training"]
    for text in ("69 validation rows", "ROC curves", "Reliability diagram"):
        assert text in page.sections["classification"]
    links = [attributes["href"] for tag, attributes in page.elements if tag == "a"]
    assert links == [f"#{section_id}" for section_id in page.sections]
    assert generate_report().html == page.html


@pytest.mark.parametrize("overrides", [[], ["model.ensemble=5"], ["data.validation=0"], ["data.validation=held.csv"]])
def test_largest_errors_show_row_numbers_and_cells_of_the_file(overrides):
    y = 2 * X + np.where(np.arange(200) % 10 == 3, 30, 0)
    columns = {"x": X.round(3), "sign": SIGNS, "sparse": np.where(Z > 0, "", Z.round(2)), "y": ["", *y[1:].round(1)]}
    write_csv("data.csv", **columns)
    write_csv("held.csv", **columns)
    file_rows = list(csv.DictReader(Path("data.csv").read_text().splitlines()))
    header, *table_rows = fit_and_report("data.csv", "data.target=y", *overrides).tables["largest-errors"]
    assert int(table_rows[0][0]) % 10 == 4
    for cells in table_rows:
        actual = dict(zip(header, cells, strict=True))
        expected = file_rows[int(actual["row"]) - 1]
        assert float(actual["true"]) == pytest.approx(float(expected["y"]))
        assert float(actual["x"]) == pytest.approx(float(expected["x"]))
        assert actual["sign"] == expected["sign"]
        if expected["sparse"]:
            assert float(actual["sparse"]) == float(expected["sparse"])
        else:
            assert actual["sparse"] == "missing"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.ensemble=5"], "each predicted by the members that held it out"),
        (["data.validation=0"], "200 training rows."),
        (["data.test=0.1", "model.refit=true"], "20 test rows."),
    ],
)
def test_predictions_section_names_its_split(overrides, expected):
    write_linear_data()
    assert expected in fit_and_report("line.csv", "data.target=y", *overrides).sections["predictions"]


LOW_DIMENSIONAL_CASES = {
    "interval": ({"x": X, "y": X**2}, [], "90% interval"),
    "log interval": ({"x": X, "y": np.exp(X + Z)}, ["data.target_transform=log"], "90% interval"),
    "density": ({"x": X, "y": Z}, ["model.output=mixture"], "density"),
    "dates": ({"day": DATES, "y": X}, [], "90% interval"),
    "two targets": ({"x": X, "y": X**2, "w": Z}, ["data.target=[y, w]", "model.output=mixture"], "density"),
    "probabilities": ({"x": X, "y": SIGNS}, [], "probability"),
    "regions": ({"x": X, "z": Z, "y": SIGNS}, [], "Decision regions"),
    "multi-label": ({"x": X, "z": Z, "y": SIGNS, "w": Z > 0}, ["data.target=[y, w]"], "lower confidence"),
    "surface": ({"day": DATES, "z": Z, "y": X}, [], "Regression surface"),
    "perceptron": ({"x": X, "z": Z, "y": SIGNS}, ["model.layers=[]", "model.output=perceptron"], "no probabilities"),
}


@pytest.mark.parametrize("case", LOW_DIMENSIONAL_CASES)
def test_learned_function_is_plotted_for_one_or_two_inputs(case):
    columns, overrides, expected = LOW_DIMENSIONAL_CASES[case]
    write_csv("data.csv", **columns)
    assert expected in fit_and_report("data.csv", "data.target=y", *overrides).sections["learned-function"]


def test_multi_label_table_matches_stored_confusion_counts():
    write_csv("data.csv", x=X, y=SIGNS, w=np.where(Z > 0.5, "yes", "no"))
    header, *rows = fit_and_report("data.csv", "data.target=[y, w]").tables["classification"]
    actual = {row[0]: dict(zip(header[1:], map(int, row[1:]), strict=True)) for row in rows}
    expected = np.ravel(read_json("run/metrics.json")["validation"]["confusion"][1])
    names = ["true negatives", "false positives", "false negatives", "true positives"]
    assert actual["w = yes"] == dict(zip(names, expected, strict=True))


@pytest.mark.parametrize("shape", [(8, 10), (8, 8, 3), (8, 8, 2), (1, 40)])
def test_image_page_shows_filters_feature_maps_and_misclassified_examples(shape):
    images = np.random.default_rng(0).integers(256, size=(100, *shape), dtype=np.uint8)
    np.savez("data.npz", inputs=images, targets=np.arange(100) % 5)
    layers = "model.layers=[{type: conv, filters: 4, size: 3}, {type: max_pool}]"
    page = fit_and_report("data.npz", layers, "model.small_sample_correction=false")
    assert "Filters of the first layer" in page.sections["learned-features"]
    assert "Feature maps of layers.0" in page.sections["learned-features"]
    misclassified_count = round(20 * (1 - read_json("run/metrics.json")["validation"]["accuracy"]))
    assert page.sections["misclassified-examples"].count("predicted ") == misclassified_count


def test_custom_regression_head_has_every_section(monkeypatch, head_spec):  # noqa: F811
    write_csv("data.csv", x=X, z=Z, y=X + Z**2)
    expected = fit_and_report("data.csv", "data.target=y")
    model = load_run(Path("run"))
    page = report_with_members(monkeypatch, model, [build_untrained_member(model, output=head_spec)])
    assert list(page.sections) == list(expected.sections)
    assert "logistic output" in page.sections["network"]
    assert "Prediction interval coverage" in page.sections["predictions"]


def test_network_section_shows_each_architecture_with_its_mixture_weights(monkeypatch):
    page = fit_and_report(PENGUINS, "data.target=species", "model.ensemble=2", "model.bagging=false")
    assert "An ensemble of 2 such networks" in page.sections["network"]
    assert "Mixture weights" not in page.sections["network"]
    model = load_run(Path("run"))
    linear_member = build_untrained_member(model, weight=6.0, layers=[])
    members = [replace(model.members[0], weight=1.0), linear_member, replace(model.members[1], weight=3.0)]
    text = report_with_members(monkeypatch, model, members).sections["network"]
    assert "3 networks with 2 architectures" in text
    assert f"2 members with {model.members[0].network.parameter_count} parameters" in text
    assert f"1 member with {linear_member.network.parameter_count} parameters" in text
    assert "Mixture weights: 10.0% (member 1), 30.0% (member 3)." in text
    assert "Mixture weights: 60.0% (member 2)." in text


def test_column_names_and_labels_are_escaped_and_truncated():
    long_label = "long " * 2000 + "end"
    labels = ["<script>alert(1)</script>", "$5 or $x^$", "_hidden", "\x1b[31m\u202ered", "企鹅 بطريق", long_label]
    column_name = '"><img src=x onerror=alert(1)> $\\frac$'
    write_csv("data.csv", **{column_name: X, "</style>": Z, "<b>y": np.resize(labels, 200)})
    page = fit_and_report("data.csv", "data.target=<b>y")
    assert "img" not in [tag for tag, _ in page.elements]
    assert "Predicting <b>y" in page.text
    for text in ("$5 or $x^$", "_hidden", "\\x1b[31m\\u202ered", "企鹅 بطريق", "$\\frac$"):
        assert text in page.sections["learned-function"]
    assert "\x1b" not in page.html
    assert "long " * 70 not in page.text.replace(page.sections["config"], "")


def test_page_size_is_bounded_for_many_classes_and_inputs():
    inputs = np.random.default_rng(0).normal(size=(1500, 300))
    np.savez("data.npz", inputs=inputs, targets=[f"c{row % 300}" for row in range(1500)])
    page = fit_and_report("data.npz", "training.epochs=2")
    assert "Most frequent confusions" in page.sections["classification"]
    assert "The 20 most important of 300 inputs" in page.sections["feature-importance"]
    assert len(page.html) < 200_000


def test_large_split_is_subsampled(monkeypatch):
    monkeypatch.setattr("nntrain.report.report_data.MAX_SAMPLE_ROWS", 25)
    write_linear_data()
    assert "25 of 40 validation rows" in fit_and_report("line.csv", "data.target=y").sections["predictions"]


@pytest.mark.parametrize(
    ("modify_file", "cause"),
    [
        pytest.param(Path.unlink, "does not exist", id="deleted"),
        pytest.param(lambda path: path.write_text(path.read_text().replace("39.1", "39.2")), "changed", id="edited"),
        pytest.param(lambda path: path.write_text("a,b\n1,2\n"), "'species'", id="replaced"),
    ],
)
def test_unavailable_data_omits_only_dependent_sections_and_gives_the_cause(modify_file, cause):
    shutil.copy(PENGUINS, "data.csv")
    fit_run("data.csv", "data.target=species")
    modify_file(Path("data.csv"))
    page = generate_report()
    assert list(page.sections) == ["diagnosis", "training", "classification", "metrics", "network", "config"]
    notice = page.html.partition('<p class="notice">')[2].partition("</p>")[0].replace("&#39;", "'")
    assert notice.startswith("The figures that require the data are omitted: ")
    assert cause in notice
    assert "to evaluate" not in notice  # the hint for `eval`


def test_stopped_run_recomputes_its_metrics():
    finished = fit_and_report(PENGUINS, "data.target=species")
    Path("run/metrics.json").unlink()
    update_json("run/run.json", status="stopped")
    page = generate_report()
    assert "The status of this run is stopped" in page.text
    assert page.tables["metrics"] == finished.tables["metrics"]
    assert page.sections["diagnosis"] == finished.sections["diagnosis"]


def test_diverged_run_shows_its_error_message():
    write_linear_data(slope=1000)
    overrides = ["data.train=line.csv", "data.target=y", "model.layers=[]", "optimizer={type: sgd, learning_rate: 1e6}"]
    result = run_cli("fit", *overrides, "--out", "run")
    assert result.exit_code == 4
    assert "training diverged" in result.err
    assert "training diverged" in generate_report().text


def test_model_file_without_run_directory_shows_only_the_network():
    fit_run(PENGUINS, "data.target=species")
    shutil.copy("run/model.h5", "standalone.h5")
    assert list(generate_report("standalone.h5").sections) == ["network"]
    assert Path("standalone-report.html").exists()


def test_diagnosis_uses_best_error_added_to_the_run_config():
    fit_run(PENGUINS, "data.target=species")
    with open("run/config.yaml", "a") as file:
        file.write("diagnosis: {best_error: 0.02}\n")
    assert ["Best possible", "", "2.0%"] in generate_report().tables["diagnosis"]


def test_output_defaults_to_run_directory_and_dash_writes_to_stdout():
    run_cli("fit", "p.yaml")
    assert run_cli("report", "p.yaml").out == "runs/p/report.html\n"
    assert run_cli("report", "p.yaml", "-o", "-").out == Path("runs/p/report.html").read_text("utf-8")


def test_output_does_not_overwrite_a_file_that_is_not_html():
    run_cli("fit", "p.yaml")
    result = run_cli("report", "p.yaml", "-o", "runs/p/model.h5")
    assert result.exit_code == 5
    assert "is not an HTML file" in result.err
    assert run_cli("eval", "p.yaml").exit_code == 0


def test_nonexistent_run_is_a_data_error():
    result = run_cli("report", "nonexistent")
    assert result.exit_code == 3
    assert "nonexistent: " in result.err


def test_sweep_page_shows_hyperparameters_best_run_and_failed_trials():
    space = "sweep.space={optimizer.learning_rate: [1e-3, 1e-2], model.layers.0.activation: [relu, tanh]}"
    assert run_cli("sweep", "p.yaml", space, "training.epochs=5", "--jobs", "1", "--out", "run").exit_code == 0
    page = generate_report()
    results = read_json("run/sweep.json")
    for text in (*results["keys"], "relu", "tanh", "0.001"):
        assert text in page.sections["hyperparameters"]
    assert page.tables["best-trials"][1][0] == str(results["best"])
    assert "classification" in page.sections
    shutil.rmtree("run/best")
    failed = [trial | {"state": "failed", "score": None, "message": "<no>"} for trial in results["trials"]]
    update_json("run/sweep.json", trials=failed, best=None)
    assert generate_report().tables["trials"][1] == ["1", "failed", "<no>"]


def test_selected_trial_is_listed_first_among_tied_scores():
    sweep = "sweep={metric: accuracy, space: {training.epochs: [2, 3]}}"
    assert run_cli("sweep", "p.yaml", sweep, "--jobs", "1", "--out", "run").exit_code == 0
    shutil.rmtree("run/best")
    tied_trials = [trial | {"score": 1.0} for trial in read_json("run/sweep.json")["trials"]]
    update_json("run/sweep.json", trials=tied_trials, best=2)
    assert [row[0] for row in generate_report().tables["best-trials"][1:]] == ["2", "1"]


@pytest.mark.parametrize(("validation_fraction", "is_out_of_fold"), [(0, True), (0.2, False)])
def test_bagged_metrics_are_labeled_out_of_fold_only_without_validation_split(validation_fraction, is_out_of_fold):
    overrides = ["model.ensemble=3", "model.bagging=true", f"data.validation={validation_fraction}"]
    page = fit_and_report(PENGUINS, "data.target=species", *overrides)
    assert ("out of fold" in page.text) == is_out_of_fold
    assert "optimistically biased" not in page.text


def test_out_of_fold_plots_are_labeled_optimistic_without_checkpoint():
    fit_run(PENGUINS, "data.target=species", "model.ensemble=3")
    Path("run/checkpoint.h5").unlink()
    assert "optimistically biased" in generate_report().sections["classification"]


def test_cross_validation_page_shows_mean_and_folds():
    results = run_cli(
        "cv", "p.yaml", "training.epochs=5", "--folds", "2", "--jobs", "1", "--out", "run", "--json"
    ).parse_json()
    page = generate_report()
    assert f"{results['mean']['accuracy']:.1%}standard error" in page.text
    assert page.tables["folds"][1] == ["rows", "", "", *(str(fold["rows"]) for fold in results["folds"])]


def test_disk_datasets_give_the_same_largest_errors(monkeypatch):
    np.savez("data.npz", inputs=np.c_[X, Z, X * Z], targets=X + Z)
    expected = fit_and_report("data.npz").tables["largest-errors"]

    def reload_splits_to_disk(model):
        splits = reload_splits(model)
        return replace(splits, train=spill_to_disk([splits.train]), validation=spill_to_disk([splits.validation]))

    monkeypatch.setattr("nntrain.report.report_data.reload_splits", reload_splits_to_disk)
    assert generate_report().tables["largest-errors"] == expected
