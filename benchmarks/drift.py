"""Measure the false alarms and the sensitivity of `nntrain drift` on real tables.

    python benchmarks/drift.py SPLITS [--tables NAME ...] [--draws COUNT]

SPLITS has directories TABLE-0 with train.csv, test.csv and a file `task`, as for accuracy.py. The summaries do not
depend on the network, so each model is linear and trains for one epoch. The exit code is 1 if a test split reaches the
threshold, or one of the two named changes does not.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import print_header, print_row

import nntrain

THRESHOLD = 0.25
SMALL_ROW_COUNT = 150
UNIT_FACTOR = 2.54


def fit_tiny_model(split: Path) -> nntrain.Model:
    data = {"train": str(split / "train.csv"), "target": "target", "task": (split / "task").read_text().strip()}
    config = {
        "data": data | {"validation": 0, "scaling": "asinh"},
        "model": {"layers": []},
        "training": {"epochs": 1, "threads": 1},
    }
    with tempfile.TemporaryDirectory() as directory:
        return nntrain.fit(config, out=directory)


def count_false_alarms(model: nntrain.Model, test: pd.DataFrame, draw_count: int) -> tuple[int, int]:
    """Return how many small samples of `test` reach the threshold, with and without the correction for noise."""
    reports = [model.measure_drift(test.sample(SMALL_ROW_COUNT, random_state=seed)) for seed in range(draw_count)]
    uncorrected = [max(column["uncorrected_psi"] for column in report["columns"].values()) for report in reports]
    return sum(report["max_psi"] >= THRESHOLD for report in reports), sum(psi >= THRESHOLD for psi in uncorrected)


def detect_unit_changes(model: nntrain.Model, rows: pd.DataFrame) -> list[bool]:
    """Multiply each number column of `rows` by `UNIT_FACTOR`, and return whether its PSI reaches the threshold."""
    names = [column.name for column in model.encoder.columns if column.is_numeric]
    changed = rows.assign(**{name: UNIT_FACTOR * pd.to_numeric(rows[name], errors="coerce") for name in names})
    columns = model.measure_drift(changed)["columns"]
    return [columns[name]["psi"] >= THRESHOLD for name in names]


def apply_named_change(table_name: str, test: pd.DataFrame) -> pd.DataFrame | None:
    if table_name == "california":
        return test.assign(median_income=UNIT_FACTOR * test["median_income"])
    if table_name == "telco":
        return test.assign(Contract=test["Contract"].replace(test["Contract"].mode()[0], "Monthly"))
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("splits", type=Path)
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--draws", type=int, default=20, help=f"the number of samples of {SMALL_ROW_COUNT} test rows")
    arguments = parser.parse_args()
    logging.getLogger("nntrain").setLevel(logging.ERROR)
    table_names = arguments.tables or sorted(path.name.removesuffix("-0") for path in arguments.splits.glob("*-0"))
    small = f"{SMALL_ROW_COUNT} rows"
    null_names = ["table", "max_psi", f"false alarms in {small}", "without the correction"]
    print_header([*null_names, "number columns", "unit changes found", f"in {small}", "max_psi of the named change"])
    totals = np.zeros(5, int)
    has_passed = True
    for name in table_names:
        split = arguments.splits / f"{name}-0"
        model = fit_tiny_model(split)
        test = pd.read_csv(split / "test.csv", keep_default_na=False)
        max_psi = model.measure_drift(split / "test.csv")["max_psi"]
        found = detect_unit_changes(model, test)
        found_in_sample = detect_unit_changes(model, test.sample(SMALL_ROW_COUNT, random_state=0))
        counts = [*count_false_alarms(model, test, arguments.draws), len(found), sum(found), sum(found_in_sample)]
        changed = apply_named_change(name, test)
        changed_psi = None if changed is None else model.measure_drift(changed)["max_psi"]
        has_passed &= max_psi < THRESHOLD and (changed_psi is None or changed_psi > THRESHOLD)
        totals += counts
        print_row([name, f"{max_psi:.3f}", *counts, "" if changed_psi is None else f"{changed_psi:.2f}"])
    print_row([f"total, with {arguments.draws * len(table_names)} samples", "", *totals, ""])
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
