"""Measure default fits at the input limits, under an address space limit of 6 GB, and print Markdown tables.

    python benchmarks/limits.py [--only SECTION] [KEY=VALUE ...]

The overrides, such as training.epochs=1, apply to every fit. The first run on a machine includes compiling the kernels.
"""

import argparse
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from measurement import NNTRAIN_COMMAND, Measurement, describe_hardware, measure_process, print_header, print_row

ADDRESS_SPACE_BYTES = 6_000_000 * 1024  # ulimit -v 6000000
CATEGORY_ROW_COUNT = 300_000
CLASS_ROW_COUNT = 30_000
WIDE_SHAPE = (200, 20_000)
PREDICTED_ROW_COUNT = 2000
FEATURE_COUNT = 10
TIMED_STEP_COUNT = 200
TIMED_ROUND_COUNT = 5
RUN_FILES = ("metrics.json", "model.h5", "checkpoint.h5", "report.html", "model.onnx")
COMMANDS = ("fit", "predict", "report", "export")


def make_features(generator: np.random.Generator, row_count: int, feature_count: int) -> dict[str, np.ndarray]:
    values = generator.standard_normal((feature_count, row_count)).round(3)
    return {f"x{index}": column for index, column in enumerate(values)}


def make_labels(prefix: str, codes: np.ndarray) -> np.ndarray:
    """Return a label for each of `codes`, spelled in letters so that it is not inferred to be a number."""
    digits_to_letters = str.maketrans("0123456789", "abcdefghij")
    return np.array([prefix + str(code).translate(digits_to_letters) for code in codes.tolist()])


def make_category_table(cardinality: int) -> pa.Table:
    """Return a regression table whose target depends on `x0` and on a category with `cardinality` values."""
    generator = np.random.default_rng(0)
    codes = generator.permutation(CATEGORY_ROW_COUNT) % cardinality
    features = make_features(generator, CATEGORY_ROW_COUNT, FEATURE_COUNT)
    targets = features["x0"] + generator.standard_normal(cardinality)[codes] + generator.normal(0, 0.5, len(codes))
    return pa.table(features | {"product": make_labels("product_", codes), "y": targets.round(3)})


def make_class_table(class_count: int) -> pa.Table:
    """Return a table whose features are scattered around one center for each of `class_count` classes."""
    generator = np.random.default_rng(0)
    codes = generator.permutation(CLASS_ROW_COUNT) % class_count
    noise = make_features(generator, CLASS_ROW_COUNT, FEATURE_COUNT)
    centers = make_features(generator, class_count, FEATURE_COUNT)
    features = {name: (centers[name][codes] + 0.2 * noise[name]).round(3) for name in noise}
    return pa.table(features | {"y": make_labels("class_", codes)})


def make_wide_table() -> pa.Table:
    features = make_features(np.random.default_rng(0), *WIDE_SHAPE)
    return pa.table(features | {"y": features["x0"] + features["x1"]})


def write_project(directory: Path, table: pa.Table) -> Path:
    """Write `table`, its first rows and a default config to `directory`, and return the path of the config."""
    pyarrow.csv.write_csv(table, directory / "train.csv")
    pyarrow.csv.write_csv(table.slice(0, PREDICTED_ROW_COUNT), directory / "new.csv")
    config_path = directory / "config.yaml"
    config_path.write_text("data: {train: train.csv, target: y}")
    return config_path


def measure_commands(directory: Path, table: pa.Table, overrides: list[str]) -> list[float]:
    """Return the seconds and the peak megabytes of each of `COMMANDS` on `table`, then the size of `RUN_FILES`."""
    run = directory / "run"
    arguments = {
        "fit": [write_project(directory, table), *overrides, "--out", run],
        "predict": [run, directory / "new.csv", "-o", directory / "predictions.csv"],
        "report": [run, "-o", run / "report.html"],
        "export": [run, "-o", run / "model.onnx"],
    }
    results: list[Measurement] = [measure_process(*NNTRAIN_COMMAND, name, *arguments[name]) for name in COMMANDS]
    costs = [cost for result in results for cost in (result.seconds, result.peak_megabytes)]
    return [*costs, *((run / name).stat().st_size / 1e6 for name in RUN_FILES)]


def measure_step_seconds(directory: Path, table: pa.Table) -> float:
    """Return the CPU time of one default training step on `table`, on one thread."""
    from nntrain.config.config import Config
    from nntrain.config.data_splits import load_splits
    from nntrain.config.defaults.resolve import resolve_config
    from nntrain.config.loading import load_document

    config = load_document(write_project(directory, table), ["training.threads=1"]).validate(Config)
    splits = load_splits(config)
    member = resolve_config(config, splits).members[0]
    network = member.build_network(splits.encoder.input_spec, splits.encoder.targets, splits.train)
    method = member.build_trainer(network, splits.train, None).method
    next(method.run_epoch(0))  # loads the batches of an epoch
    durations = []
    for round_index in range(TIMED_ROUND_COUNT):
        start = time.process_time()
        method.train_step.executor.run_batches(round_index * TIMED_STEP_COUNT, (round_index + 1) * TIMED_STEP_COUNT)
        durations.append(time.process_time() - start)
    return min(durations) / TIMED_STEP_COUNT


def print_comparison(quantities: list[str], results: dict[str, list[float]]) -> None:
    """Print a column for each entry of `results` and, if there are two, the ratio of the second to the first."""
    has_ratio = len(results) == 2
    print()
    print_header(["", *results, *(["Ratio"] if has_ratio else [])])
    for quantity, *values in zip(quantities, *results.values(), strict=True):
        ratio = [f"{values[1] / values[0]:.2f}"] if has_ratio else []
        print_row([quantity, *(f"{value:,.2f}" for value in values), *ratio])


def main() -> None:
    category_tables = {f"{count:,} values": partial(make_category_table, count) for count in (100, 100_000)}
    sections = {
        "step": category_tables,
        "categories": category_tables,
        "classes": {f"{count:,} classes": partial(make_class_table, count) for count in (1000, 10_000)},
        "wide": {"{:,} x {:,}".format(*WIDE_SHAPE): make_wide_table},
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=sections)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))  # child processes inherit it
    print(describe_hardware())
    for section in options.only or sections:
        results = {}
        for title, make_table in sections[section].items():
            with tempfile.TemporaryDirectory() as directory:
                if section == "step":
                    results[title] = [1e3 * measure_step_seconds(Path(directory), make_table())]
                else:
                    results[title] = measure_commands(Path(directory), make_table(), options.overrides)
        costs = [f"`{name}`, {unit}" for name in COMMANDS for unit in ("s", "MB")]
        sizes = [f"{name}, MB" for name in RUN_FILES]
        print_comparison(["Training step, ms"] if section == "step" else [*costs, *sizes], results)


if __name__ == "__main__":
    main()
