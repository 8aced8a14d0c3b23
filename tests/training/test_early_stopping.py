import numpy as np
import pytest

import nntrain
from nntrain.runs.history import read_history
from nntrain.training.early_stopping import EarlyStopping, get_minimized_score
from tests.networks import build_network, build_trainer, collect_history, make_dense_spec, make_random_dataset
from tests.random_tables import make_table


def test_non_finite_score_is_never_selected_as_best():
    metric = "validation_accuracy"
    early_stopping = EarlyStopping(metric, patience=2)
    for epoch, accuracy in enumerate([np.nan, 0.5, 0.4, np.inf], 1):
        assert not early_stopping.should_stop
        early_stopping.observe_score(epoch, get_minimized_score({metric: accuracy}, metric), np.array([epoch]))
    assert early_stopping.best_epoch == 2
    assert early_stopping.best_storage.tolist() == [2]
    assert early_stopping.should_stop


@pytest.mark.parametrize(("metric", "patience"), [("validation_loss", 1000), ("validation_macro_f1", 3)])
def test_best_weights_and_running_statistics_are_retained_for_either_stop_reason(metric, patience):
    net = build_network([make_dense_spec(40, batch_norm=True)])
    overfitting_trainer = build_trainer(
        net,
        make_random_dataset(),
        make_random_dataset(seed=1),
        early_stopping={"metric": metric, "patience": patience},
        training={"epochs": 40, "batch_size": 8},
    )
    rows = collect_history(overfitting_trainer)
    best_row = min(rows, key=lambda row: get_minimized_score(row, metric))
    assert overfitting_trainer.best_epoch == best_row["epoch"]
    assert best_row["epoch"] < len(rows)
    assert len(rows) == min(40, best_row["epoch"] + patience)
    net.load_state_dict(overfitting_trainer.get_best_weights())
    assert overfitting_trainer.validator()["validation_loss"] == best_row["validation_loss"]


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    "overrides",
    [
        {"training.batch_size": "full"},
        {"model.layers.0.dropout": 0.3},
        {"model.layers.0.batch_norm": True},
        {"model.layers.0.batch_norm": True, "optimizer": {"type": "lbfgs"}},
        {"data.weights": "w"},
    ],
)
def test_restored_weights_have_the_lowest_logged_train_loss(overrides):
    table = make_table(60, lambda x, noise: np.sin(2 * x[0]) + noise) | {"w": np.arange(60) % 3 + 0.5}
    config = {
        "data": {"train": table, "target": "y", "validation": 0},
        "model": {
            "layers": [{"type": "dense", "units": 4, "activation": "tanh"}],
            "output": {"type": "linear", "noise_refits": False},
        },
        "optimizer": {"type": "sgd", "learning_rate": 0.5},
        "early_stopping": {"metric": "train_loss"},
        "training": {"epochs": 10},
    }
    model = nntrain.fit(config, overrides)
    losses = read_history(model.run / "history.csv")["train_loss"]
    assert model.metrics["train"]["loss"] == pytest.approx(min(losses), rel=1e-5)
    assert model.metrics["best_epoch"] == 1 + np.argmin(losses)
