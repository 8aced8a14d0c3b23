"""Task inference, target scaling and sample weights."""

import numpy as np
import pytest

from nntrain.config.data import DataSpec
from nntrain.data.describe import describe_data
from nntrain.errors import ConfigError, DataError
from nntrain.heads.targets import MultiLabelTargets
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.targets import fit_targets
from tests.splits import build_splits


def fit_numeric_targets(values, scaling):
    return fit_targets(
        [NumberColumn("y")], np.array(values, float)[:, None], np.ones(len(values), bool), False, scaling
    )


def test_low_cardinality_integer_target_requires_an_explicit_task(load_test_splits, write_file):
    lines = ["x,y", *(f"{row}.5,{row % 3}" for row in range(12))]
    with pytest.raises(ConfigError, match=r"set data\.task"):
        load_test_splits(lines)
    assert load_test_splits(lines, task="classification").encoder.targets.classes == (("0", "1", "2"),)
    description = describe_data(write_file(lines), "y")
    assert description.task == "classification"
    assert description.is_task_ambiguous
    assert description.row_count == 12


def test_several_binary_targets_are_multi_label(load_test_splits):
    splits = load_test_splits(["x,p,q", "0.5,yes,0", "1.5,no,1", "2.5,no,0"], target=["p", "q"])
    assert isinstance(splits.encoder.targets, MultiLabelTargets)
    assert splits.train.targets.tolist() == [[1, 0], [0, 1], [0, 0]]


def test_date_target_requires_an_explicit_classification_task(load_test_splits):
    lines = ["x,y", "1.5,2020-01-03", "2.5,2020-02-14", "3.5,2020-01-03"]
    with pytest.raises(ConfigError, match="'y' contains dates"):
        load_test_splits(lines)
    assert load_test_splits(lines, task="classification").spec.classes == ["2020-01-03", "2020-02-14"]


def test_log_transform_requires_positive_targets(load_test_splits):
    lines = ["x,y", "1,0.5", "2,8"]
    assert load_test_splits(lines, target_transform="log", task="regression").train.targets[:, 0] == pytest.approx(
        [-1, 1]
    )
    with pytest.raises(ConfigError, match="'log' requires positive targets, but 'y' is 0 in row 3"):
        load_test_splits([*lines, "3,0"], target_transform="log")


def test_log_transform_rejects_a_categorical_target(load_test_splits):
    with pytest.raises(ConfigError, match="'log' requires a numeric target, but 'y' is categorical"):
        load_test_splits(["x,y", "1.5,a", "2.5,b"], target_transform="log")


def test_uncentered_targets_have_zero_shift(write_file):
    spec = DataSpec(train=write_file(["x,y", "1,0.5", "2,8"]), target="y", validation=0)
    assert build_splits(spec, task_hint="regression", target_scaling="scale").encoder.targets.shift.tolist() == [0]


@pytest.mark.parametrize(("scaling", "shift", "scale"), [("standardize", 5, 2), ("scale", 0, 2), ("none", 0, 1)])
def test_target_scaling_mode_determines_shift_and_scale(scaling, shift, scale):
    targets = fit_numeric_targets([3, 7], scaling)
    assert targets.shift.tolist() == [shift]
    assert targets.scale.tolist() == [scale]


@pytest.mark.parametrize(
    ("source_scaling", "scaling", "is_transferred"),
    [
        ("standardize", "standardize", True),
        ("scale", "scale", True),
        ("standardize", "scale", False),
        ("scale", "none", False),
    ],
)
def test_target_scaling_is_transferred_only_if_the_mode_allows_it(source_scaling, scaling, is_transferred):
    source = fit_numeric_targets([10, 30], source_scaling)
    fitted = fit_numeric_targets([3, 7], scaling)
    assert fitted.transfer_scaling(source, scaling) is (source if is_transferred else fitted)


def test_sample_weights_must_be_non_negative(load_test_splits):
    lines = ["x,w,y", "1.5,2,a", "2.5,0,b"]
    assert load_test_splits(lines, weights="w").train.weights.tolist() == [2, 0]
    with pytest.raises(DataError, match="line 4, column 'w': '-1' is not a valid sample weight"):
        load_test_splits([*lines, "3.5,-1,a"], weights="w")
