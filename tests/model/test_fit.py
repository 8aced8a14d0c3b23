"""`fit_model` and its callbacks."""

import numpy as np
import pytest

from nntrain.config.config import Config
from nntrain.config.data_splits import load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.errors import DivergedError
from nntrain.model.callbacks import Callback
from nntrain.model.fit import fit_model, train_networks

X = np.linspace(-1, 1, 60)
ROWS = {"x": X, "y": np.sin(3 * X) + np.random.default_rng(0).normal(0, 0.1, len(X))}


def prepare_fit(ensemble=1, **blocks):
    settings = {
        "data": {"train": "-", "target": "y"},
        "model": {"layers": [{"type": "dense", "units": 4}], "ensemble": ensemble},
        "training": {"epochs": 4, "threads": 1},
    }
    config = Config.model_validate(settings | blocks)
    splits = load_splits(config, ROWS)
    return resolve_config(config, splits), splits


class EventLog(Callback):
    def __init__(self, name, events):
        self.name = name
        self.events = events

    def on_fit_start(self, trainer):
        self.events.append((self.name, "start"))

    def on_epoch_end(self, row):
        self.events.append((self.name, row["epoch"]))

    def on_train_end(self, trainer):
        self.events.append((self.name, "end"))

    def on_exception(self, trainer, error):
        self.events.append((self.name, type(error)))


class StopAfterSteps(Callback):
    def __init__(self, step_count):
        self.remaining_steps = step_count

    def on_step(self, trainer):
        self.remaining_steps -= 1
        if not self.remaining_steps:
            raise KeyboardInterrupt


class SaveOnInterrupt(Callback):
    state = None

    def on_interrupt(self, trainer):
        trainer.pause()
        self.state = trainer.state_dict()


def test_fit_model_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fit_model(*prepare_fit(ensemble=2))
    assert len(model.members) == 2
    assert list(tmp_path.iterdir()) == []


def test_callbacks_start_in_order_and_receive_other_events_in_reverse_order():
    events = []
    fit_model(*prepare_fit(), [EventLog("outer", events), EventLog("inner", events)])
    later_events = [(name, event) for event in (1, 2, 3, 4, "end") for name in ("inner", "outer")]
    assert events == [("outer", "start"), ("inner", "start"), *later_events]


def test_only_started_callbacks_receive_the_exception():
    class FailOnStart(Callback):
        def on_fit_start(self, trainer):
            raise OSError("disk full")

    events = []
    with pytest.raises(OSError, match="disk full"):
        fit_model(*prepare_fit(), [EventLog("outer", events), FailOnStart(), EventLog("inner", events)])
    assert events == [("outer", "start"), ("outer", OSError)]


def test_failure_of_an_inner_callback_saves_no_state():
    saver = SaveOnInterrupt()
    with pytest.raises(KeyboardInterrupt):
        fit_model(*prepare_fit(), [saver, StopAfterSteps(1)])
    assert saver.state is None


def test_failing_exception_handler_does_not_skip_outer_handlers():
    class FailOnException(Callback):
        def on_exception(self, trainer, error):
            raise OSError("disk full")

    events = []
    with pytest.raises(OSError, match="disk full"):
        fit_model(*prepare_fit(), [EventLog("outer", events), FailOnException(), StopAfterSteps(1)])
    assert events[-1] == ("outer", KeyboardInterrupt)


def test_divergence_reaches_on_exception():
    events = []
    with pytest.raises(DivergedError, match="diverged"):
        fit_model(*prepare_fit(optimizer={"type": "sgd", "learning_rate": 1e12}), [EventLog("log", events)])
    assert events[-1] == ("log", DivergedError)


@pytest.mark.parametrize("step_count", [1, 5, 11])
def test_state_from_on_interrupt_resumes_to_the_same_predictions(step_count):
    config, splits = prepare_fit(ensemble=3)
    saver = SaveOnInterrupt()
    with pytest.raises(KeyboardInterrupt):
        fit_model(config, splits, [StopAfterSteps(step_count), saver])
    np.testing.assert_equal(
        fit_model(config, splits, state=saver.state).predict(ROWS), fit_model(config, splits).predict(ROWS)
    )


def test_separately_trained_networks_give_the_same_model_without_training_again():
    config, splits = prepare_fit(ensemble=3)
    trained = train_networks(config, splits, slice(0, None, 2)) | train_networks(config, splits, slice(1, 2))
    events = []
    model = fit_model(config, splits, [EventLog("log", events)], trained_networks=trained)
    assert events == [("log", "start"), ("log", "end")]
    np.testing.assert_equal(model.predict(ROWS), fit_model(config, splits).predict(ROWS))
