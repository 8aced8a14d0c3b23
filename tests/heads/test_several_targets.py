"""Several heads in one network, and rows that lack some of their targets."""

import csv
import pickle
from copy import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from sklearn import metrics as sklearn_metrics

import nntrain
from nntrain.config.config import Config
from nntrain.config.data_splits import load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.data.disk_dataset import spill_to_disk
from nntrain.data.inference_data import read_batches
from nntrain.errors import ConfigError, DataError
from nntrain.export.model import to_onnx
from nntrain.inspection.gradient_check import check_gradients
from nntrain.io.migration import migrate_settings
from nntrain.metrics.base import flatten_metrics
from nntrain.model.fit import fit_model
from nntrain.network.passes import Objective
from nntrain.training.validation import Validator
from tests.commands import PENGUINS, ROOT, run_cli, write_csv
from tests.report.pages import fit_and_report, generate_report

pytestmark = [pytest.mark.usefixtures("working_directory"), pytest.mark.filterwarnings("error::RuntimeWarning")]

TANH = [{"type": "dense", "units": 12, "activation": "tanh"}]
MIXED = ["kind", "flag", "quiet", "noisy"]
CASES = {
    "mixed": (MIXED, {}),
    "named heads": (MIXED, {"outputs": {"flag": "softmax", "noisy": {"components": 2}}, "loss_weights": {"kind": 2.0}}),
    "numeric heads": (["quiet", "noisy"], {"outputs": {"noisy": {"components": 2}}}),
    "counts and amounts": (
        ["kind", "count", "cost", "quiet"],
        {"outputs": {"count": "negative_binomial", "cost": "gamma", "quiet": "student_t"}},
    ),
    "one type for all": (["count", "cost"], {"output": "tweedie"}),
    "two class targets": (["kind", "flag"], {}),
    "linear": (["quiet", "noisy"], {"output": "linear"}),
    "labels": (["flag", "twin"], {}),
    "gaussian mixture": (["quiet", "noisy"], {"output": "mixture"}),
    "isotropic mixture": (["quiet", "noisy"], {"output": {"covariance": "isotropic"}}),
    "bernoulli mixture": (["flag", "twin"], {"output": "mixture"}),
}


def draw_rows(row_count, seed=0, missing_fraction=0.25):
    """Return two inputs and seven targets, each of which is missing at random. `twin` nearly always equals `flag`."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-2, 2, (2, row_count))
    flag = rng.logistic(x) > 0
    targets = {
        "kind": np.array(["a", "b", "c"])[np.digitize(rng.normal(z, 0.3), [-0.7, 0.7])],
        "flag": np.where(flag, "yes", "no"),
        "twin": np.where(flag ^ (rng.random(row_count) < 0.03), "yes", "no"),
        "quiet": rng.normal(x + z, 0.1),
        "noisy": rng.normal(5000 + 300 * z, 200),
    }
    targets["count"] = rng.poisson(20 * np.exp(0.8 * x)).astype(float)
    targets["cost"] = rng.gamma(20, 50 * np.exp(0.6 * z))
    rows = {"x": x, "z": z}
    for name, values in targets.items():
        rows[name] = np.where(
            rng.random(row_count) < missing_fraction, "" if values.dtype.kind == "U" else np.nan, values
        )
    return rows


def find_observed(values):
    return values != "" if values.dtype.kind == "U" else ~np.isnan(values)


def resolve(rows, targets, model, data=None, **blocks):
    settings = {
        "data": {"train": "-", "target": targets, "inputs": ["x", "z"], **(data or {})},
        "model": {"layers": TANH, **model},
        "optimizer": {"learning_rate": 0.02},
        "training": {"epochs": 15, "dtype": "float64", "threads": 1},
    }
    config = Config.model_validate(settings | blocks)
    splits = load_splits(config, rows)
    return resolve_config(config, splits), splits


def write_rows(path, rows):
    write_csv(path, **{name: np.where(find_observed(values), values.astype(str), "") for name, values in rows.items()})


@pytest.fixture(scope="module", params=CASES)
def model(request):
    targets, settings = CASES[request.param]
    return fit_model(*resolve(draw_rows(1200), targets, settings | {"ensemble": 2, "calibrate": True}))


@pytest.mark.parametrize(("targets", "settings"), CASES.values(), ids=CASES)
def test_gradient_with_missing_targets_matches_finite_differences(targets, settings):
    config, splits = resolve(draw_rows(60), targets, settings)
    member = config.members[0]
    network = member.build_network(splits.encoder.input_spec, splits.encoder.targets, splits.train)
    checks = check_gradients(network, splits.train, member.build_loss(network, splits.train))
    assert max(check.error for check in checks) < 1e-6


@pytest.mark.parametrize(("targets", "settings"), CASES.values(), ids=CASES)
def test_validation_loss_equals_the_training_loss(targets, settings):
    config, splits = resolve(draw_rows(60), targets, settings)
    network = config.members[0].build_network(splits.encoder.input_spec, splits.encoder.targets, splits.train)
    loss = config.members[0].build_loss(network, splits.train)
    training_loss = Objective(network, splits.train, loss, 1)(network.get_parameter_vector())[0]
    assert Validator(network, splits.train, loss, (), 1).compute_loss() == pytest.approx(training_loss, rel=1e-9)


def test_each_target_is_scored_and_calibrated_on_the_rows_that_have_it(model):
    rows = draw_rows(1500, seed=1)
    metrics = model.evaluate(rows)
    columns = model.predict(rows)
    observed = {name: find_observed(rows[name]) for name in model.targets.names}
    assert metrics["rows"] == np.any(list(observed.values()), axis=0).sum()
    for name, mask in observed.items():
        actual = metrics["targets"][name]
        true = rows[name][mask]
        predicted = columns[f"{name}_prediction"][mask]
        assert actual["rows"] == mask.sum()
        if true.dtype.kind == "U":
            probabilities = np.transpose([columns[f"{name}_probability_{label}"][mask] for label in np.unique(true)])
            assert actual["accuracy"] == pytest.approx(np.mean(true == predicted))
            assert actual["log_loss"] == pytest.approx(sklearn_metrics.log_loss(true, probabilities))
            assert actual["accuracy"] > 0.65
        else:
            assert actual["rmse"] == pytest.approx(sklearn_metrics.root_mean_squared_error(true, predicted))
            assert actual["r2"] > 0.65
            shares_one_std = getattr(model.head, "isotropic", False)
            assert shares_one_std or 0.8 < actual["coverage_90"] < 0.97


def test_metrics_of_complete_rows_equal_those_of_the_joint_head(model):
    [batch] = read_batches(model.encoder, draw_rows(200, 1, missing_fraction=0), {}, with_targets=True)
    accumulator = model.head.create_accumulator(model.head.metric_names)
    accumulator.update(model.predict_distribution(batch.dataset), batch.dataset.targets)
    actual = model.compute_metrics([batch.dataset])
    for name, expected in accumulator.compute_metrics().items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-12)


def test_onnx_and_a_pickled_model_match_predict(model):
    inputs = {name: draw_rows(20, seed=2)[name] for name in ("x", "z")}
    columns = model.predict(inputs, samples=2)
    np.testing.assert_equal(pickle.loads(pickle.dumps(model)).predict(inputs, samples=2), columns)
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    values = session.run(None, {name: column[:, None] for name, column in inputs.items()})
    outputs = dict(zip([output.name for output in session.get_outputs()], values, strict=True))
    for index, (name, head) in enumerate(zip(model.targets.names, model.head.target_heads, strict=True)):
        if not head.class_labels:
            for key in ("prediction", "std"):
                actual = outputs[key][:, index] if key in outputs else outputs[f"{name}_{key}"]
                np.testing.assert_allclose(actual, columns[f"{name}_{key}"], rtol=1e-7)
        elif "probabilities" in outputs:
            np.testing.assert_allclose(outputs["probabilities"][:, index], columns[f"{name}_probability_yes"])
        else:
            expected = np.transpose([columns[f"{name}_probability_{label}"] for label in head.class_labels])
            np.testing.assert_allclose(outputs[f"{name}_probabilities"], expected)
            assert list(outputs[f"{name}_prediction"]) == list(columns[f"{name}_prediction"])


def test_samples_of_separate_heads_are_independent_and_follow_their_distributions():
    model = fit_model(*resolve(draw_rows(300), MIXED, {}))
    columns = model.predict({"x": np.zeros(3000), "z": np.zeros(3000)}, samples=1, quantiles=[0.9])
    assert "kind_q0.9" not in columns
    assert abs(np.corrcoef(columns["quiet_sample_1"], columns["noisy_sample_1"])[0, 1]) < 0.06
    assert np.mean(columns["noisy_sample_1"] < columns["noisy_q0.9"]) == pytest.approx(0.9, abs=0.02)
    assert np.mean(columns["flag_sample_1"] == "yes") == pytest.approx(columns["flag_probability_yes"][0], abs=0.03)


def test_exposure_scales_the_count_and_a_quantile_head_has_no_likelihood():
    rows = draw_rows(300) | {"years": np.linspace(0.9, 1.1, 300)}
    outputs = {"count": "poisson", "noisy": {"levels": [0.1, 0.9]}}
    model = fit_model(*resolve(rows, ["flag", "count", "noisy"], {"outputs": outputs}, {"exposure": "years"}))
    columns = model.predict({"x": [0.0, 0.0], "z": [0.0, 0.0], "years": [1.0, 3.0]})
    ratios = {
        name: columns[name][1] / columns[name][0] for name in ("count_prediction", "noisy_q0.9", "flag_probability_yes")
    }
    assert list(ratios.values()) == pytest.approx([3, 1, 1])
    metrics = model.evaluate(rows)
    assert "nll" not in metrics
    assert metrics["targets"]["noisy"]["pinball_loss"] < 60
    with pytest.raises(ConfigError, match="--samples"):
        model.predict(rows, samples=1)


def test_poisson_head_of_large_counts_does_not_dominate_the_loss():
    def fit_quiet_error(loss_weights):
        rows = draw_rows(400)
        rows["count"] = np.random.default_rng(1).poisson(np.random.default_rng(2).gamma(10, 500, 400))
        settings = {"outputs": {"count": "poisson"}, "loss_weights": loss_weights}
        model = fit_model(*resolve(rows, ["count", "quiet"], settings))
        return model.evaluate(rows)["targets"]["quiet"]["rmse"]

    assert fit_quiet_error(None) < 0.25 < fit_quiet_error({"count": 1.0})


def test_rows_on_disk_give_the_same_baseline_and_metrics(monkeypatch):
    monkeypatch.setattr("nntrain.data.disk_dataset.CHUNK_BYTES", 2000)
    config, splits = resolve(draw_rows(400), ["kind", "count"], {"outputs": {"count": "negative_binomial"}})
    on_disk = spill_to_disk(splits.train.iter_chunks())
    model = fit_model(config, replace(splits, train=on_disk))
    actual, expected = (
        flatten_metrics(
            model.compute_metrics(rows.iter_chunks())
            | {"targets": model.head.compute_baseline_metrics(rows, rows)["targets"]}
        )
        for rows in (on_disk, splits.train)
    )
    assert actual == pytest.approx(expected)


def test_numeric_heads_keep_the_metrics_and_the_ranking_of_one_joint_head():
    joint, separate = (
        fit_model(*resolve(draw_rows(100), ["count", "cost"], settings)).head
        for settings in ({}, {"outputs": {"cost": "student_t"}})
    )
    assert len(separate.independent_heads) == 2
    assert (separate.metric_names, separate.primary_metric) == (joint.metric_names, joint.primary_metric)
    assert separate.choose_error_measure({}, has_best_error=True).name == "rmse"


def test_bernoulli_mixture_learns_the_dependence_from_partly_labeled_rows():
    test_rows = draw_rows(2000, seed=1, missing_fraction=0)
    independent, mixture = (
        fit_model(*resolve(draw_rows(1000), ["flag", "twin"], {"output": output})) for output in ("sigmoid", "mixture")
    )
    assert mixture.evaluate(test_rows)["nll"] < independent.evaluate(test_rows)["nll"] - 0.3
    columns = mixture.predict(test_rows, samples=1)
    assert np.mean(columns["flag_sample_1"] == columns["twin_sample_1"]) == pytest.approx(0.97, abs=0.03)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "lbfgs", "scg", "cg"])
def test_optimizer_trains_all_heads(optimizer):
    config, splits = resolve(draw_rows(300), MIXED, {}, optimizer=optimizer, training={"epochs": 40, "threads": 1})
    metrics = fit_model(config, splits).evaluate(draw_rows(300, seed=1))["targets"]
    assert metrics["quiet"]["r2"] > 0.8
    assert metrics["kind"]["accuracy"] > 0.55


def test_tasks_are_inferred_by_target_and_can_be_overridden():
    rng = np.random.default_rng(0)
    rows = draw_rows(200) | {"bit": rng.integers(0, 2, 200), "stars": rng.integers(1, 5, 200)}
    _, splits = resolve(rows, ["bit", "stars", "quiet"], {})
    assert splits.spec.task == {"bit": "classification", "stars": "regression", "quiet": "regression"}
    data = {"task": {"stars": "classification"}, "classes": {"flag": ["yes", "no"]}}
    config, splits = resolve(rows, ["bit", "stars", "flag"], {"outputs": {"bit": "linear"}}, data)
    assert [spec.type for spec in config.model.outputs.values()] == ["linear", "softmax", "sigmoid"]
    assert splits.encoder.schema.targets[2].categories == ("yes", "no")
    assert resolve(rows, ["flag", "quiet"], {}, {"classes": ["yes", "no"]})[1].spec.task["quiet"] == "regression"


def test_splits_are_stratified_by_classes_and_missing_targets():
    rows = draw_rows(500, missing_fraction=0)
    rows["kind"] = np.where(np.arange(500) < 10, "c", "a")
    rows["quiet"][20:] = np.nan
    for seed in range(5):
        validation = resolve(rows, ["quiet", "kind"], {}, {"split": "random"}, seed=seed)[1].validation
        assert np.bincount(np.minimum(validation.row_indices // 10, 2)).tolist() == [2, 2, 96]


def test_skip_drops_partly_labeled_rows_in_training_and_evaluation():
    rows = draw_rows(200)
    config, splits = resolve(rows, ["quiet", "noisy"], {}, {"partial_targets": "skip"})
    complete_count = np.count_nonzero(~np.isnan(rows["quiet"] + rows["noisy"]))
    assert len(splits.train) + len(splits.validation) == complete_count
    model = pickle.loads(pickle.dumps(fit_model(config, splits)))
    assert model.evaluate(rows)["rows"] == complete_count
    assert model.evaluate(rows, partial_targets="keep")["rows"] > complete_count


@pytest.mark.parametrize("format_version", [1, 2])
def test_runs_of_earlier_formats_skip_partly_labeled_rows(format_version):
    rows = draw_rows(200)
    data = migrate_settings({"data": {}}, format_version)["data"]
    _, splits = resolve(rows, ["quiet", "noisy"], {}, data)
    assert len(splits.train) + len(splits.validation) == np.count_nonzero(~np.isnan(rows["quiet"] + rows["noisy"]))
    stored_model = nntrain.load(ROOT / "tests" / "fixtures" / f"format_{format_version}" / "numbers")
    assert stored_model.encoder.schema.read_options.partial_targets == "skip"


def test_threshold_applies_to_the_binary_target_only():
    model = fit_model(*resolve(draw_rows(300), MIXED, {"threshold": "f1"}))
    columns = model.predict(draw_rows(300, seed=1))
    assert model.threshold != 0.5
    assert np.array_equal(columns["flag_prediction"] == "yes", columns["flag_probability_yes"] >= model.threshold)
    assert set(columns["kind_prediction"]) == {"a", "b", "c"}


def test_monotone_constraint_holds_for_each_ordered_target():
    model = fit_model(*resolve(draw_rows(300), MIXED, {"monotone": {"x": "decreasing"}}))
    columns = model.predict({"x": np.linspace(-9, 9, 50), "z": np.zeros(50)})
    for name in ("quiet_prediction", "noisy_prediction", "flag_probability_yes"):
        assert (np.diff(columns[name]) <= 0).all()


@pytest.mark.parametrize(
    ("model_settings", "blocks", "expected"),
    [
        ({"outputs": {"mass": "linear"}}, {}, "'mass' is not a target"),
        ({"outputs": {"kind": "perceptron"}}, {}, "cannot be one of several heads"),
        ({"outputs": {"kind": "sigmoid"}}, {}, "model.outputs.kind: 'sigmoid' requires targets with 2 classes"),
        (
            {"outputs": {"kind": {"type": "softmax", "frozen": True}, "flag": {"type": "sigmoid", "frozen": False}}},
            {},
            "share one",
        ),
        ({}, {"training": {"class_weights": "balanced"}}, "require one categorical target"),
        ({}, {"regularizer": {"weight_decay": "evidence"}, "optimizer": "lbfgs"}, "'evidence' requires a linear"),
    ],
)
def test_unsupported_combination_is_a_config_error(model_settings, blocks, expected):
    with pytest.raises(ConfigError, match=expected):
        fit_model(*resolve(draw_rows(100), MIXED, model_settings, **blocks))


def test_target_without_values_and_ambiguous_label_are_data_errors():
    rows = draw_rows(100)
    with pytest.raises(DataError, match="'quiet'"):
        resolve(rows | {"quiet": np.full(100, np.nan)}, MIXED, {}, {"task": {"quiet": "regression"}})
    with pytest.raises(DataError, match="may be a class or a missing value"):
        resolve(rows | {"kind": np.resize(["EU", "NA", "AS"], 100)}, MIXED, {})


def test_penguins_use_the_rows_without_a_sex_in_every_command():
    Path("config.yaml").write_text(f"data: {{train: {PENGUINS}, target: [species, sex, body_mass_g]}}")
    fast = ["training.epochs=12", "training.threads=1", "model.ensemble=5"]
    metrics = run_cli("fit", *fast, "--out", "run", "--json").parse_json()["validation"]
    assert {name: values["rows"] for name, values in metrics["targets"].items()} == {
        "species": 344,
        "sex": 333,
        "body_mass_g": 342,
    }
    conditions = ["species.accuracy>0.95", "targets.sex.accuracy>0.8", "body_mass_g.rmse<400"]
    result = run_cli("eval", "run", "--require", *conditions)
    assert result.exit_code == 0, result.err
    assert "sex: true \\ predicted" in result.out
    assert run_cli("eval", "run", "--require", "body_mass_g.rmse<1").exit_code == 1
    assert run_cli("fit", "run/config.yaml", "--out", "again", "--json").parse_json()["validation"] == metrics
    assert "body_mass_g.rmse" in run_cli("compare", "run", "again").out
    assert run_cli("inspect", "run").exit_code == 0
    warm_start = run_cli("fit", "training.epochs=1", "model.ensemble=2", "--init-from", "run", "--out", "warm")
    assert "Starting from the weights of run\n" in warm_start.err
    page = generate_report()
    assert "333 training rows" in page.sections["classification:-sex"]
    assert "Residuals" in page.sections["predictions:-body_mass_g"]
    assert "species.accuracy" in page.sections["metrics"]
    assert "task: {species: classification, body_mass_g: regression}" in (
        run_cli("init", PENGUINS, "--target", "species", "--target", "body_mass_g").out
    )


def test_cross_validation_and_sweep_report_the_metrics_of_each_target():
    rows = draw_rows(150)
    write_rows("rows.csv", rows)
    Path("config.yaml").write_text(
        "data: {train: rows.csv, target: [kind, quiet], inputs: [x, z]}\n"
        "model: {layers: [{type: dense, units: 8}]}\n"
        "training: {epochs: 10, threads: 1}\n"
        "sweep: {metric: quiet.r2, space: {optimizer.learning_rate: [0.00001, 0.03]}}\n"
    )
    result = run_cli("cv", "--folds", 2, "--jobs", 1, "--out", "cv", "--json").parse_json()
    fold_errors = [fold["targets"]["quiet"]["rmse"] for fold in result["folds"]]
    assert result["mean"]["targets"]["quiet"]["rmse"] == pytest.approx(np.mean(fold_errors))
    for row in csv.DictReader(Path("cv/predictions.csv").read_text().splitlines()):
        assert row["kind_target"] == rows["kind"][int(row["row"]) - 1]
    assert "quiet.rmse" in generate_report("cv").sections["folds"]
    assert run_cli("sweep", "--jobs", 1, "--out", "sweep").exit_code == 0
    assert nntrain.load("sweep").metrics["validation"]["targets"]["quiet"]["r2"] > 0.5


def test_report_of_a_mixture_shows_densities_and_label_combinations():
    write_rows("rows.csv", draw_rows(200))
    common = ["data.inputs=[x, z]", "model.output=mixture"]
    page = fit_and_report("rows.csv", "data.target=[quiet, noisy]", *common)
    assert "Predictive densities" in page.sections["predictions:-quiet"]
    assert "The mode of the predictive density" in page.sections["learned-function:-noisy"]
    _, *table = fit_and_report("rows.csv", "data.target=[flag, twin]", *common).tables["label-combinations"]
    assert {tuple(row[:2]) for row in table[:2]} == {("yes", "yes"), ("no", "no")}
    assert sum(float(row[2].rstrip("%")) for row in table) == pytest.approx(100, abs=0.2)
