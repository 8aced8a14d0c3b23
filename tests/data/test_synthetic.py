import csv

import numpy as np
import pytest

from nntrain.cli.app import run_command_line
from nntrain.data.builtin.synthetic import SYNTHETIC_DATASETS, serialize_splits


def generate_train_split(name):
    return SYNTHETIC_DATASETS[name].generate_splits()["train"]


def predict_least_squares(features, target):
    """Return the fitted values of a linear regression of `target` on `features`, with an intercept."""
    design_matrix = np.column_stack([*features, np.ones(len(target))])
    return design_matrix @ np.linalg.lstsq(design_matrix, target)[0]


@pytest.mark.parametrize("name", SYNTHETIC_DATASETS)
def test_dataset_is_seeded_and_round_trips_through_files(tmp_path, name):
    dataset = SYNTHETIC_DATASETS[name]
    # The second run succeeds only if it generates the same bytes as the existing files.
    assert [run_command_line(["data", name, "-o", str(tmp_path)]) for _ in range(2)] == [0, 0]
    contents = serialize_splits(dataset.generate_splits(), tmp_path)
    assert contents != serialize_splits(dataset.generate_splits(seed=1), tmp_path)
    for path, columns in zip(contents, dataset.generate_splits().values(), strict=True):
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                assert arrays["inputs"].dtype == np.uint8
                assert all(np.array_equal(arrays[key], values) for key, values in columns.items())
        else:
            header, *rows = csv.reader(path.read_text().splitlines())
            assert header == list(columns)
            np.testing.assert_allclose([float(row[0]) for row in rows], columns[header[0]], atol=1e-6)


def test_test_split_is_written_to_sibling_of_output_file(tmp_path, capsys):
    assert run_command_line(["data", "ball", "-o", str(tmp_path / "new/ball.npz")]) == 0
    assert capsys.readouterr().out.splitlines() == [str(tmp_path / "new/ball.npz"), str(tmp_path / "new/ball-test.npz")]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("sine -o sine.csv", 5, "sine-test.csv: the file exists with different contents"),
        ("sine -o sine.npz", 2, "pass -o sine.csv"),
        ("sine -o sine-test.csv/inner", 5, "cannot write"),
        ("sines -o other", 2, "did you mean sine?"),
        ("sine", 2, "-o"),
    ],
)
def test_failed_data_command_writes_no_files(tmp_path, monkeypatch, capsys, arguments, exit_code, message):
    monkeypatch.chdir(tmp_path)
    existing_path = tmp_path / "sine-test.csv"
    existing_path.write_text("existing")
    assert run_command_line(["data", *arguments.split()]) == exit_code
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [existing_path]
    assert existing_path.read_text() == "existing"


def test_data_command_without_name_lists_datasets(capsys):
    assert run_command_line(["data"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == [*SYNTHETIC_DATASETS, "mnist", "fashion-mnist"]


@pytest.mark.parametrize(("name", "max_linear_accuracy"), [("moons", 0.92), ("rings", 0.65), ("spirals", 0.7)])
def test_2d_dataset_is_separable_by_nearest_neighbor_but_not_linearly(name, max_linear_accuracy):
    columns = generate_train_split(name)
    x1 = columns["x1"]
    x2 = columns["x2"]
    labels = columns["class"] == "b"
    distances = np.hypot(x1[:, None] - x1, x2[:, None] - x2)
    nearest_neighbors = np.argsort(distances, axis=1)[:, 1]
    assert np.mean(labels[nearest_neighbors] == labels) > 0.97
    assert np.mean((predict_least_squares([x1, x2], labels) > 0.5) == labels) < max_linear_accuracy


def test_inverse_dataset_swaps_input_and_target_of_forward_dataset():
    forward = generate_train_split("forward")
    inverse = generate_train_split("inverse")
    assert 0.09 < abs(forward["t"] - forward["x"] - 0.3 * np.sin(2 * np.pi * forward["x"])).max() <= 0.1
    assert np.array_equal([inverse["x"], inverse["t"]], [forward["t"], forward["x"]])


def test_house_prices_are_positive_but_linear_fit_predicts_negative_values():
    houses = generate_train_split("houses")
    assert predict_least_squares([houses["size"]], houses["price"]).min() < 0 < houses["price"].min()


def test_ball_is_centered_in_train_split_and_in_corners_in_test_split():
    ball_pixels = {}
    for split_name, columns in SYNTHETIC_DATASETS["ball"].generate_splits().items():
        foreground_mask = columns["inputs"] > 135
        assert np.array_equal(foreground_mask.any(axis=(1, 2)), columns["targets"] == "ball")
        ball_pixels[split_name] = foreground_mask.any(axis=0)
    assert ball_pixels["train"][9, 9]
    assert ball_pixels["test"][4, 15]
    assert not (ball_pixels["train"] & ball_pixels["test"]).any()


def test_grayscale_and_binary_shapes_derive_from_color_shapes():
    color = generate_train_split("shapes-colour")["inputs"]
    grayscale = generate_train_split("shapes-grey")["inputs"]
    binary = generate_train_split("shapes-black-white")["inputs"]
    np.testing.assert_allclose(grayscale, color.mean(axis=-1), atol=0.5)
    assert np.array_equal(binary, np.where(color[..., 0] > 127, 255, 0))
