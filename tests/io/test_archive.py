import errno
import io
import json
import math
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from nntrain.errors import DataError, WriteError
from nntrain.io.archive import HEADER_BYTES, build_header, load_archive, save_archive
from nntrain.stored_format import FORMAT_VERSION

TREE = {"weights": np.arange(6, dtype=np.float32).reshape(2, 3), "best": math.inf, "labels": ["a", "b"]}
LEAF_STRATEGY = st.one_of(
    st.none(),
    st.integers(),
    st.floats(),
    st.text(),
    arrays(st.sampled_from(["f4", "f8", "i8", "u1", "?"]), array_shapes(min_dims=0, min_side=0)),
)
TREE_STRATEGY = st.recursive(
    LEAF_STRATEGY, lambda children: st.lists(children) | st.dictionaries(st.text(), children), max_leaves=8
)


@pytest.fixture
def archive_path(tmp_path):
    path = tmp_path / "model.h5"
    save_archive(path, "model", TREE)
    return path


@settings(derandomize=True, max_examples=50, deadline=None)
@given(TREE_STRATEGY)
def test_arbitrary_tree_round_trips(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree.h5"
    save_archive(path, "model", {"tree": tree})
    loaded = load_archive(path, "model")["tree"]
    np.testing.assert_equal(loaded, tree)
    assert repr(loaded) == repr(tree)


def test_archive_is_valid_hdf5_with_user_strings_only_in_manifest(archive_path):
    tree = {"km/h": np.ones(2), "categories": [f"value {index}" for index in range(5000)]}
    save_archive(archive_path, "model", tree)
    with h5py.File(archive_path) as file:
        names = []
        file.visit(names.append)
        assert names == ["arrays", "arrays/0", "manifest"]
        assert not file.attrs
        assert json.loads(file["manifest"][...].tobytes())["arrays"] == [["km/h"]]
    np.testing.assert_equal(load_archive(archive_path, "model"), tree)


def test_single_bit_flips_are_detected(archive_path):
    content = archive_path.read_bytes()
    for offset in [*range(130), *range(130, len(content), 61)]:
        corrupted = bytearray(content)
        corrupted[offset] ^= 1 << (offset % 8)
        archive_path.write_bytes(corrupted)
        with pytest.raises(DataError, match=r"corrupt|truncated|is newer than|not a model"):
            load_archive(archive_path, "model")


@pytest.mark.parametrize(
    ("modify_content", "message"),
    [
        (lambda content: content[:-100], "the file is truncated"),
        (lambda content: content[:-8] + b"\xff" * 8, "checksum does not match"),
        (
            lambda content: content.replace(b"format %d" % FORMAT_VERSION, b"format %d" % (FORMAT_VERSION + 1)),
            f"format {FORMAT_VERSION + 1} is newer.*upgrade",
        ),
        (lambda content: content[HEADER_BYTES:], "not an nntrain model"),
        (lambda content: b"", "not an nntrain model"),
        (lambda content: content.replace(b"nntrain model", b"nntrain checkpoint"), "a checkpoint, not a model"),
    ],
    ids=["truncated", "overwritten", "newer format", "no header", "empty", "wrong kind"],
)
def test_invalid_file_is_rejected_with_cause(archive_path, modify_content, message):
    archive_path.write_bytes(modify_content(archive_path.read_bytes()))
    with pytest.raises(DataError, match=message):
        load_archive(archive_path, "model")


def create_virtual_dataset(group):
    layout = h5py.VirtualLayout((6,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "data", (6,))
    group.create_virtual_dataset("0", layout)


@pytest.mark.parametrize(
    ("create_entry", "message"),
    [
        (lambda group: group.update({"0": h5py.ExternalLink("other.h5", "data")}), "is a soft or external link"),
        (lambda group: group.update({"0": h5py.SoftLink("/manifest")}), "is a soft or external link"),
        (lambda group: group.create_dataset("0", (6,), "f4", external=[("other.bin", 0, 24)]), "in another file"),
        (create_virtual_dataset, "in another file"),
        (lambda group: group.create_dataset("0", (10**12,), "f4", chunks=(1024,)), "declares 4,000,000,000,000 bytes"),
        (
            lambda group: group.create_dataset("0", data=np.ones(6), compression="gzip"),
            "not a contiguous numeric array",
        ),
        (lambda group: group.create_dataset("0", data=["text"]), "not a contiguous numeric array"),
        (lambda group: None, "entry 0 is missing"),
    ],
    ids=["external link", "soft link", "external storage", "virtual", "oversized", "compressed", "string", "missing"],
)
def test_unsupported_hdf5_entry_is_rejected_despite_valid_checksum(archive_path, create_entry, message, monkeypatch):
    monkeypatch.chdir(archive_path.parent)
    body = io.BytesIO(archive_path.read_bytes()[HEADER_BYTES:])
    with h5py.File(body, "r+") as file:
        del file["arrays/0"]
        create_entry(file["arrays"])
    archive_path.write_bytes(build_header("model", body.getvalue()) + body.getvalue())
    with pytest.raises(DataError, match=message):
        load_archive(archive_path, "model")


def test_failed_write_preserves_previous_file(archive_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(WriteError, match="No space left"):
        save_archive(archive_path, "model", {"weights": np.zeros(3)})
    np.testing.assert_equal(load_archive(archive_path, "model"), TREE)
    assert os.listdir(archive_path.parent) == ["model.h5"]


def test_open_reader_sees_previous_contents_after_save(archive_path):
    with h5py.File(archive_path) as file:
        save_archive(archive_path, "model", {"weights": np.zeros(3)})
        np.testing.assert_equal(file["arrays/0"][...], TREE["weights"])


SAVE_UNDER_LIMIT = """
import pathlib, resource, sys, numpy
from nntrain.io.archive import save_archive
tree = {str(index): numpy.zeros(1 << 21) for index in range(4)}
limit = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (24 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    save_archive(pathlib.Path(sys.argv[1]), "checkpoint", tree)
except MemoryError:
    print("MemoryError")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
def test_saving_without_enough_memory_raises_only_memory_error(tmp_path):
    command = [sys.executable, "-c", SAVE_UNDER_LIMIT, tmp_path / "checkpoint.h5"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == ("MemoryError\n", "")
