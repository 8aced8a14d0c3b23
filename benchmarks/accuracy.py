"""Compare the test loss of the default fit on tabular datasets with the recorded scores of the peers.

    python benchmarks/accuracy.py SPLITS PEERS [DATASET ...] [--time-limit SECONDS]

SPLITS contains a directory <dataset>-<k> for each split, with train.csv, test.csv and a file `task` that contains
`classification` or `regression`. The target column is named `target`.
PEERS is a CSV file with the columns split, peer, error and log_loss. The loss is the log loss, or else the RMSE.
"""

import argparse
import csv
import logging
import math
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

import pandas as pd
from likelihoods import measure_coverage_by_third
from measurement import describe_hardware, print_header, print_row

import nntrain


class Score(NamedTuple):
    error: float  # error rate or RMSE
    log_loss: float  # NaN for regression
    coverage: float = math.nan  # of the 90% prediction intervals
    fit_seconds: float = math.nan
    validation_loss: float = math.nan  # as `fit` reports it
    crps: float = math.nan
    nll: float = math.nan
    low_coverage: float = math.nan  # in each third of the rows by prediction
    middle_coverage: float = math.nan
    high_coverage: float = math.nan

    @property
    def loss(self) -> float:
        return self.error if math.isnan(self.log_loss) else self.log_loss


def score_default_fit(split_directory: Path, time_limit: float | None) -> Score:
    task = (split_directory / "task").read_text().strip()
    data = {"train": str(split_directory / "train.csv"), "target": "target", "task": task}
    config = {"data": data, "training": {"time_limit": time_limit}} if time_limit else {"data": data}
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        model = nntrain.fit(config, out=Path(directory, "run"))
        fit_seconds = time.perf_counter() - start
    metrics = model.evaluate(split_directory / "test.csv")
    validation = model.metrics["validation"]
    if task == "classification":
        return Score(1 - metrics["accuracy"], metrics["log_loss"], math.nan, fit_seconds, validation["log_loss"])
    coverages = measure_coverage_by_third(model, pd.read_csv(split_directory / "test.csv"))
    return Score(
        metrics["rmse"],
        math.nan,
        metrics["coverage_90"],
        fit_seconds,
        validation["rmse"],
        metrics["crps"],
        math.nan if metrics["nll"] is None else metrics["nll"],
        *coverages,
    )


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_peer_scores(path: Path) -> dict[str, dict[str, dict[str, Score]]]:
    """Return the scores in the CSV file at `path`, keyed by dataset, then peer, then split."""
    scores: dict[str, dict[str, dict[str, Score]]] = defaultdict(lambda: defaultdict(dict))
    for row in read_rows(path):
        dataset, _, _ = row["split"].rpartition("-")
        scores[dataset][row["peer"]][row["split"]] = Score(float(row["error"]), float(row["log_loss"] or "nan"))
    return scores


def average_scores(scores: list[Score]) -> Score:
    return Score(*map(fmean, zip(*scores, strict=True)))


def format_metric(value: float, format_spec: str) -> str:
    if math.isnan(value):
        return ""
    return format(value, ",.0f" if value >= 1000 else format_spec)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("splits", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("datasets", nargs="*")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="training.time_limit of each fit")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    recorded_scores = read_peer_scores(options.peers)
    datasets = options.datasets or [name for name in recorded_scores if (options.splits / f"{name}-0").is_dir()]
    peers = sorted({peer for dataset in datasets for peer in recorded_scores[dataset]})
    print(describe_hardware())
    interval_titles = ["CRPS", "NLL", "90% coverage", "By third"]
    ratio_titles = [f"Ratio to {peer}" for peer in peers]
    print_header(["Dataset", "Loss", *ratio_titles, "Validation / test", *interval_titles, "Seconds"])
    score_pairs: dict[str, list[tuple[Score, Score]]] = defaultdict(list)
    for dataset in datasets:
        directories = sorted(options.splits.glob(f"{dataset}-*"))
        score = average_scores([score_default_fit(directory, options.time_limit) for directory in directories])
        ratios = dict.fromkeys(peers, "")
        for peer, by_split in recorded_scores[dataset].items():
            peer_score = average_scores(list(by_split.values()))
            score_pairs[peer].append((score, peer_score))
            ratios[peer] = f"{score.loss / peer_score.loss:.3f}"
        coverages = [format_metric(value, ".1%") for value in (score.coverage, *score[-3:])]
        intervals = [
            format_metric(score.crps, ".4g"),
            format_metric(score.nll, ".3f"),
            coverages[0],
            " ".join(coverages[1:]),
        ]
        validation_ratio = f"{score.validation_loss / score.loss:.3f}"
        loss = format_metric(score.loss, ".4g")
        print_row([dataset, loss, *ratios.values(), validation_ratio, *intervals, f"{score.fit_seconds:.1f}"])
    for peer, pairs in score_pairs.items():
        loss_ratio = geometric_mean(score.loss / peer_score.loss for score, peer_score in pairs)
        error_ratio = geometric_mean(score.error / peer_score.error for score, peer_score in pairs)
        print(
            f"Geometric mean ratio to {peer} on {len(pairs)} datasets: loss {loss_ratio:.3f}, error {error_ratio:.3f}; "
            f"lower loss on {sum(score.loss < peer_score.loss for score, peer_score in pairs)}"
        )


if __name__ == "__main__":
    main()
