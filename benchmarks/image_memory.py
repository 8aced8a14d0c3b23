"""Measure the peak memory of each command on 10,000 photos at 224 x 224, with a network of negligible size.

python benchmarks/image_memory.py DIRECTORY    the photos are random crops of those in its class directories
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from measurement import NNTRAIN_COMMAND, measure_process, print_header, print_row
from PIL import Image

from nntrain.io.image_directories import list_images

PHOTO_COUNT = 10_000
SIDE = 224
MAX_MARGIN = 24
SETTINGS = {
    "model": {"layers": [{"type": "average_pool", "size": 28}]},
    "training": {"epochs": 1, "batch_size": 16, "threads": 1},
}


def write_photos(source: Path, directory: Path) -> None:
    """Write about `PHOTO_COUNT` crops of the images in `source` to `directory`, as photos/ and as labels.csv."""
    rng = np.random.default_rng(0)
    rows = [("photo", "label")]
    files = list_images(source, labeled=True)
    for file, indices in zip(files, np.array_split(np.arange(PHOTO_COUNT), len(files)), strict=True):
        image = Image.open(file.path).convert("RGB").resize((SIDE + MAX_MARGIN, SIDE + MAX_MARGIN))
        (directory / f"photos/{file.label}").mkdir(parents=True, exist_ok=True)
        for index in indices:
            left, top = rng.integers(MAX_MARGIN, size=2).tolist()
            name = f"photos/{file.label}/{index}.jpg"
            image.crop((left, top, left + SIDE, top + SIDE)).save(directory / name)
            rows.append((name, file.label))
    with open(directory / "labels.csv", "w", newline="") as table:
        csv.writer(table).writerows(rows)


def main(source: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_photos(source, directory)
        config = directory / "config.yaml"
        config.write_text(json.dumps({"data": {"train": "photos", "size": [SIDE, SIDE]}, **SETTINGS}))
        table = directory / "labels.csv"
        run = directory / "run"
        commands = {
            "`fit`, directories": ["fit", config, "--out", directory / "directories"],
            "`fit`, table": ["fit", config, f"data.train={table}", "data.target=label", "--out", run],
            "`cv --folds 2`": ["cv", config, "--folds", 2, "--out", directory / "cv"],
            "`predict`, table": ["predict", run, table],
            "`report`": ["report", run],
        }
        print_header(["Command", "Time", "Peak memory"])
        for title, arguments in commands.items():
            measurement = measure_process(*NNTRAIN_COMMAND, *arguments)
            print_row([title, f"{measurement.seconds:.1f} s", f"{measurement.peak_megabytes:,.0f} MB"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
