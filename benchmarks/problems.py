"""Generate tabular problems whose sizes are drawn from a seed, and write their data in each file format."""

import gzip
import json
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from measurement import format_row_count
from PIL import Image


@dataclass(frozen=True)
class Problem:
    """A synthetic table and a float32 ReLU network that Adam trains on 80% of its rows."""

    row_count: int
    numeric_count: int
    cardinalities: tuple[int, ...]  # one for each categorical column
    class_count: int  # 0 for regression
    hidden_sizes: tuple[int, ...]
    batch_size: int
    epochs: int

    @property
    def output_count(self) -> int:
        return max(self.class_count, 1)

    def generate_table(self) -> pa.Table:
        """Sample `row_count` rows. The target `y` is a noisy function of the inputs, independent of `row_count`."""
        weight_rng = np.random.default_rng(0)
        row_rng = np.random.default_rng(self.row_count)
        features = row_rng.standard_normal((self.numeric_count, self.row_count))
        output_weights = weight_rng.normal(size=(self.output_count, 4))
        hidden_weights = weight_rng.normal(0, 0.4, (4, self.numeric_count))
        logits = output_weights @ np.tanh(hidden_weights @ features)
        columns = {
            f"number_{index}": ((values + 3) * 10 ** (index % 3)).round(4) for index, values in enumerate(features)
        }
        for index, cardinality in enumerate(self.cardinalities):
            codes = row_rng.integers(0, cardinality, self.row_count)
            columns[f"category_{index}"] = _make_labels("kind", cardinality).take(codes)
            logits += weight_rng.normal(0, 0.5, (self.output_count, cardinality))[:, codes]
        logits += row_rng.gumbel(size=logits.shape)
        if self.class_count:
            columns["y"] = _make_labels("class", self.class_count).take(logits.argmax(0))
        else:
            columns["y"] = logits[0].round(4)
        return pa.table(columns)

    def build_config(self, train: object) -> dict:
        task = "classification" if self.class_count else "regression"
        return {
            "data": {"train": train, "target": "y", "task": task, "validation": 0.2},
            "model": {"layers": [{"type": "dense", "units": units} for units in self.hidden_sizes]},
            "optimizer": {"type": "adam", "learning_rate": 1e-3},
            "early_stopping": {"patience": self.epochs},
            "training": {"epochs": self.epochs, "batch_size": self.batch_size},
        }

    def to_json(self) -> str:
        """Serialize the fields for the PROBLEM_JSON argument of a peer script."""
        return json.dumps(asdict(self))

    def describe_training(self) -> str:
        return f"{self}, {self.epochs} epochs"

    def __str__(self) -> str:
        layer_sizes = [self.numeric_count + sum(self.cardinalities), *self.hidden_sizes, self.output_count]
        return f"{format_row_count(self.row_count)}, {'-'.join(map(str, layer_sizes))}"


def draw_small_problem(seed: int) -> Problem:
    draw_integer = _make_integer_sampler(seed, "small")
    return Problem(
        row_count=draw_integer(5000, 10_000),
        numeric_count=draw_integer(6, 14),
        cardinalities=(draw_integer(2, 5), draw_integer(5, 15)),
        class_count=draw_integer(2, 5),
        hidden_sizes=(draw_integer(40, 100),),
        batch_size=128,
        epochs=50,
    )


def draw_large_problem(seed: int) -> Problem:
    draw_integer = _make_integer_sampler(seed, "large")
    return Problem(
        hidden_sizes=(draw_integer(96, 160), draw_integer(96, 160)),
        row_count=draw_integer(80_000, 120_000),
        numeric_count=draw_integer(30, 50),
        cardinalities=(draw_integer(2, 5), draw_integer(20, 40)),
        class_count=draw_integer(4, 9),
        batch_size=256,
        epochs=3,
    )


def _make_integer_sampler(seed: int, stream_name: str) -> Callable[[int, int], int]:
    """Return a function that draws a uniform integer from `low` to `high`, inclusive."""
    generator = np.random.default_rng([seed, *stream_name.encode()])
    return lambda low, high: int(generator.integers(low, high + 1))


def _make_labels(prefix: str, count: int) -> pa.Array:
    return pa.array([f"{prefix}{code}" for code in range(count)])


def to_arrays(table: pa.Table) -> dict[str, np.ndarray]:
    """Convert a `table` without categorical inputs to float32 `inputs` and integer-coded `targets`."""
    inputs = table.drop_columns("y").to_pandas().to_numpy(np.float32)
    _, targets = np.unique(table["y"], return_inverse=True)
    return {"inputs": np.ascontiguousarray(inputs), "targets": targets}


def write_table(table: pa.Table, path: Path) -> None:
    """Write `table` in the format that the suffix of `path` selects. npz and h5 require numeric inputs."""
    suffix = path.name.partition(".")[2]
    WRITERS[suffix](table, path)


def _write_delimited(table: pa.Table, file: object, delimiter: str = ",") -> None:
    options = pyarrow.csv.WriteOptions(delimiter=delimiter, quoting_style="none", quoting_header="none")
    pyarrow.csv.write_csv(table, file, options)


def _write_gzipped_csv(table: pa.Table, path: Path) -> None:
    with gzip.open(path, "wb", compresslevel=1) as file:
        _write_delimited(table, file)


def _list_rows_with_header(table: pa.Table) -> list:
    return [table.column_names, *zip(*table.to_pydict().values(), strict=True)]


def _write_fixed_width(table: pa.Table, path: Path) -> None:
    line_format = "%10s " * table.num_columns + "\n"
    path.write_text("".join(line_format % tuple(row) for row in _list_rows_with_header(table)))


def _write_xlsx(table: pa.Table, path: Path) -> None:
    def format_cell(value: object) -> str:
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    def format_relationship(kind: str, target: str) -> str:
        namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
        return f'<Relationships><Relationship Id="r" Type="{namespace}/{kind}" Target="{target}"/></Relationships>'

    rows = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in _list_rows_with_header(table))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("_rels/.rels", format_relationship("officeDocument", "xl/workbook.xml"))
        archive.writestr("xl/_rels/workbook.xml.rels", format_relationship("worksheet", "worksheets/sheet1.xml"))
        archive.writestr("xl/workbook.xml", '<workbook><sheets><sheet name="s" r:id="r"/></sheets></workbook>')
        archive.writestr("xl/worksheets/sheet1.xml", f"<worksheet><sheetData>{rows}</sheetData></worksheet>")


def _write_hdf5(table: pa.Table, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file.update(to_arrays(table))


def _write_images(table: pa.Table, directory: Path) -> None:
    """Write a 32x32 RGB noise image for each row of `table`, in one subdirectory of `directory` per class."""
    generator = np.random.default_rng(0)
    for row_index, label in enumerate(table["y"].to_pylist()):
        (directory / label).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(directory / label / f"{row_index}.png")


def _write_photos(table: pa.Table, directory: Path) -> None:
    """Write a smooth 500x375 JPEG image for each row of `table`, in one subdirectory of `directory` per class."""
    generator = np.random.default_rng(0)
    for row_index, label in enumerate(table["y"].to_pylist()):
        (directory / label).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 256, (48, 64, 3), np.uint8)
        Image.fromarray(pixels).resize((500, 375)).save(directory / label / f"{row_index}.jpg")


DATA_SETTINGS = {"jpeg": {"size": [32, 32]}}  # the additional `data` settings of a format
WRITERS: dict[str, Callable] = {
    "csv": _write_delimited,
    "tsv": lambda table, path: _write_delimited(table, path, "\t"),
    "csv.gz": _write_gzipped_csv,
    "txt": _write_fixed_width,
    "parquet": pyarrow.parquet.write_table,
    "xlsx": _write_xlsx,
    "npz": lambda table, path: np.savez(path, allow_pickle=False, **to_arrays(table)),
    "h5": _write_hdf5,
    "images": _write_images,
    "jpeg": _write_photos,
}
