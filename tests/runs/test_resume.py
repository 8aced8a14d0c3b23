import shutil
from pathlib import Path

import pytest

import nntrain
from nntrain.config.loading import load_document
from nntrain.model.callbacks import Callback
from nntrain.model.member_trainer import MemberTrainer
from nntrain.runs.fit import FitRequest, fit_run
from tests.commands import PENGUINS, read_run_outputs, run_cli

pytestmark = pytest.mark.usefixtures("working_directory")
STATEFUL_LAYERS = "model.layers=[{type: dense, units: 16, batch_norm: true, dropout: 0.2, activation: prelu}]"


class PeriodicInterruptCallback(Callback):
    """Raises KeyboardInterrupt after every `period` steps."""

    def __init__(self, period):
        self.period = period
        self.step_count = 0
        self.has_interrupted_mid_epoch = False

    def on_step(self, trainer):
        self.step_count += 1
        if self.step_count % self.period == 0:
            self.has_interrupted_mid_epoch |= any(member.epoch_fraction for member in trainer.active_trainers)
            raise KeyboardInterrupt


def resume_interrupted_run(overrides=(), callbacks=()):
    """Start or resume the run in the directory `interrupted`."""
    fit_run(FitRequest(load_document("p.yaml", overrides), Path("interrupted"), resume=True), callbacks)


def read_run_files(directory):
    return {path: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize(
    "overrides",
    [
        [STATEFUL_LAYERS, "optimizer={type: adam, learning_rate: 0.1, schedule: cosine}", "early_stopping.patience=2"],
        [
            STATEFUL_LAYERS,
            "optimizer={type: adamw, clip_norm: 1}",
            "regularizer.weight_decay=0.1",
            "early_stopping=null",
        ],
        [STATEFUL_LAYERS, "optimizer={type: momentum, nesterov: true, schedule: {type: plateau, patience: 1}}"],
        ["optimizer=sgd", "data.target=body_mass_g", "data.task=regression", "training.sampling=with_replacement"],
        ["model={}", "model.ensemble=3"],
        ["data.target=[species, sex, body_mass_g]", "model.calibrate=true"],
    ],
    ids=["adam", "adamw", "momentum", "sgd", "automatic", "several heads"],
)
def test_repeatedly_interrupted_run_matches_uninterrupted_run(overrides, threads, monkeypatch):
    # Call on_step after every minibatch, also for an ensemble that trains on several threads.
    monkeypatch.setattr("nntrain.training.minibatch.SLICE_SECONDS", 0)
    monkeypatch.setattr("nntrain.model.scheduler.TIME_SLICE_SECONDS", 0)
    overrides = [*overrides, f"training.threads={threads}", "training.epochs=12", "training.batch_size=50"]
    nntrain.fit("p.yaml", overrides, out="uninterrupted")
    callback = PeriodicInterruptCallback(period=9)
    while not Path("interrupted/metrics.json").exists():
        try:
            resume_interrupted_run(overrides, [callback])
        except KeyboardInterrupt:
            assert nntrain.load("interrupted").evaluate(PENGUINS)["rows"] > 0
    assert callback.has_interrupted_mid_epoch
    assert read_run_outputs("interrupted") == read_run_outputs("uninterrupted")


@pytest.mark.parametrize("optimizer", ["lbfgs", "cg", "scg", "{type: lbfgs, after: adam, after_epochs: 4}"])
def test_full_batch_optimizers_resume_bit_for_bit(optimizer):
    overrides = [f"optimizer={optimizer}", "training.epochs=12", "early_stopping=null"]
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            resume_interrupted_run(overrides, [PeriodicInterruptCallback(period=3)])
    resume_interrupted_run(overrides)
    nntrain.fit("p.yaml", overrides, out="uninterrupted", resume=True)
    assert read_run_outputs("interrupted") == read_run_outputs("uninterrupted")


def test_run_with_automatic_defaults_resumes():
    arguments = ["fit", "p.yaml", "model={}", "training={}", "early_stopping.patience=3", "--json"]
    expected = run_cli(*arguments).parse_json()
    assert run_cli(*arguments, "--resume").parse_json() == expected


def test_resuming_with_more_epochs_continues_finished_run():
    overrides = ["optimizer.type=adam", "early_stopping.patience=50"]
    for epochs in (5, 12, 12):
        nntrain.fit("p.yaml", [*overrides, f"training.epochs={epochs}"], resume=True)
    nntrain.fit("p.yaml", [*overrides, "training.epochs=12"], out="uninterrupted")
    assert read_run_outputs("runs/p") == read_run_outputs("uninterrupted")


def test_defaults_derived_from_epochs_do_not_prevent_resuming_with_more_epochs():
    for epochs in (4, 40, 60):
        model = nntrain.fit("p.yaml", {"training.epochs": epochs}, resume=True)
        assert model.metrics["epochs"] > epochs // 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers.0.units=9", "override: model.layers.0.units: cannot resume: the value was 8 and is now 9"),
        ("model.layers=[]", "model.layers: cannot resume"),
        ("optimizer.type=sgd", "optimizer.type: cannot resume: the value was adam and is now sgd"),
        ("seed=1", "seed: cannot resume"),
        ("data.test=0.1", "data.test: cannot resume"),
        ("training.epochs=3", "training.epochs: cannot resume"),
        ("data.train=edited.csv", "data.train: cannot resume: the data differs from the checkpoint"),
    ],
)
def test_resume_rejects_changed_setting_and_leaves_run_unmodified(override, message):
    Path("edited.csv").write_text(PENGUINS.read_text().replace("39.1", "39.2"))
    nntrain.fit("p.yaml")
    original_files = read_run_files("runs/p")
    result = run_cli("fit", "p.yaml", override, "--resume")
    assert result.exit_code == 2
    assert message in result.err
    assert read_run_files("runs/p") == original_files


def test_checkpoint_only_resume_reproduces_outputs_after_data_path_and_core_count_change(monkeypatch):
    nntrain.fit("p.yaml")
    expected_results = read_run_outputs("runs/p")
    _, _, expected_training_block = Path("runs/p/config.yaml").read_text().partition("training:")
    for name in ("history.csv", "model.h5", "config.yaml", "metrics.json"):
        Path("runs/p", name).unlink()
    shutil.copy(PENGUINS, "moved.csv")
    monkeypatch.setattr("nntrain.config.defaults.resolve.get_core_count", lambda: 7)
    nntrain.fit("p.yaml", {"data.train": "moved.csv"}, resume=True)
    assert read_run_outputs("runs/p") == expected_results
    assert Path("runs/p/config.yaml").read_text().endswith(f"training:{expected_training_block}")


def test_resume_without_checkpoint_does_not_overwrite_model():
    nntrain.fit("p.yaml")
    Path("runs/p/checkpoint.h5").unlink()
    original_files = read_run_files("runs/p")
    result = run_cli("fit", "p.yaml", "--resume")
    assert result.exit_code == 3
    assert "checkpoint.h5 is missing; omit --resume, and use --init-from" in result.err
    assert read_run_files("runs/p") == original_files


def test_resume_uses_stored_defaults_after_defaults_change(monkeypatch):
    overrides = ["model={}", "training.epochs=3", "training.threads=1"]
    nntrain.fit("p.yaml", overrides, out="uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        resume_interrupted_run(overrides, [PeriodicInterruptCallback(period=2)])
    monkeypatch.setattr("nntrain.config.defaults.resolve.choose_table_defaults", lambda *_: {"model": {"layers": []}})
    monkeypatch.setattr("nntrain.config.defaults.data.MIN_BAGGED_ROWS", 10_000)

    result = run_cli("fit", "p.yaml", *overrides, "optimizer.learning_rate=0.5", "--out", "interrupted", "--resume")
    assert result.exit_code == 2
    assert "optimizer.type: cannot resume" in result.err
    resume_interrupted_run(overrides)
    assert read_run_outputs("interrupted") == read_run_outputs("uninterrupted")


def test_interrupt_during_first_step_leaves_resumable_checkpoint(monkeypatch):
    iter_steps = MemberTrainer.iter_steps

    def raise_interrupt(step):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(MemberTrainer, "iter_steps", lambda *arguments: map(raise_interrupt, iter_steps(*arguments)))
        with pytest.raises(KeyboardInterrupt):
            nntrain.fit("p.yaml", out="interrupted")
    assert Path("interrupted/checkpoint.h5").exists()
    resume_interrupted_run()
    nntrain.fit("p.yaml", out="uninterrupted", resume=True)
    assert read_run_outputs("interrupted") == read_run_outputs("uninterrupted")


def test_warm_start_saves_checkpoint_before_first_step():
    checkpoint_exists = []

    class CheckpointProbe(Callback):
        def on_step(self, trainer):
            checkpoint_exists.append(Path("second/checkpoint.h5").exists())

    nntrain.fit("p.yaml", out="first")
    fit_run(FitRequest(load_document("p.yaml"), Path("second"), init_from=Path("first")), [CheckpointProbe()])
    assert set(checkpoint_exists) == {True}
