"""Read a data file for the peers, with the fastest pandas engine and known column types.

`python -m peers.pandas_io DATA` prints `DataFrame.describe`, as the baseline for `nntrain init`.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

PHOTO_SIZE = (32, 32)
MIN_PYARROW_BYTES = 1 << 20  # above this file size, the pyarrow engine amortizes its start-up cost


def read_frame(path: Path) -> pd.DataFrame:
    suffix = path.name.partition(".")[2]
    if suffix in ("csv", "tsv", "csv.gz"):
        dtypes = dict.fromkeys(["category_0", "category_1"], "category")
        engine = "pyarrow" if path.stat().st_size > MIN_PYARROW_BYTES else "c"
        return pd.read_csv(path, sep="\t" if suffix == "tsv" else ",", engine=engine, dtype=dtypes)
    if suffix == "txt":
        return pd.read_csv(path, sep=r"\s+")
    if suffix == "xlsx":
        return pd.read_excel(path, engine="calamine")
    if suffix == "parquet":
        return pd.read_parquet(path)
    inputs, targets = {"images": _read_images, "jpeg": _read_photos}.get(suffix, _read_arrays)(path)
    return pd.DataFrame(inputs, copy=False).add_prefix("number_").assign(y=targets)


def _read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if path.suffix == ".npz":
        arrays = np.load(path)
    else:
        import h5py

        arrays = h5py.File(path)
    return arrays["inputs"][:], arrays["targets"][:]


def _read_images(directory: Path) -> tuple[np.ndarray, list[str]]:
    from PIL import Image

    paths = sorted(directory.glob("*/*"))
    pixels = np.array([np.asarray(Image.open(path)).ravel() for path in paths], np.float32)
    return pixels, [path.parent.name for path in paths]


def _read_photos(directory: Path) -> tuple[np.ndarray, list[str]]:
    """Decode JPEG files on all cores at a reduced scale, and resize them to `PHOTO_SIZE`."""
    from concurrent.futures import ThreadPoolExecutor

    from PIL import Image

    def read_photo(path: Path) -> np.ndarray:
        image = Image.open(path)
        image.draft("RGB", PHOTO_SIZE)
        return np.asarray(image.resize(PHOTO_SIZE, Image.Resampling.BILINEAR)).ravel()

    paths = sorted(directory.glob("*/*"))
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        return np.array(list(pool.map(read_photo, paths)), np.float32), [path.parent.name for path in paths]


def find_columns(frame: pd.DataFrame, prefix: str) -> list[str]:
    return [name for name in frame.columns if name.startswith(prefix)]


if __name__ == "__main__":
    print(read_frame(Path(sys.argv[1])).describe(include="all"))
