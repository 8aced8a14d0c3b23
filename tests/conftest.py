import os
from pathlib import Path

import pytest

# NumPy and the engine read these variables on import, so the fixtures below import nntrain lazily.
os.environ.setdefault("NNTRAIN_CHECK_BOUNDS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"  # the tests need no download, and must not depend on an earlier one
os.environ["HF_HUB_CACHE"] = os.devnull
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in the nntrain command


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def threads(request, monkeypatch):
    """Return a thread count, and make the engine use it even for workloads below its multithreading threshold."""
    monkeypatch.setattr("nntrain.network.executor.MIN_MACS_PER_THREAD", 1)
    monkeypatch.setattr("nntrain.network.passes.THREAD_WAKE_COST", 1)
    return request.param


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary working directory that holds only p.yaml, a small config for the penguins dataset."""
    from tests.commands import CONFIG

    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.yaml").write_text(CONFIG)
    return tmp_path


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a list of lines, a string or bytes to a temporary file, and returns its path."""

    def write_file(content, name="table.csv"):
        if isinstance(content, list):
            content = "\n".join(content) + "\n"
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def load_test_splits(write_file):
    """Return a function that loads `DataSplits` from a path or from file contents, with `data` block `settings`.

    By default there is no scaling and no validation split, so that the encoded values equal the file's cells.
    """
    from nntrain.config.data import DataSpec
    from tests.splits import build_splits

    def load_test_splits(content, **settings):
        path = content if isinstance(content, Path) else write_file(content)
        defaults = {"target": "y", "validation": 0, "scaling": "none"}
        return build_splits(DataSpec(train=path, **defaults | settings), "float64")

    return load_test_splits


@pytest.fixture
def read_inference_dataset(write_file):
    """Return a function that encodes `source`, which must fit in one batch, with the encoder of `splits`."""
    from nntrain.data.inference_data import read_batches

    def read_inference_dataset(splits, source, with_targets=False, **options):
        if isinstance(source, list) and isinstance(source[0], str):
            source = write_file(source, "new.csv")
        (batch,) = read_batches(splits.encoder, source, options, with_targets=with_targets)
        return batch.dataset

    return read_inference_dataset
