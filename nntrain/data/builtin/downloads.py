"""Public datasets, downloaded with pooch and verified against their published checksums."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nntrain.errors import DataError, WriteError

# Called with the file name, the downloaded byte count and the total byte count (0 if unknown).
type ProgressCallback = Callable[[str, int, int], None]


@dataclass(frozen=True)
class PublicDataset:
    """Describes a download. `checksums` maps each file name to `algorithm:digest`, and every mirror has all files."""

    summary: str
    mirrors: tuple[str, ...]
    checksums: dict[str, str]


PUBLIC_DATASETS = {
    "mnist": PublicDataset(
        "70,000 handwritten digits, 28x28 grayscale, by LeCun, Cortes and Burges (downloaded).",
        ("https://storage.googleapis.com/cvdf-datasets/mnist", "https://ossci-datasets.s3.amazonaws.com/mnist"),
        {
            "train-images-idx3-ubyte.gz": "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion-mnist": PublicDataset(
        "70,000 images of clothing, 28x28 grayscale, by Zalando Research (downloaded).",
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        ),
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
}


def download_dataset(dataset: PublicDataset, output_directory: Path, on_progress: ProgressCallback) -> list[Path]:
    """Download the files of `dataset` that are not in `output_directory`, and return the paths of all its files.

    An existing file is verified against its checksum, and is never overwritten.
    """
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    checksums = {output_directory / name: checksum for name, checksum in dataset.checksums.items()}
    for path, checksum in checksums.items():
        algorithm, digest = checksum.split(":")
        if path.exists() and pooch.file_hash(str(path), algorithm) != digest:
            raise WriteError(
                f"{path}: the existing file does not match the published {algorithm} checksum",
                hint="delete the file, or pass another output directory with -o",
            )
    output_directory.mkdir(parents=True, exist_ok=True)
    for path, checksum in checksums.items():
        if not path.exists():
            _download_file(dataset.mirrors, path, checksum, on_progress)
    return list(checksums)


def _download_file(mirrors: tuple[str, ...], path: Path, checksum: str, on_progress: ProgressCallback) -> None:
    """Download `path` from the first of `mirrors` that succeeds. pooch creates `path` only if `checksum` matches."""
    import pooch

    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        downloader = pooch.HTTPDownloader(progressbar=_ProgressAdapter(path.name, on_progress), chunk_size=2**16)
        try:
            pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader)
            return
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno:  # a file system error: network errors have no errno
                raise
            failures.append(f"  {url}: {_describe_failure(error)}")
    hint = f"Check the connection, pass another URL with --mirror, or copy the file into {path.parent} manually."
    raise DataError("\n".join([f"{path.name}: the download failed from every mirror", *failures, hint]))


def _describe_failure(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    return "the connection failed or was interrupted" if isinstance(error, OSError) else "the checksum does not match"


@dataclass
class _ProgressAdapter:
    """Adapts `on_progress` to pooch's progress bar interface, which consists of `total` and these three methods."""

    file_name: str
    on_progress: ProgressCallback
    total: int = 0
    downloaded_bytes: int = 0

    def update(self, byte_count: int) -> None:
        self.downloaded_bytes += byte_count
        # pooch reports the full chunk size for the last chunk too, so the sum can exceed `total`.
        completed_bytes = min(self.downloaded_bytes, self.total) if self.total else self.downloaded_bytes
        self.on_progress(self.file_name, completed_bytes, self.total)

    def reset(self) -> None:
        self.downloaded_bytes = 0

    def close(self) -> None:
        pass
