"""`training.time_limit`, on a fake clock that advances only with the rows that networks process."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import yaml

import nntrain
from nntrain.config.config import Config
from nntrain.config.defaults.backbone import choose_photo_size
from nntrain.config.loading import load_document
from nntrain.errors import ConfigError
from nntrain.estimators import NetworkRegressor
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.time_limit.deadline import Deadline
from nntrain.network.passes import Predictor
from nntrain.resources import setup_stopwatch
from nntrain.runs.fit import FitRequest, fit_run
from nntrain.runs.plan import plan_fit
from nntrain.training.full_batch import FullBatchMethod
from nntrain.training.minibatch import MinibatchMethod
from tests.commands import ROOT, assert_error, read_run_outputs, run_cli, write_csv
from tests.tiny_backbones import write_backbone, write_photos

pytestmark = pytest.mark.usefixtures("table_config")

ROW_COUNT = 300
STEPS_PER_SLICE = 2
WRITTEN = ["model.layers=[{type: dense, units: 8, dropout: 0.1}]"]
PORTFOLIO = [
    *WRITTEN,
    "model.ensemble=4",
    "model.portfolio={candidates: {a: {}, b: {layers: []}, c: {learning_rate: 0.02}, d: {epoch_factor: 1.5}}}",
    "optimizer.learning_rate=0.03",
]
LBFGS = ["model.layers=[{type: dense, units: 8}]", "optimizer=lbfgs", "training.batch_size=full"]
PHOTOS = ["data={train: photos}", "model={backbone: backbone, upsample: 1}", "training.batch_size=4"]


@dataclass
class FakeClock:
    now: float = 0.0
    step_seconds: float = 1.0
    row_seconds: float = 0.0  # of a prediction
    slowdown: float = 1.0  # the factor on `step_seconds` once the plan is made


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()

    def wrap_method(owner, name, wrapper):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *arguments, **options: wrapper(lambda *new: method(*new, **options), *arguments)
        )

    def run_time_slice(method, self, start, stop):
        self._steps_per_slice = STEPS_PER_SLICE
        stop = method(self, start, stop)
        clock.now += (stop - start) * clock.step_seconds
        return stop

    def run_iteration(method, *arguments):
        clock.now += clock.step_seconds
        return method(*arguments)

    def predict_rows(method, self, dataset):
        if self.network.input_spec.shape[:2] != (1, 1):  # the layers after a backbone take no time
            clock.now += len(dataset) * clock.row_seconds
        return method(self, dataset)

    def start_fit(method, *arguments):
        clock.step_seconds *= clock.slowdown
        clock.slowdown = 1.0
        return method(*arguments)

    wrap_method(MinibatchMethod, "_run_time_slice", run_time_slice)
    wrap_method(FullBatchMethod, "run_epoch", run_iteration)
    wrap_method(Predictor, "__call__", predict_rows)
    wrap_method(EnsembleTrainer, "__init__", start_fit)
    monkeypatch.setattr("nntrain.model.time_limit.deadline.read_clock", lambda: clock.now)
    monkeypatch.setattr("nntrain.model.time_limit.deadline.monotonic", lambda: 0.0)
    for module in ("api", "estimators.base"):
        monkeypatch.setattr(f"nntrain.{module}.monotonic", lambda: 0.0)
    monkeypatch.setattr("nntrain.model.scheduler.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def table_config(working_directory):
    a, b, noise = np.random.default_rng(0).normal(size=(3, ROW_COUNT))
    write_csv("table.csv", a=a, b=b, y=a * b + a + 0.1 * noise)
    Path("c.yaml").write_text("data: {train: table.csv, target: y}\ntraining: {threads: 1, batch_size: 32}\n")


@pytest.fixture
def photos(table_config):
    write_photos("photos")
    write_backbone("backbone")


def fit_with_limit(clock, limit, overrides, **options):
    """Assert that the fit ends in time, and return its config.yaml."""
    start = clock.now
    nntrain.fit("c.yaml", [*overrides, f"training.time_limit={limit}"], out="run", **options)
    assert clock.now - start <= 1.1 * limit
    return yaml.safe_load(Path("run/config.yaml").read_text())


def assert_config_repeats_run(clock, run="run"):
    clock.step_seconds *= 100
    nntrain.fit(f"{run}/config.yaml", out="repeated")
    assert read_run_outputs("repeated") == read_run_outputs(run)
    assert Path("repeated/config.yaml").read_text() == Path(run, "config.yaml").read_text()


def test_schedule_of_written_architecture_grows_with_the_limit(clock):
    overrides = [*WRITTEN, "early_stopping.patience=1000"]
    short = fit_with_limit(clock, 100, overrides)
    clock.now = 0
    long = fit_with_limit(clock, 400, overrides)
    assert clock.now > 0.8 * 400
    assert long["training"]["epochs"] > 4 * short["training"]["epochs"]
    assert long["model"] == short["model"]
    assert long["early_stopping"]["patience"] == 1000
    assert not {"time_limit", "cutoffs"} & set(long["training"])
    assert_config_repeats_run(clock)


def test_written_epochs_that_end_in_time_give_the_model_of_a_fit_without_a_limit(clock):
    fit_with_limit(clock, 1000, [*WRITTEN, "training.epochs=5"])
    nntrain.fit("c.yaml", [*WRITTEN, "training.epochs=5"], out="unlimited")
    assert read_run_outputs("run") == read_run_outputs("unlimited")


def test_default_ensemble_has_fewer_members_for_a_short_limit_and_more_for_a_long_one(clock):
    overrides = ["training.epochs=2"]
    assert fit_with_limit(clock, 50, overrides)["model"]["ensemble"] == 2
    assert fit_with_limit(clock, 200, overrides)["model"]["ensemble"] == 10


def test_default_portfolio_grows_with_the_limit(clock, monkeypatch):
    monkeypatch.setattr("nntrain.config.defaults.portfolio.MIN_ROWS", ROW_COUNT)

    def plan_model(limit):
        return plan_fit(load_document("c.yaml", [f"training.time_limit={limit}"]).validate(Config)).config.model

    clock.step_seconds = 0.1
    assert plan_model(50).portfolio is None
    short, long = plan_model(500), plan_model(50_000)
    assert len(long.portfolio.candidates) > len(short.portfolio.candidates)
    assert long.ensemble > short.ensemble


@pytest.mark.parametrize(
    "overrides",
    [
        WRITTEN,
        [*WRITTEN, "training.batch_size=1"],
        [*WRITTEN, "model.ensemble=3", "model.restarts=2"],
        [*WRITTEN, "model.refit=true"],
        [*WRITTEN, "data.validation=0"],
        [*PORTFOLIO, "model.refit=true"],
        LBFGS,
        [*LBFGS[:1], "optimizer={type: lbfgs, after: adam, after_epochs: 50}"],
    ],
    ids=["network", "first epoch", "restarts", "refit", "noise fits", "portfolio", "lbfgs", "two optimizers"],
)
def test_guard_ends_a_slow_fit_in_time_and_its_config_repeats_the_run(clock, overrides):
    clock.step_seconds = 0.5
    clock.slowdown = 4 if "optimizer=lbfgs" not in overrides else 20
    settings = fit_with_limit(clock, 300, overrides)
    assert settings["training"]["cutoffs"]["networks"]
    assert nntrain.load("run").metrics["ending"] == "the time limit was reached"
    assert_config_repeats_run(clock)


def test_cutoff_ends_an_epoch_after_its_steps(clock):
    cutoffs = "training.cutoffs.networks=[{member: 1, epochs: 2, steps: 11}]"
    model = nntrain.fit("c.yaml", [*WRITTEN, cutoffs], out="run")
    assert clock.now == 11
    assert model.metrics["epochs"] == 2


def test_portfolio_selects_fewer_candidates_after_a_slow_screening(clock):
    overrides = [*PORTFOLIO, "training.epochs=6", "model.portfolio.candidates={a: {}, b: {}, c: {}, d: {}}"]
    fit_with_limit(clock, 1000, overrides)
    assert len({member.candidate for member in nntrain.load("run").members}) > 1
    clock.slowdown = 2.4
    assert fit_with_limit(clock, 1000, overrides)["training"]["cutoffs"]["max_selected"] == 1
    assert len({member.candidate for member in nntrain.load("run").members}) == 1
    assert_config_repeats_run(clock)


@pytest.mark.usefixtures("photos")
def test_backbone_is_frozen_for_a_short_limit_and_fine_tuned_for_a_long_one(clock):
    clock.row_seconds = 0.02
    clock.step_seconds = 0.3
    assert fit_with_limit(clock, 4, PHOTOS)["model"]["fine_tune"] is False
    settings = fit_with_limit(clock, 45, PHOTOS)
    assert settings["model"]["fine_tune"] is True
    assert settings["training"]["epochs"] > 11


@pytest.mark.usefixtures("photos")
def test_config_repeats_fine_tuning_that_was_cut_off(clock):
    clock.slowdown = 3
    assert fit_with_limit(clock, 60, PHOTOS)["training"]["cutoffs"]["networks"]
    assert_config_repeats_run(clock)


@pytest.mark.parametrize("kill_time", [100, 290])
def test_killed_run_resumes_its_plan_and_its_cutoffs(clock, kill_time):
    class KillCallback(Callback):
        def on_step(self, trainer):
            if clock.now >= kill_time:
                raise KeyboardInterrupt

    clock.slowdown = 2
    overrides = [*PORTFOLIO, "training.time_limit=300"]
    with pytest.raises(KeyboardInterrupt):
        fit_run(FitRequest(load_document("c.yaml", overrides), Path("run")), [KillCallback()])
    planned_epochs = yaml.safe_load(Path("run/config.yaml").read_text())["training"]["epochs"]
    assert fit_with_limit(clock, 3000, PORTFOLIO, resume=True)["training"]["epochs"] == planned_epochs
    assert_config_repeats_run(clock)


def test_resume_rejects_more_epochs_after_a_cutoff(clock):
    fit_with_limit(clock, 20, [*WRITTEN, "training.epochs=10"])
    result = run_cli("fit", "c.yaml", *WRITTEN, "training.epochs=20", "--out", "run", "--resume")
    assert_error(result, 2, "cannot add epochs to a run that a time limit stopped")


def test_limit_that_expires_while_reading_does_not_wait_for_the_reader(clock, monkeypatch):
    is_released = Event()

    def read_slowly(*arguments):
        clock.now += 6
        is_released.wait()

    monkeypatch.setattr("nntrain.runs.timed_plan.load_splits", read_slowly)
    result = run_cli("fit", "c.yaml", "training.time_limit=5", "--out", "run")
    is_released.set()
    assert_error(result, 2, "training.time_limit: the limit of 5 s expired before the data was read")
    assert not Path("run").exists()


def test_limit_below_the_smallest_fit_names_a_limit_that_is_sufficient(clock):
    clock.row_seconds = 0.1
    with pytest.raises(ConfigError, match="50 s is too short") as error:
        fit_with_limit(clock, 50, WRITTEN)
    fit_with_limit(clock, int(error.value.hint.split()[5].rstrip(",")), WRITTEN)


def test_train_metrics_use_a_sample_if_all_rows_would_take_too_long(clock, monkeypatch):
    monkeypatch.setattr("nntrain.model.time_limit.planner.SCORED_ROW_COUNTS", (220, 40))
    clock.row_seconds = 0.1
    assert fit_with_limit(clock, 150, WRITTEN)["training"]["cutoffs"]["scored_rows"] == 40
    assert nntrain.load("run").metrics["train"]["rows"] == 40
    assert_config_repeats_run(clock)


@pytest.mark.parametrize(("limit", "side"), [(None, 224), (120, 224), (5, 96), (10, 160)])
def test_default_size_of_photos_is_smaller_for_a_short_limit(limit, side):
    settings = {"data": {"train": "-"}, "model": {"backbone": "name"}, "training": {"time_limit": limit, "threads": 2}}
    assert choose_photo_size(Config.model_validate(settings), 500, 500, image_count=1000) == (side, side)


def test_compilation_does_not_count_toward_the_limit(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("nntrain.model.time_limit.deadline.monotonic", lambda: now[0])
    monkeypatch.setattr("nntrain.resources.monotonic", lambda: now[0])
    deadline = Deadline(10, start_time=-1)
    with setup_stopwatch.measure():
        now[0] += 30
        assert deadline.remaining_seconds == pytest.approx(9)
    now[0] += 2
    assert deadline.remaining_seconds == pytest.approx(7)


def test_estimator_keeps_its_limit_and_its_config_repeats_the_model(clock):
    features = np.random.default_rng(0).normal(size=(200, 2))
    config = {"model": {"layers": [{"type": "dense", "units": 8}]}, "training": {"threads": 1}}
    clock.slowdown = 3
    estimator = NetworkRegressor(time_limit=100, random_state=0, config=config).fit(features, features.prod(1))
    assert 80 < clock.now <= 110
    repeated = NetworkRegressor(config=estimator.config_).fit(features, features.prod(1))
    np.testing.assert_array_equal(repeated.predict(features), estimator.predict(features))


def test_limit_applies_to_each_fold(clock):
    result = run_cli("cv", "c.yaml", *WRITTEN, "training.time_limit=100", "--folds", "2", "--jobs", "1")
    assert result.exit_code == 0
    assert 150 < clock.now <= 220


def test_limit_applies_to_each_trial_and_the_best_config_repeats_its_run(clock):
    clock.slowdown = 2
    space = "sweep={space: {optimizer.learning_rate: [0.02, 0.00001]}}"
    result = run_cli("sweep", "c.yaml", *WRITTEN, space, "training.time_limit=100", "--jobs", "1", "--out", "sweep")
    assert result.exit_code == 0
    assert 150 < clock.now <= 220
    assert_config_repeats_run(clock, "sweep/best")


@pytest.mark.parametrize("jobs", [1, 2])
def test_jobs_give_the_run_of_a_local_fit(jobs):
    overrides = [*PORTFOLIO, "model.refit=true", "training.epochs=3"]
    assert run_cli("fit", "c.yaml", *overrides, "--out", "local").exit_code == 0
    assert run_cli("fit", "c.yaml", *overrides, "--out", "run", "--jobs", jobs).exit_code == 0
    assert read_run_outputs("run") == read_run_outputs("local")


def test_jobs_share_the_limit_and_return_their_cutoffs(clock):
    clock.slowdown = 3
    assert run_cli("fit", "c.yaml", *PORTFOLIO, "training.time_limit=600", "--out", "run", "--jobs", 1).exit_code == 0
    assert clock.now <= 660
    assert "cutoffs" in Path("run/config.yaml").read_text()
    assert_config_repeats_run(clock)


def test_fit_without_a_limit_imports_no_module_for_it():
    script = (
        "import sys, nntrain; nntrain.fit('c.yaml', ['model.layers=[]'], out='run');"
        "print([name for name in sys.modules if any(map(name.__contains__, ('time_limit', 'timed', 'cutoffs')))])"
    )
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); {script}"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"
