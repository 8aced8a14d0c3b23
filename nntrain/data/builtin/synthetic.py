"""Seeded synthetic datasets for the classic experiments, and their serialization to CSV and NPZ."""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator

from nntrain.dataset import Array
from nntrain.errors import ConfigError
from nntrain.rng import make_rng

type Columns = dict[str, Array]  # a table's columns with the target last, or images as `inputs` and `targets`
type Splits = dict[str, Columns]  # "train", and optionally "test"
type GenerateFunction = Callable[[Generator, int], Columns]


def generate_moons(rng: Generator, row_count: int) -> Columns:
    labels = np.arange(row_count) % 2
    angle = rng.uniform(0, np.pi, row_count)
    points = (1 - 2 * labels) * np.array([np.cos(angle) - 0.5, np.sin(angle) - 0.25])
    return _build_classification_table(points + rng.normal(0, 0.1, (2, row_count)), labels)


def generate_rings(rng: Generator, row_count: int) -> Columns:
    labels = np.arange(row_count) % 2
    radius = rng.normal(1 + labels, 0.18)
    angle = rng.uniform(0, 2 * np.pi, row_count)
    return _build_classification_table(_convert_polar_to_cartesian(radius, angle), labels)


def generate_spirals(rng: Generator, row_count: int) -> Columns:
    labels = np.arange(row_count) % 2
    radius = np.sqrt(rng.uniform(0.02, 1, row_count))
    points = _convert_polar_to_cartesian(radius, np.pi * (3 * radius + labels))
    return _build_classification_table(points + rng.normal(0, 0.03, (2, row_count)), labels)


def generate_three_classes(rng: Generator, row_count: int) -> Columns:
    labels = np.arange(row_count) % 3
    radius = rng.uniform(0.2, 1, row_count)
    points = _convert_polar_to_cartesian(radius, 2 * np.pi * labels / 3 + 3.5 * radius)
    return _build_classification_table(points + rng.normal(0, 0.08, (2, row_count)), labels)


def generate_scales(rng: Generator, row_count: int) -> Columns:
    x1 = rng.normal(0, 1, row_count)
    x2 = rng.normal(0, 100, row_count)
    return {"x1": x1, "x2": x2, "t": x1 + x2 / 100 + rng.normal(0, 0.1, row_count)}


def generate_distractors(rng: Generator, row_count: int) -> Columns:
    labels = np.arange(row_count) % 2
    points = rng.normal(0, 1, (20, row_count))
    points[:2] += 1.5 * (labels - 0.5)
    return _build_classification_table(points, labels)


def generate_sine(rng: Generator, row_count: int) -> Columns:
    x = np.linspace(0, 1, row_count)
    return {"x": x, "t": np.sin(2 * np.pi * x) + rng.normal(0, 0.25, row_count)}


def generate_forward(rng: Generator, row_count: int) -> Columns:
    x = rng.uniform(0, 1, row_count)
    return {"x": x, "t": x + 0.3 * np.sin(2 * np.pi * x) + rng.uniform(-0.1, 0.1, row_count)}


def generate_inverse(rng: Generator, row_count: int) -> Columns:
    columns = generate_forward(rng, row_count)
    return {"x": columns["t"], "t": columns["x"]}


def generate_houses(rng: Generator, row_count: int) -> Columns:
    size = rng.uniform(15, 250, row_count)
    bedrooms = np.clip(np.rint(size / 45 + rng.normal(0, 0.7, row_count)), 1, 6).astype(int)
    district = rng.choice(["centre", "suburb", "village"], row_count)
    unit_price = np.select([district == "centre", district == "suburb"], [3.4, 3.0], 2.6)
    price = (5 + unit_price * np.maximum(size - 60, 0) + 3 * bedrooms) * rng.lognormal(0, 0.08, row_count)
    return {"size": size.round(1), "bedrooms": bedrooms, "district": district, "price": price.round(1)}


def generate_centered_balls(rng: Generator, row_count: int) -> Columns:
    return _render_balls(rng, np.full((row_count, 2), 9.5))


def generate_corner_balls(rng: Generator, row_count: int) -> Columns:
    return _render_balls(rng, rng.choice([4.5, 14.5], (row_count, 2)))


def generate_color_shapes(rng: Generator, row_count: int) -> Columns:
    centers = rng.uniform(20, 27, (row_count, 2))
    radii = rng.uniform(11, 17, (row_count, 1, 1))
    y, x = _compute_pixel_offsets(48, centers) / radii
    square_mask = np.maximum(abs(y), abs(x)) < 1
    shape_masks = {
        "square": square_mask,
        "disc": np.hypot(y, x) < 1,
        "cross": square_mask & (np.minimum(abs(y), abs(x)) < 0.35),
        "triangle": square_mask & (2 * abs(x) < y + 1),
    }
    labels = np.arange(row_count) % len(shape_masks)
    foreground_mask = np.choose(labels[:, None, None], list(shape_masks.values()))
    foreground = rng.uniform(140, 255, (row_count, 1, 1, 3))
    background = rng.uniform(0, 110, (row_count, 1, 1, 3))
    images = _quantize_pixels(np.where(foreground_mask[..., None], foreground, background))
    return {"inputs": images, "targets": np.array(list(shape_masks))[labels]}


def generate_grayscale_shapes(rng: Generator, row_count: int) -> Columns:
    shapes = generate_color_shapes(rng, row_count)
    return shapes | {"inputs": _quantize_pixels(shapes["inputs"].mean(axis=-1))}


def generate_binary_shapes(rng: Generator, row_count: int) -> Columns:
    shapes = generate_grayscale_shapes(rng, row_count)
    return shapes | {"inputs": _quantize_pixels(np.where(shapes["inputs"] >= 128, 255, 0))}


def _convert_polar_to_cartesian(radius: Array, angle: Array) -> Array:
    return radius * np.array([np.cos(angle), np.sin(angle)])


def _build_classification_table(points: Array, labels: Array) -> Columns:
    """Return the columns x1, x2, ... from `points` of shape (features, rows), and a class column from `labels`."""
    features = {f"x{number}": values for number, values in enumerate(points, 1)}
    return features | {"class": np.array(["a", "b", "c"])[labels]}


def _compute_pixel_offsets(image_size: int, centers: Array) -> Array:
    """Return each pixel's (y, x) offset from the (n, 2) `centers`, with shape (2, n, image_size, image_size)."""
    return np.indices((image_size, image_size))[:, None] - centers.T[:, :, None, None]


def _render_balls(rng: Generator, centers: Array) -> Columns:
    """Return one 20x20 image per row of `centers`. Each even-indexed image contains a ball at that center.

    The background level is random per image, so that the mean brightness does not predict the label.
    """
    row_count = len(centers)
    has_ball = np.arange(row_count) % 2 == 0
    ball_mask = np.hypot(*_compute_pixel_offsets(20, centers)) < rng.uniform(2.6, 3.4, (row_count, 1, 1))
    background = rng.normal(rng.uniform(15, 85, (row_count, 1, 1)), 10, ball_mask.shape)
    images = _quantize_pixels(background + 160 * (ball_mask & has_ball[:, None, None]))
    return {"inputs": images, "targets": np.where(has_ball, "ball", "empty")}


def _quantize_pixels(values: Array) -> Array:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


@dataclass(frozen=True)
class SyntheticDataset:
    """Describes a generated dataset. `nntrain data` prints its `summary`.

    A nonzero `test_row_count` adds a test split, which `generate_test` generates if its distribution differs.
    """

    summary: str
    generate_train: GenerateFunction
    train_row_count: int
    test_row_count: int = 0
    generate_test: GenerateFunction | None = None

    def generate_splits(self, seed: int = 0) -> Splits:
        splits = {"train": self.generate_train(make_rng(seed, "generated", 0), self.train_row_count)}
        if self.test_row_count:
            generate_test = self.generate_test or self.generate_train
            splits["test"] = generate_test(make_rng(seed, "generated", 1), self.test_row_count)
        return splits


SYNTHETIC_DATASETS = {
    "moons": SyntheticDataset("Two interleaving half circles, which are not linearly separable.", generate_moons, 400),
    "rings": SyntheticDataset(
        "Two concentric rings, on which a linear classifier is near chance.", generate_rings, 400
    ),
    "spirals": SyntheticDataset("Two interleaved spirals, for deep networks and optimizers.", generate_spirals, 1000),
    "three-classes": SyntheticDataset(
        "Three curved clusters in 2D, for softmax decision regions.", generate_three_classes, 100
    ),
    "scales": SyntheticDataset(
        "A linear target of two features whose scales differ by a factor of 100.", generate_scales, 400
    ),
    "distractors": SyntheticDataset(
        "Two overlapping classes in x1 and x2, plus 18 noise features: easy to overfit.",
        generate_distractors,
        200,
        test_row_count=2000,
    ),
    "sine": SyntheticDataset(
        "16 noisy samples of t = sin(2 pi x), for underfitting and overfitting.", generate_sine, 16, test_row_count=200
    ),
    "forward": SyntheticDataset("t = x + 0.3 sin(2 pi x) + noise: the target is unimodal.", generate_forward, 1000),
    "inverse": SyntheticDataset(
        "The forward problem with x and t swapped: the target has up to three modes.", generate_inverse, 1000
    ),
    "houses": SyntheticDataset(
        "Synthetic house prices, for which a linear fit is negative at the smallest sizes.", generate_houses, 500
    ),
    "ball": SyntheticDataset(
        "20x20 images with or without a ball: centered in training, in a corner in the test set.",
        generate_centered_balls,
        400,
        test_row_count=200,
        generate_test=generate_corner_balls,
    ),
    "shapes-colour": SyntheticDataset(
        "48x48 RGB images of a square, a disc, a cross or a triangle, for edge filters.", generate_color_shapes, 200
    ),
    "shapes-grey": SyntheticDataset("The same shapes in grayscale.", generate_grayscale_shapes, 200),
    "shapes-black-white": SyntheticDataset(
        "The same shapes, thresholded to black and white.", generate_binary_shapes, 200
    ),
}


def serialize_splits(splits: Splits, output_path: Path) -> dict[Path, bytes]:
    """Return the serialized content of each of `splits`, by the path to write it to.

    The paths are `output_path` and its sibling `<stem>-test`. If `output_path` is a directory or has no suffix, they
    are the files `train` and `test` inside it.
    """
    is_image_dataset = "inputs" in splits["train"]
    suffix = ".npz" if is_image_dataset else ".csv"
    serialize = _serialize_npz if is_image_dataset else _serialize_csv
    return {_get_split_path(output_path, name, suffix): serialize(columns) for name, columns in splits.items()}


def _get_split_path(output_path: Path, split_name: str, suffix: str) -> Path:
    if output_path.is_dir() or not output_path.suffix:
        return output_path / f"{split_name}{suffix}"
    if output_path.suffix.lower() != suffix:
        raise ConfigError(
            f"{output_path}: this dataset is written as {suffix}, not {output_path.suffix}",
            hint=f"pass -o {output_path.with_suffix(suffix)}",
        )
    return output_path if split_name == "train" else output_path.with_stem(f"{output_path.stem}-{split_name}")


def _serialize_csv(columns: Columns) -> bytes:
    """Return `columns` as CSV. Floats are rounded to 6 decimals, as the last digits of sin and cos vary by CPU."""
    cells = [(values.round(6) if values.dtype.kind == "f" else values).tolist() for values in columns.values()]
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([list(columns), *zip(*cells, strict=True)])
    return buffer.getvalue().encode()


def _serialize_npz(columns: Columns) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, inputs=columns["inputs"], targets=columns["targets"])
    return buffer.getvalue()
