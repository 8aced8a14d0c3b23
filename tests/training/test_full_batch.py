"""Training networks with full-batch optimizers, alone and as a second stage."""

from dataclasses import dataclass

import numpy as np
import pytest
from pydantic import ValidationError

from nntrain.dataset import ArrayDataset, InputSpec
from nntrain.errors import ConfigError
from nntrain.heads.targets import NumericTargets
from nntrain.io.archive import load_archive, save_archive
from nntrain.network.passes import Objective, Predictor
from nntrain.optimizers.full_batch import StopReason
from nntrain.training.trainer import Trainer
from tests.networks import (
    CLASS_TARGETS,
    IMAGE_INPUT,
    TABULAR_INPUT,
    build_initialized_trainer,
    build_network,
    collect_history,
    make_conv_spec,
    make_dataset,
    make_dense_spec,
    make_random_dataset,
)

ADAM_THEN_LBFGS = {"type": "lbfgs", "after": {"type": "adam", "schedule": "cosine"}, "after_epochs": 6}
TANH_MODEL = {"layers": [make_dense_spec(activation="tanh")]}
SCALAR_TARGET = NumericTargets(("y",), np.zeros(1), np.ones(1))


@dataclass
class ChunkedDataset:
    """Yields `dataset` in three chunks, like a dataset that is streamed from disk."""

    dataset: ArrayDataset

    def __len__(self):
        return len(self.dataset)

    def iter_chunks(self, rng=None):
        for indices in np.array_split(np.arange(len(self)), 3):
            yield from self.dataset.take(indices).iter_chunks(rng)


parametrize_storage = pytest.mark.parametrize(
    "wrap_dataset", [lambda dataset: dataset, ChunkedDataset], ids=["in memory", "chunked"]
)


@pytest.mark.parametrize("optimizer", ["lbfgs", "cg", "scg"])
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-7)])
@parametrize_storage
def test_linear_model_converges_to_ridge_regression_solution(optimizer, weight_decay, dtype, tolerance, wrap_dataset):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(150, 6)) + rng.normal(size=(150, 1))
    targets = inputs @ rng.normal(size=6) / 3 + 0.5 + rng.normal(size=150)
    design = np.column_stack([inputs, np.ones(150)])
    penalty_matrix = 150 * weight_decay * np.diag([1, 1, 1, 1, 1, 1, 0])  # the bias is not penalized
    solution = np.linalg.solve(design.T @ design + penalty_matrix, design.T @ targets)
    ridge_trainer = build_initialized_trainer(
        InputSpec((6,)),
        SCALAR_TARGET,
        wrap_dataset(make_dataset(inputs, targets)),
        model={"layers": []},
        optimizer=optimizer,
        regularizer={"weight_decay": weight_decay},
        training={"epochs": 500, "dtype": dtype},
    )
    expected_loss = np.mean((design @ solution - targets) ** 2) / 2
    assert collect_history(ridge_trainer)[-1]["train_loss"] == pytest.approx(expected_loss, rel=1e-5)
    np.testing.assert_allclose(ridge_trainer.network.get_parameter_vector(), solution, atol=tolerance)
    assert ridge_trainer.stop_reason in list(StopReason)


@pytest.mark.parametrize("optimizer", ["lbfgs", "cg", "scg", ADAM_THEN_LBFGS])
@pytest.mark.parametrize("checkpoint_epoch", [0, 3, 6, 14])
def test_resuming_from_checkpoint_is_bit_identical(optimizer, checkpoint_epoch, tmp_path):
    def create_trainer() -> Trainer:
        return build_initialized_trainer(
            TABULAR_INPUT,
            CLASS_TARGETS,
            make_random_dataset(row_count=80),
            make_random_dataset(seed=1),
            model={"layers": [make_dense_spec(batch_norm=True)]},
            optimizer=optimizer,
            early_stopping={"metric": "validation_loss", "patience": 15},
            training={"epochs": 20},
        )

    uninterrupted = create_trainer()
    expected_rows = collect_history(uninterrupted)
    interrupted = create_trainer()
    interrupted.max_epochs = checkpoint_epoch
    rows_before_checkpoint = collect_history(interrupted)
    save_archive(tmp_path / "checkpoint.h5", "checkpoint", interrupted.state_dict())
    resumed = create_trainer()
    resumed.load_state_dict(load_archive(tmp_path / "checkpoint.h5", "checkpoint"))
    assert rows_before_checkpoint + collect_history(resumed) == expected_rows
    np.testing.assert_equal(resumed.state_dict(), uninterrupted.state_dict())


def test_interrupted_line_search_restores_last_accepted_weights(monkeypatch):
    inputs, targets = np.random.default_rng(0).normal(size=(20, 2)).T
    lbfgs_trainer: Trainer = build_initialized_trainer(
        InputSpec((1,)),
        SCALAR_TARGET,
        make_dataset(inputs, targets),
        model={"layers": []},
        optimizer="lbfgs",
        training={"epochs": 5},
    )
    events = lbfgs_trainer.run_epochs()
    next(events)
    accepted_weights = lbfgs_trainer.network.get_parameter_vector()

    def raise_interrupt(objective, weights):
        objective.network.set_parameter_vector(weights + 1)
        raise KeyboardInterrupt("during the line search")

    monkeypatch.setattr(Objective, "__call__", raise_interrupt)
    with pytest.raises(KeyboardInterrupt, match="during the line search"):
        next(events)
    np.testing.assert_array_equal(lbfgs_trainer.network.get_parameter_vector(), accepted_weights)


def test_first_stage_history_equals_first_optimizer_history():
    def train_model(optimizer, epochs):
        training = {"epochs": epochs, "batch_size": 16}
        return collect_history(
            build_initialized_trainer(
                TABULAR_INPUT,
                CLASS_TARGETS,
                make_random_dataset(row_count=80),
                model=TANH_MODEL,
                optimizer=optimizer,
                training=training,
            )
        )

    adam_rows = train_model(ADAM_THEN_LBFGS["after"], epochs=6)
    staged_rows = train_model(ADAM_THEN_LBFGS, epochs=60)
    assert staged_rows[:6] == adam_rows
    assert staged_rows[-1]["train_loss"] < adam_rows[-1]["train_loss"] / 20


def test_early_stopping_in_first_stage_starts_second_stage():
    staged_trainer = build_initialized_trainer(
        TABULAR_INPUT,
        CLASS_TARGETS,
        make_random_dataset(),
        model=TANH_MODEL,
        optimizer={"type": "lbfgs", "after": {"type": "sgd", "learning_rate": 1e-9}, "after_epochs": 50},
        early_stopping={"metric": "train_loss", "patience": 3, "min_delta": 1e-4},
        training={"epochs": 60},
    )
    rows = collect_history(staged_trainer)
    assert [row["learning_rate"] for row in rows[:4]] == [1e-9] * 4
    assert rows[4]["learning_rate"] != 1e-9
    assert rows[-1]["train_loss"] < 0.1


def test_inference_loss_matches_training_loss_for_cnn_with_batch_norm():
    dataset = make_random_dataset(IMAGE_INPUT)
    model = {"layers": [make_conv_spec(batch_norm=True), {"type": "max_pool"}]}
    rows = collect_history(
        build_initialized_trainer(
            IMAGE_INPUT, CLASS_TARGETS, dataset, dataset, model=model, optimizer="lbfgs", training={"epochs": 8}
        )
    )
    assert rows[-1]["validation_loss"] == pytest.approx(rows[-1]["train_loss"], rel=1e-3)
    assert rows[-1]["train_loss"] < 0.5


@parametrize_storage
def test_batch_norm_over_fixed_sub_batches_gives_consistent_statistics_and_gradient(wrap_dataset, monkeypatch):
    dataset = make_random_dataset(row_count=1000)
    full_batch_net = build_network([make_dense_spec(batch_norm=True)])
    Objective(full_batch_net, dataset).update_running_stats()
    monkeypatch.setattr("nntrain.network.passes.MAX_BATCH_NORM_ROWS", 300)
    sub_batch_net = build_network([make_dense_spec(batch_norm=True)])
    objective = Objective(sub_batch_net, wrap_dataset(dataset))
    weights = sub_batch_net.get_parameter_vector()
    objective.update_running_stats()
    np.testing.assert_allclose(Predictor(sub_batch_net)(dataset), Predictor(full_batch_net)(dataset), atol=0.05)

    direction = np.random.default_rng(0).normal(size=len(weights))
    loss_plus, _ = objective(weights + 1e-8 * direction)
    loss_minus, _ = objective(weights - 1e-8 * direction)
    _, gradient = objective(weights)
    assert gradient @ direction == pytest.approx((loss_plus - loss_minus) / 2e-8, rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": {"layers": [make_dense_spec(dropout=0.1)]}}, "model.layers: lbfgs .* dropout is random"),
        ({"augmentation": {"noise": 0.1}}, "augmentation: lbfgs .* augmentation is random"),
        ({"training": {"epochs": 5, "batch_size": 8}}, "training.batch_size: lbfgs .* a batch has only 8 of 37 rows"),
        ({"training": {"epochs": 5, "sampling": "with_replacement"}}, "training.sampling: lbfgs"),
        ({"optimizer": ADAM_THEN_LBFGS}, "must exceed optimizer.after_epochs"),
        ({"optimizer": {"type": "scg", "learning_rate": 0.1}}, "scg computes its step size"),
    ],
)
def test_settings_incompatible_with_full_batch_optimizer_are_rejected(overrides, message):
    settings = {"model": TANH_MODEL, "optimizer": "lbfgs", "training": {"epochs": 5}} | overrides
    with pytest.raises((ConfigError, ValidationError), match=message):
        build_initialized_trainer(TABULAR_INPUT, CLASS_TARGETS, make_random_dataset(), **settings)
