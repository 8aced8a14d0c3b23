"""Benchmark reading, splitting and encoding a mixed-type CSV file, and how the cost scales with the file size."""

import multiprocessing
import tracemalloc
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from harness import Harness
from internals import import_csv_loading_modules, load_splits
from measurement import Measurement, measure_call, measure_interleaved, print_header, print_row
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

ROW_COUNT = 1_000_000


def write_mixed_csv(directory: Path, row_count: int, group_count: int = 1, max_cardinality: int = 200) -> Path:
    """Write a CSV file with `group_count` groups of 12 columns, an ID and a binary target, and return its path.

    A group has 5 float columns (the first with 5% missing values), 3 integer columns and 4 categorical columns.
    """
    path = directory / f"mixed-{row_count}-{group_count}-{max_cardinality}.csv"
    if path.exists():
        return path
    generator = np.random.default_rng(0)
    columns = {}
    for group in range(group_count):
        for index in range(5):
            values = generator.normal(10**index, 3**index, row_count).round(4)
            missing_fraction = 0.05 if index == 0 else 0
            columns[f"float_{group}_{index}"] = pa.array(values, mask=generator.random(row_count) < missing_fraction)
        for index in range(3):
            columns[f"integer_{group}_{index}"] = generator.integers(0, 10 ** (index + 1), row_count)
        for index, cardinality in enumerate((2, 7, 30, max_cardinality)):
            labels = pa.array([f"kind{code}" for code in range(cardinality)])
            columns[f"category_{group}_{index}"] = labels.take(generator.integers(0, cardinality, row_count))
    columns["id"] = np.arange(row_count)
    columns["y"] = np.where(generator.random(row_count) < 0.3, "yes", "no")
    options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
    pyarrow.csv.write_csv(pa.table(columns), path, options)
    return path


def load_with_pandas(path: Path, engine: str, encoder: object, use_categorical_dtype: bool = False) -> object:
    """Reproduce `load_splits` on `path` with pandas and scikit-learn, with predefined column types and roles."""
    column_names = pd.read_csv(path, nrows=0).columns
    categorical_names = [name for name in column_names if name.startswith("category")]
    numeric_names = [name for name in column_names if name.startswith(("float", "integer"))]
    dtypes = dict.fromkeys([*categorical_names, "y"], "category") if use_categorical_dtype else None
    frame = pd.read_csv(path, engine=engine, dtype=dtypes)
    targets, _ = pd.factorize(frame["y"])
    train, validation = train_test_split(frame, test_size=0.2, stratify=targets, random_state=0)
    scaler = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(copy=False))
    transformer = ColumnTransformer([("numeric", scaler, numeric_names), ("categorical", encoder, categorical_names)])
    return transformer.fit_transform(train), transformer.transform(validation)


def measure_in_forks(functions: Mapping[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """Return the median seconds of each of `functions`, excluding imports.

    Each call runs in a newly forked process, because a real fit reads its file once without warm-up.
    """

    def measure_in_fork(function: Callable[[], object]) -> Measurement:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(measure_call, (function,))

    import_csv_loading_modules()
    jobs = {name: partial(measure_in_fork, function) for name, function in functions.items()}
    return {name: result.seconds for name, result in measure_interleaved(jobs, round_count).items()}


def measure_peak_megabytes(path: Path) -> float:
    """Return the sum of the peak allocations of Python and Arrow while nntrain loads `path`."""
    default_pool = pa.default_memory_pool()
    tracking_pool = pa.proxy_memory_pool(default_pool)
    pa.set_memory_pool(tracking_pool)
    tracemalloc.start()
    load_splits(path)
    _, python_peak = tracemalloc.get_traced_memory()
    peak_bytes = python_peak + tracking_pool.max_memory()
    tracemalloc.stop()
    pa.set_memory_pool(default_pool)
    return peak_bytes / 1e6


def benchmark_readers(harness: Harness) -> None:
    path = write_mixed_csv(harness.directory, ROW_COUNT)
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    readers = {
        "nntrain": partial(load_splits, path),
        "pandas, one-hot": partial(load_with_pandas, path, "c", OneHotEncoder(handle_unknown="ignore")),
        "pandas on pyarrow, ordinal": partial(load_with_pandas, path, "pyarrow", ordinal),
        "pandas on pyarrow, categoricals, ordinal": partial(
            load_with_pandas, path, "pyarrow", ordinal, use_categorical_dtype=True
        ),
    }
    print_header([f"Reader of {ROW_COUNT:,} rows, {path.stat().st_size / 1e6:.0f} MB", "Seconds", "Time / nntrain's"])
    times = measure_in_forks(readers, harness.round_count)
    for name, seconds in times.items():
        print_row([name, f"{seconds:.2f}", f"{seconds / times['nntrain']:.2f}"])


def benchmark_scaling(harness: Harness) -> None:
    """Print the growth of time and memory when the row count, column count or cardinality grows tenfold."""
    write_csv = partial(write_mixed_csv, harness.directory)
    print_header(["Scaled 10x", "Seconds", "Time ratio", "MB", "Memory ratio"])
    for dimension, small_options, large_options in (
        ("rows", {"row_count": 100_000}, {"row_count": 1_000_000}),
        ("columns", {"row_count": 2000, "group_count": 50}, {"row_count": 2000, "group_count": 500}),
        (
            "categories",
            {"row_count": 300_000, "max_cardinality": 9000},
            {"row_count": 300_000, "max_cardinality": 90_000},
        ),
    ):
        paths = {"small": write_csv(**small_options), "large": write_csv(**large_options)}
        loaders = {size: partial(load_splits, path) for size, path in paths.items()}
        small_seconds, large_seconds = measure_in_forks(loaders, harness.round_count).values()
        small_peak, large_peak = map(measure_peak_megabytes, paths.values())
        time_cells = f"{small_seconds:.3f} to {large_seconds:.3f}", f"{large_seconds / small_seconds:.1f}x"
        memory_cells = f"{small_peak:.0f} to {large_peak:.0f}", f"{large_peak / small_peak:.1f}x"
        print_row([dimension, *time_cells, *memory_cells])
