"""Time `nntrain fit` with `training.time_limit` from start to exit, and print a Markdown table.

Each DATA is a table whose target column is --target, or a directory of photos. An untimed fit first fills the caches.
A limit is kept if the fit exceeds it by at most 10% or one second. The exit code is 1 if one is not.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import yaml
from measurement import describe_hardware

CONFIG_ERROR_EXIT_CODE = 2


class TimedFit(NamedTuple):
    seconds: float
    plan: str
    validation_loss: float | None  # the log loss or the RMSE; None if the limit was rejected


def time_fit(data: Path, target: str, limit: float) -> TimedFit:
    with tempfile.TemporaryDirectory() as directory:
        settings = [f"data.train={data.resolve()}", f"training.time_limit={limit}"]
        if not data.is_dir():
            settings.append(f"data.target={target}")
        command = [sys.executable, "-m", "nntrain", "fit", *settings, "--out", "run", "--json", "--quiet"]
        start = time.monotonic()
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
        seconds = time.monotonic() - start
        if process.returncode == CONFIG_ERROR_EXIT_CODE and "training.time_limit" in process.stderr:
            return TimedFit(seconds, process.stderr.strip().partition("training.time_limit: ")[2], None)
        if process.returncode:
            sys.exit(process.stderr)
        metrics = json.loads(process.stdout)["validation"]
        plan = describe_plan(yaml.safe_load(Path(directory, "run", "config.yaml").read_text()))
    return TimedFit(seconds, plan, metrics["log_loss"] if "log_loss" in metrics else metrics["rmse"])


def describe_plan(settings: dict) -> str:
    model = settings["model"]
    parts = [f"{settings['training']['epochs']} epochs", f"{model['ensemble']} members"]
    if portfolio := model.get("portfolio"):
        parts.append(f"{len(portfolio['candidates'])} candidates")
    if "fine_tune" in model:
        parts.append(f"{'fine-tuned' if model['fine_tune'] else 'frozen'} at {settings['data'].get('size')}")
    if cutoffs := settings["training"].get("cutoffs", {}).get("networks"):
        parts.append(f"{len(cutoffs)} networks cut off")
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, metavar="DATA")
    parser.add_argument("--target", default="target")
    parser.add_argument("--limits", nargs="+", type=float, default=[5, 30, 120], metavar="SECONDS")
    options = parser.parse_args()
    print(f"{describe_hardware()}\n")
    print("| Data | Limit | Time | Kept | Validation loss | Plan |\n| --- | --- | --- | --- | --- | --- |")
    overrun_count = 0
    for data in options.data:
        time_fit(data, options.target, min(options.limits))
        for limit in options.limits:
            fit = time_fit(data, options.target, limit)
            is_kept = fit.seconds <= limit + max(0.1 * limit, 1)
            overrun_count += not is_kept
            loss = "rejected" if fit.validation_loss is None else f"{fit.validation_loss:.4g}"
            cells = [data, f"{limit:g} s", f"{fit.seconds:.1f} s", "yes" if is_kept else "no", loss, fit.plan]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    sys.exit(1 if overrun_count else 0)


if __name__ == "__main__":
    main()
