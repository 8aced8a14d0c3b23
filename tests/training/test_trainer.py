import gc
import weakref

import numpy as np
import pytest

from nntrain.errors import DivergedError
from nntrain.training import minibatch
from nntrain.training.events import EpochProgress
from nntrain.training.trainer import Trainer
from tests.networks import (
    IMAGE_INPUT,
    NUMERIC_TARGETS,
    TABULAR_INPUT,
    build_network,
    build_trainer,
    collect_history,
    make_conv_spec,
    make_dense_spec,
    make_random_dataset,
)


def test_divergence_error_names_epoch_and_learning_rate_setting():
    diverging_trainer = build_trainer(
        build_network([], TABULAR_INPUT, NUMERIC_TARGETS, np.float32),
        make_random_dataset(TABULAR_INPUT, NUMERIC_TARGETS),
        optimizer={"type": "sgd", "learning_rate": 1e6},
        training={"batch_size": 4, "epochs": 9},
    )
    with pytest.raises(DivergedError, match=r"diverged in epoch 1.*lower optimizer.learning_rate"):
        collect_history(diverging_trainer)


def test_resuming_after_every_event_is_bit_identical(threads, monkeypatch):
    def create_trainer() -> Trainer:
        return build_trainer(
            build_network(
                [make_conv_spec(batch_norm=True, dropout=0.2), make_dense_spec()], IMAGE_INPUT, dtype=np.float32
            ),
            make_random_dataset(IMAGE_INPUT, row_count=130),
            make_random_dataset(IMAGE_INPUT, seed=1),
            threads,
            optimizer={"type": "adam", "learning_rate": 0.02, "schedule": {"type": "plateau", "patience": 1}},
            augmentation={"rotation": 10, "noise": 0.1},
            early_stopping={"metric": "validation_loss", "patience": 3},
            training={"epochs": 6, "batch_size": 40},
        )

    uninterrupted = create_trainer()
    expected_rows = collect_history(uninterrupted)
    monkeypatch.setattr(minibatch, "SLICE_SECONDS", 0)  # yields an event after every step
    rows = []
    progress_event_count = 0
    state = create_trainer().state_dict()
    while True:
        resumed = create_trainer()
        resumed.load_state_dict(state)
        event = next(resumed.run_epochs(), None)
        if event is None:
            break
        state = resumed.state_dict()
        if isinstance(event, EpochProgress):
            progress_event_count += 1
        else:
            rows.append(event.row | {"seconds": None})
    assert progress_event_count == 3 * len(expected_rows)
    assert rows == expected_rows
    np.testing.assert_equal(resumed.state_dict(), uninterrupted.state_dict())


def test_deleted_trainer_frees_buffers_without_garbage_collection():
    gc.disable()
    try:
        finished_trainer = build_trainer(
            build_network([make_dense_spec()]), make_random_dataset(), make_random_dataset(seed=1)
        )
        collect_history(finished_trainer)
        gradients_reference = weakref.ref(finished_trainer.method.train_step.executor.gradients)
        del finished_trainer
        assert gradients_reference() is None
    finally:
        gc.enable()
