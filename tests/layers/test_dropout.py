from dataclasses import replace

import numpy as np
import pytest

from nntrain.dataset import InputSpec
from nntrain.layers.dropout import Dropout
from tests.networks import make_random_dataset, run_training_transform

ROW_COUNT = 203
INPUT_SPEC = InputSpec((301,))


def sample_masks(layer_name="first", **options):
    """Return the outputs of dropout with rate 0.2 for inputs that are all 1."""
    dataset = make_random_dataset(INPUT_SPEC, row_count=ROW_COUNT)
    dataset = replace(dataset, numeric=np.ones_like(dataset.numeric))

    def record_dropout(tile, inputs):
        outputs, _ = Dropout(layer_name, INPUT_SPEC.shape, 0.2).forward(tile, inputs)
        return outputs

    return run_training_transform(dataset, INPUT_SPEC, record_dropout, **options)


def test_dropout_rescales_retained_units_to_preserve_mean():
    masks = sample_masks()
    assert set(np.unique(masks)) == {0, 1.25}
    assert masks.mean() == pytest.approx(1, abs=0.01)


def test_masks_are_independent_of_thread_count():
    np.testing.assert_array_equal(sample_masks(thread_count=2), sample_masks())


def test_masks_are_uncorrelated_across_rng_keys_layers_rows_and_units():
    masks = sample_masks()
    for other in (sample_masks(rng_key=1), sample_masks("second"), np.roll(masks, 1, 0), np.roll(masks, 1, 1)):
        assert abs(np.corrcoef(masks.ravel(), other.ravel())[0, 1]) < 0.02
