"""Fits with a tiny backbone, through every command."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nntrain
from nntrain.config.config import Config
from nntrain.config.loading import load_document
from nntrain.inspection.diagnosis import _choose_recommender_class
from nntrain.model.callbacks import Callback
from nntrain.network.features import FeatureExtractor
from nntrain.network.passes import Predictor
from nntrain.runs.fit import FitRequest, fit_run
from tests.commands import assert_error, read_run_outputs, run_cli, write_csv
from tests.tiny_backbones import make_tensors, write_backbone, write_photos

pytestmark = pytest.mark.usefixtures("photo_config")
FINE_TUNED = ["training.epochs=3"]
FROZEN = ["model.fine_tune=false"]
HIDDEN_LAYER = ["model.layers=[{type: dense, units: 5, dropout: 0.1}]", "training.epochs=3"]
FIRST_WEIGHT = "backbone.layers.0.weight"
parametrize_mode = pytest.mark.parametrize("mode", [FINE_TUNED, FROZEN], ids=["fine-tuned", "frozen"])


@pytest.fixture
def photo_config(working_directory):
    write_photos("photos")
    write_backbone("backbone")
    Path("c.yaml").write_text("data: {train: photos}\nmodel: {backbone: backbone, upsample: 1}\n")


@pytest.fixture
def default_backbone(photo_config, monkeypatch):
    monkeypatch.setattr("nntrain.config.defaults.backbone.DEFAULT_BACKBONE", str(Path("backbone").absolute()))
    monkeypatch.setattr("nntrain.config.defaults.backbone._is_default_available", lambda: True)


def get_weights(model):
    return model.primary_member.network.state_dict()


def resolve_settings(*arguments):
    return run_cli("fit", "--dry-run", "--json", *arguments).parse_json()["config"]


@parametrize_mode
def test_model_predicts_without_the_backbone_files(mode):
    fitted = nntrain.fit("c.yaml", mode, out="run")
    shutil.rmtree("backbone")
    model = nntrain.load("run")
    assert model.evaluate("photos")["accuracy"] == 1
    assert model.calibration is not None
    batch = model.predict("photos")
    np.testing.assert_allclose(batch["probability_red"], fitted.predict("photos")["probability_red"], atol=1e-6)
    single = model.predict(Path("photos", batch["file"][20]))
    assert single["probability_green"][0] == pytest.approx(batch["probability_green"][20], abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "is_changed"), [(FINE_TUNED, True), (["training.epochs=1"], False), ([*FROZEN, *HIDDEN_LAYER], False)]
)
def test_only_fine_tuning_after_the_first_epoch_changes_the_backbone(overrides, is_changed):
    weights = get_weights(nntrain.fit("c.yaml", [*overrides, "early_stopping=null"], out="run"))
    pretrained = make_tensors("mobilenetv4_conv_small")
    assert (weights[FIRST_WEIGHT] != pretrained["conv_stem.weight"]).any() == is_changed
    assert np.array_equal(weights["backbone.layers.0.variance"], pretrained["bn1.running_var"])


def test_harmful_fine_tuning_is_discarded():
    model = nntrain.fit("c.yaml", ["training.epochs=2", "optimizer.learning_rate=0.3"], out="run")
    assert model.metrics["best_epoch"] == 1
    assert np.array_equal(get_weights(model)[FIRST_WEIGHT], make_tensors("mobilenetv4_conv_small")["conv_stem.weight"])


def test_frozen_fit_computes_the_features_of_each_image_once(monkeypatch):
    row_counts = []
    predict = Predictor.__call__

    def count_rows(predictor, dataset):
        if predictor.network.is_spatial:
            row_counts.append(len(dataset))
        return predict(predictor, dataset)

    monkeypatch.setattr(Predictor, "__call__", count_rows)
    monkeypatch.setattr(FeatureExtractor, "_caches", {})
    nntrain.fit("c.yaml", [*FROZEN, *HIDDEN_LAYER, "model.ensemble=2", "training.threads=1"], out="run")
    assert 42 <= sum(row_counts) <= 45  # a batch of one image is not cached


@parametrize_mode
def test_resolved_config_repeats_the_run(mode):
    nntrain.fit("c.yaml", mode, out="first")
    nntrain.fit("first/config.yaml", out="second")
    assert read_run_outputs("first") == read_run_outputs("second")


class InterruptCallback(Callback):
    """Raises KeyboardInterrupt after `step_count` steps."""

    def __init__(self, step_count):
        self.remaining_count = step_count

    def on_step(self, trainer):
        self.remaining_count -= 1
        if self.remaining_count == 0:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("overrides", "init_from"),
    [([*FINE_TUNED, "early_stopping=null"], None), (FROZEN, None), ([*FROZEN, *HIDDEN_LAYER], Path("source"))],
    ids=["fine-tuned", "frozen", "frozen warm start"],
)
def test_interrupted_run_matches_uninterrupted_run(overrides, init_from, monkeypatch):
    monkeypatch.setattr("nntrain.training.minibatch.SLICE_SECONDS", 0)
    if init_from:
        nntrain.fit("c.yaml", [*HIDDEN_LAYER, "early_stopping=null"], out=init_from)
    fit_run(FitRequest(load_document("c.yaml", overrides), Path("uninterrupted"), init_from=init_from))
    step_count = 0
    while not Path("interrupted/metrics.json").exists():
        step_count += 1
        request = FitRequest(load_document("c.yaml", overrides), Path("interrupted"), True, init_from)
        try:
            fit_run(request, [InterruptCallback(step_count)])
        except KeyboardInterrupt:
            continue
    assert step_count > 3
    assert read_run_outputs("interrupted") == read_run_outputs("uninterrupted")


def test_resume_rejects_other_pretrained_weights():
    nntrain.fit("c.yaml", FROZEN, out="run")
    write_backbone("backbone", tensors=make_tensors("mobilenetv4_conv_small", seed=1))
    assert_error(run_cli("fit", "c.yaml", *FROZEN, "--out", "run", "--resume"), 2, "SHA-256 mismatch")


def test_warm_start_keeps_the_fine_tuned_backbone():
    source = nntrain.fit("c.yaml", [*FINE_TUNED, "early_stopping=null"], out="source")
    assert run_cli("fit", "data.train=photos", *FROZEN, "--init-from", "source", "--out", "run").exit_code == 0
    assert np.array_equal(get_weights(nntrain.load("run"))[FIRST_WEIGHT], get_weights(source)[FIRST_WEIGHT])


@parametrize_mode
def test_cv_report_inspect_and_gradcheck_work(mode):
    assert run_cli("cv", "c.yaml", *mode, "--folds", 2, "--jobs", 1, "--json").parse_json()["mean"]["accuracy"] > 0.9
    nntrain.fit("c.yaml", mode, out="run")
    for arguments in (["report", "run"], ["inspect", "run"], ["gradcheck", "c.yaml", *mode]):
        result = run_cli(*arguments)
        assert result.exit_code == 0, result.err
    assert "mobilenetv4_conv_small" in Path("run/report.html").read_text()


@pytest.mark.parametrize("output", ["linear", "gamma"])
@pytest.mark.parametrize("has_column", [False, True], ids=["image", "image and column"])
def test_numeric_target_is_learned_from_an_image_column(has_column, output):
    rng = np.random.default_rng(0)
    brightness = rng.uniform(50, 200, 160)
    x = rng.uniform(-1, 1, 160)
    names = [f"{index}.png" for index in range(160)]
    for name, level in zip(names, brightness, strict=True):
        Image.fromarray(rng.normal(level, 5, (16, 16, 3)).astype(np.uint8)).save(name)
    columns = {"x": x, "y": brightness + 100 * x**2} if has_column else {"y": brightness}
    write_csv("t.csv", photo=names, **columns)
    model = nntrain.fit("c.yaml", ["data={train: t.csv, target: y}", f"model.output={output}", *FROZEN], out="run")
    assert model.metrics["validation"]["r2"] > 0.8


@pytest.mark.usefixtures("default_backbone")
@pytest.mark.parametrize(
    ("side", "mode", "expected"),
    [(150, "RGB", ([288, 288], 1)), (32, "RGB", ([32, 32], 4)), (64, "L", ([64, 64], 2)), (28, "L", ([28, 28], None))],
)
def test_default_uses_a_backbone_except_for_small_grayscale_images(side, mode, expected):
    write_photos("other", count_per_class=3, side=side, mode=mode)
    settings = resolve_settings("data.train=other")
    assert (settings["data"]["size"], settings["model"].get("upsample")) == expected


@pytest.mark.usefixtures("default_backbone")
@pytest.mark.parametrize(("channel_count", "has_backbone"), [(3, True), (1, False)])
def test_default_uses_a_backbone_for_floating_point_color_images(channel_count, has_backbone):
    np.savez("d.npz", inputs=np.random.default_rng(0).random((12, 64, 64, channel_count)), targets=np.arange(12) % 2)
    assert ("upsample" in resolve_settings("data.train=d.npz")["model"]) == has_backbone


@pytest.mark.parametrize("validation", ["0.2", "validation.csv"])
@pytest.mark.parametrize("is_copy", [True, False], ids=["copies", "groups"])
def test_repeated_images_with_random_labels_do_not_make_the_head_confident(is_copy, validation):
    rng = np.random.default_rng(0)
    subjects = np.arange(120) // 3
    pixels = rng.integers(0, 200, (40, 4, 4, 3), np.uint8)[subjects].repeat(8, 1).repeat(8, 2)
    if not is_copy:
        pixels += rng.integers(0, 3, pixels.shape, np.uint8)
    names = [f"{index}.png" for index in range(120)]
    for name, image in zip(names, pixels, strict=True):
        Image.fromarray(image).save(name)
    labels = np.array(["a", "b"])[subjects % 2]
    write_csv("t.csv", photo=names[:105], y=labels[:105], subject=subjects[:105])
    write_csv("validation.csv", photo=names[105:], y=labels[105:], subject=subjects[105:])
    role = "ignore: [subject]" if is_copy else "group: subject"
    data = f"data={{train: t.csv, target: y, validation: {validation}, {role}}}"
    model = nntrain.fit("c.yaml", [data, "model.layers=[]", "model.refit=true", *FROZEN], out="run")
    assert model.metrics["train"]["log_loss"] > 0.2


@pytest.mark.usefixtures("default_backbone")
@pytest.mark.parametrize(
    "setting", ["model.backbone=none", "model.backbone=false", "model.layers=[]", "optimizer=lbfgs"]
)
def test_large_images_stay_small_without_a_backbone(setting):
    write_photos("other", count_per_class=3, side=150)
    settings = resolve_settings("data.train=other", setting)
    assert settings["data"]["size"] == [64, 64]
    assert "fine_tune" not in settings["model"]


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "momentum"])
def test_named_optimizer_keeps_the_learning_rates_of_fine_tuning(optimizer):
    actual = resolve_settings("c.yaml", f"optimizer={optimizer}")["optimizer"]
    expected = resolve_settings("c.yaml")["optimizer"]
    assert (actual["learning_rate"], actual["rate_factors"]) == (expected["learning_rate"], expected["rate_factors"])


def test_full_batch_optimizer_freezes_the_backbone():
    model = nntrain.fit("c.yaml", ["optimizer=lbfgs", *HIDDEN_LAYER[1:]], out="run")
    assert model.spec.fine_tune is False


@pytest.mark.parametrize("layers", [[], ["model.layers=[]"]])
def test_evidence_with_a_backbone_is_a_config_error(layers):
    result = run_cli("fit", "c.yaml", *FROZEN, *layers, "regularizer.weight_decay=evidence")
    assert_error(result, 2, "'evidence' does not support a backbone")


def test_feature_cache_distinguishes_the_taps_of_upsampled_images():
    overrides = [*FROZEN, "model.upsample=2"]
    nntrain.fit("c.yaml", [*overrides, "model.intermediate_features=0"], out="run")
    assert nntrain.fit("c.yaml", overrides, out="run").metrics["train"]["accuracy"] > 0.9


def test_resume_accepts_a_moved_backbone_directory():
    nntrain.fit("c.yaml", FINE_TUNED, out="run")
    Path("backbone").rename("moved")
    model = nntrain.fit("c.yaml", ["model.backbone=moved", "training.epochs=4"], out="run", resume=True)
    assert model.metrics["epochs"] == 4


@pytest.mark.parametrize(
    "overrides",
    [FROZEN, FINE_TUNED, ["model={layers: [{type: global_average_pool}, {type: dense, units: 8}]}"]],
    ids=["frozen", "fine-tuned", "implicit columns layer"],
)
def test_text_beside_an_image_reaches_the_dense_layer(overrides):
    rng = np.random.default_rng(0)
    labels = rng.choice(["fresh", "wilted"], 168)
    words = ["a", "the", "some", "from", "shop", "garden", "today", "with", "leaves", "sold", "tall", "short"]
    notes = [" ".join(rng.permutation([label, *rng.choice(words, 6)])) for label in labels]
    write_csv("t.csv", photo=4 * sorted(Path("photos").glob("*/*.png")), note=notes, y=labels)
    model = nntrain.fit("c.yaml", ["data={train: t.csv, target: y, columns: {note: text}}", *overrides], out="run")
    assert model.metrics["validation"]["roc_auc"] > 0.9


@pytest.mark.parametrize("mode", [FINE_TUNED, FROZEN, ["training.epochs=1"]])
def test_recommendations_keep_the_backbone_and_its_learning_rate(mode):
    config = Config.model_validate(resolve_settings("c.yaml", *mode))
    flags = {"is_unstable": False, "is_still_decreasing": False, "has_degraded": False}
    recommender = _choose_recommender_class(config)(config, 34, (32, 32, 3), True, **flags)
    Path("resolved.yaml").write_text(run_cli("fit", "--dry-run", "c.yaml", *mode).out)
    recommendations = [*recommender.iter_bias_recommendations(), *recommender.iter_variance_recommendations()]
    commands = {recommendation.words for recommendation in recommendations if recommendation.command}
    assert commands
    for words in commands:
        settings = resolve_settings("resolved.yaml", *words)
        assert settings["model"]["fine_tune"]
        assert settings["model"]["layers"] == []
        assert settings["training"]["epochs"] > 3
        assert settings["optimizer"]["learning_rate"] == config.optimizer.learning_rate
        assert settings["optimizer"]["rate_factors"]


def test_gradcheck_of_a_costly_backbone_checks_some_of_its_arrays(monkeypatch):
    monkeypatch.setattr("nntrain.inspection.gradient_check.MAC_BUDGET", 1)
    names = [array["name"] for array in run_cli("gradcheck", "c.yaml", "--json").parse_json()["arrays"]]
    assert len(names) == 6
    assert {FIRST_WEIGHT, "output.weight", "output.bias"} < set(names)


def test_init_lists_the_columns_beside_an_image_and_reports_no_size(caplog):
    write_photos("large", count_per_class=3, side=150)
    write_csv("t.csv", photo=sorted(Path("large").glob("*/*.png")), rooms=np.arange(9) % 4, y=np.sqrt(np.arange(9)))
    result = run_cli("init", "t.csv", "--target", "y")
    assert "rooms" in result.out
    assert "resizing" not in result.err + caplog.text


def test_features_beside_columns_have_the_variance_of_one_column():
    paths = sorted(Path("photos").glob("*/*.png"))
    write_csv("t.csv", photo=paths, x=np.sin(np.arange(42)), y=np.cos(np.arange(42)))
    overrides = ["data={train: t.csv, target: y, validation: 0}", *FROZEN, "training.epochs=1", "early_stopping=null"]
    mixed = get_weights(nntrain.fit("c.yaml", overrides, out="run"))["features.variance"]
    image_overrides = [*overrides, "data.inputs=[photo]", "model.intermediate_features=0"]
    image_only = get_weights(nntrain.fit("c.yaml", image_overrides, out="run"))["features.variance"]
    np.testing.assert_allclose(mixed, len(mixed) * image_only, rtol=1e-4)


def test_report_shows_the_filters_and_feature_maps_of_the_pretrained_layers():
    nntrain.fit("c.yaml", [*FROZEN, "model.upsample=2"], out="run")
    assert run_cli("report", "run").exit_code == 0
    page = Path("run/report.html").read_text()
    assert "All 4, each scaled" in page  # the filters of the stem, and not the 3 of the input adapter
    assert "Feature maps of backbone.layers.0" in page
