"""Measure the time, peak memory and test RMSE of the default fit on a large synthetic table.

    python benchmarks/large_table.py [ROW_COUNT] [KEY=VALUE ...]

The target is the Friedman #1 function of 5 of the 20 uniform features, plus Gaussian noise. The irreducible RMSE is 1.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from measurement import NNTRAIN_COMMAND, describe_hardware, measure_process

FEATURE_COUNT = 20
TEST_ROW_COUNT = 50_000


def write_friedman_csv(path: Path, row_count: int, seed: int) -> None:
    generator = np.random.default_rng(seed)
    x = generator.uniform(size=(FEATURE_COUNT, row_count)).round(5)
    signal = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    columns = {f"x{index}": values for index, values in enumerate(x, 1)}
    pyarrow.csv.write_csv(pa.table(columns | {"y": signal + generator.standard_normal(row_count)}), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row_count", type=int, nargs="?", default=1_000_000)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "config.yaml")
        config_path.write_text("data: {train: train.csv, test: test.csv, target: y}")
        write_friedman_csv(Path(directory, "train.csv"), options.row_count, seed=0)
        write_friedman_csv(Path(directory, "test.csv"), TEST_ROW_COUNT, seed=1)
        result = measure_process(
            *NNTRAIN_COMMAND, "fit", config_path, *options.overrides, "--json", "--out", Path(directory, "run")
        )
    metrics = json.loads(result.stdout)["test"]
    print(describe_hardware())
    print(f"{options.row_count:,} rows: {result.seconds:.1f} s, {result.peak_megabytes:,.0f} MB")
    print(f"Test RMSE {metrics['rmse']:.4f}; coverage of 90% prediction intervals {metrics['coverage_90']:.1%}")


if __name__ == "__main__":
    main()
