"""Print the mean score that `fit` and `cv` report with default settings on tables whose target is unpredictable.

    python benchmarks/leakage.py [--seeds COUNT] [--skip-cv] [TABLE ...]

A score above its limit shows leakage. If a command stops and advises data.group, it is run again with that setting.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pandas as pd
from measurement import print_header, print_row

LIMITS = {"r2": 0.02, "roc_auc": 0.53}
GROUP_HINT = re.compile(r"set data\.group to '(\w+)'")


def make_noise(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(row_count, 6))).add_prefix("x").assign(y=rng.normal(size=row_count))


def make_duplicates(rng: np.random.Generator) -> pd.DataFrame:
    return pd.concat([make_noise(rng, 200)] * 3).sample(frac=1, random_state=rng)


def make_subjects(rng: np.random.Generator) -> pd.DataFrame:
    subjects = np.repeat(np.arange(100), 6)
    table = make_noise(rng, 100).iloc[subjects]
    return (table + rng.normal(0, 0.02, table.shape)).assign(patient_id=1000 + subjects)


def make_random_walk(rng: np.random.Generator) -> pd.DataFrame:
    table = make_noise(rng, 600)
    return table.assign(day=pd.date_range("2020-01-01", periods=len(table)), y=table["y"].cumsum())


def make_outlier(rng: np.random.Generator) -> pd.DataFrame:
    table = make_noise(rng, 500)
    table.loc[rng.integers(len(table)), "y"] = 99_999
    return table


def make_rare_categories(rng: np.random.Generator) -> pd.DataFrame:
    codes = pd.DataFrame(rng.integers(5000, size=(8000, 3))).add_prefix("category")
    return ("c" + codes.astype(str)).assign(y=rng.normal(size=len(codes)))


def binarize_target(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(y=np.where(table["y"] > 0, "high", "low"))


TABLES: dict[str, tuple[str, Callable[[np.random.Generator], pd.DataFrame]]] = {
    "duplicates": ("r2", make_duplicates),
    "duplicate_labels": ("roc_auc", lambda rng: binarize_target(make_duplicates(rng))),
    "subjects": ("r2", make_subjects),
    "subject_labels": ("roc_auc", lambda rng: binarize_target(make_subjects(rng))),
    "rare_categories": ("roc_auc", lambda rng: binarize_target(make_rare_categories(rng))),
    "random_walk": ("r2", make_random_walk),
    "outlier": ("r2", make_outlier),
}


def get_reported_metrics(command: str, path: Path, *overrides: str) -> dict[str, float]:
    """Run the nntrain `command` on the table at `path`, and return its held-out metrics."""
    arguments = [command, f"data.train={path}", "data.target=y", *overrides, "--out", str(path.with_name(command))]
    result = subprocess.run([sys.executable, "-m", "nntrain", *arguments, "--json"], capture_output=True, text=True)
    if result.returncode == 0:
        return json.loads(result.stdout)["validation" if command == "fit" else "mean"]
    if (hint := GROUP_HINT.search(result.stderr)) and not overrides:
        return get_reported_metrics(command, path, f"data.group={hint[1]}")
    raise SystemExit(result.stderr)


def format_mean(scores: list[float]) -> str:
    return f"{fmean(scores):.3f} ± {stdev(scores) / len(scores) ** 0.5:.3f}" if len(scores) > 1 else f"{scores[0]:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", choices=list(TABLES), metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--seeds", type=int, default=20, metavar="COUNT")
    parser.add_argument("--skip-cv", action="store_true", help="run only `fit`")
    options = parser.parse_args()
    commands = ["fit"] if options.skip_cv else ["fit", "cv"]
    print_header(["Table", "Metric", "Limit", *(f"`{command}`" for command in commands)])
    for name in options.tables or TABLES:
        metric, make_table = TABLES[name]
        scores: dict[str, list[float]] = {command: [] for command in commands}
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "train.csv")
                make_table(np.random.default_rng(seed)).to_csv(path, index=False)
                for command, command_scores in scores.items():
                    command_scores.append(get_reported_metrics(command, path)[metric])
        print_row([name, metric, LIMITS[metric], *map(format_mean, scores.values())])


if __name__ == "__main__":
    main()
