"""Data loading rejects corrupt files, files that exceed a size limit, and files with external references."""

import gzip
import io
import zipfile

import h5py
import numpy as np
import pytest

from nntrain.errors import DataError
from nntrain.io import csv_reader, limits
from nntrain.preprocessing import type_inference

INPUTS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def add_external_link(file, external_path):
    file["inputs"] = h5py.ExternalLink(external_path, "inputs")


def add_soft_link(file, external_path):
    file["external"] = h5py.ExternalLink(external_path, "/")
    file["inputs"] = h5py.SoftLink("/external/inputs")


def add_external_storage(file, external_path):
    file.create_dataset("inputs", (4, 3), "f4", external=[(str(external_path), 0, 48)])


def add_virtual_dataset(file, external_path):
    layout = h5py.VirtualLayout((4, 3), "f4")
    layout[:] = h5py.VirtualSource(str(external_path), "inputs", (4, 3))
    file.create_virtual_dataset("inputs", layout)


@pytest.mark.parametrize("add_reference", [add_external_link, add_soft_link, add_external_storage, add_virtual_dataset])
def test_hdf5_reference_to_external_file_is_rejected(load_test_splits, tmp_path, add_reference):
    external_path = tmp_path / "external.h5"
    with h5py.File(external_path, "w") as external_file, h5py.File(tmp_path / "a.h5", "w") as file:
        external_file["inputs"] = INPUTS
        file["targets"] = [0, 1, 0, 1]
        add_reference(file, external_path)
    with pytest.raises(DataError, match="links are not followed"):
        load_test_splits(tmp_path / "a.h5")


def test_unallocated_terabyte_hdf5_dataset_is_rejected(load_test_splits, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("inputs", (10**10, 100), "f4", chunks=(10, 100))
    with pytest.raises(DataError, match="GB, but stores 0 bytes"):
        load_test_splits(tmp_path / "a.h5")


def test_npz_header_declaring_terabytes_is_rejected(load_test_splits, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("inputs.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**10, 100)})
    with pytest.raises(DataError, match=r"requires 4,000\.00 GB"):
        load_test_splits(tmp_path / "a.npz")


def test_pickled_arrays_are_rejected(load_test_splits):
    buffer = io.BytesIO()
    np.savez(buffer, inputs=INPUTS[:2], targets=np.array(["a", "b"], object))
    with pytest.raises(DataError, match="pickled"):
        load_test_splits(buffer.getvalue())


@pytest.mark.parametrize("magic_bytes", [b"PAR1\x15", b"\x89HDF\r\n", b"PK\3\4", b"\x93NUMPY", b"\xd0\xcf\x11\xe0"])
def test_corrupt_binary_file_error_reports_file_name(load_test_splits, magic_bytes):
    with pytest.raises(DataError, match=r"table\.csv cannot be read as"):
        load_test_splits(magic_bytes + bytes(range(200)))


def test_column_count_over_limit_is_rejected(load_test_splits):
    with pytest.raises(DataError, match="100,001 columns exceed the limit"):
        load_test_splits(["y" + ",x" * 100_000, "1" + ",1" * 100_000])


def test_line_length_over_limit_is_rejected(load_test_splits):
    with pytest.raises(DataError, match="line 1 exceeds the limit"):
        load_test_splits(gzip.compress(b"1" * (csv_reader.MAX_ROW_BYTES * 2), 1))


def test_category_count_over_limit_is_rejected(load_test_splits, monkeypatch):
    monkeypatch.setattr(type_inference, "MAX_CATEGORIES", 10)
    with pytest.raises(DataError, match="exceeds the limit of 10 categories"):
        load_test_splits(["x,y", *(f"k{row},{row % 2}" for row in range(11))])


def test_gzip_that_decompresses_past_memory_limit_is_rejected(load_test_splits, monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 1 << 25)
    with pytest.raises(DataError, match="which are streamed"):
        load_test_splits(gzip.compress(b"x,y\n" + b"1.5,a\n" * 2_000_000, 1))
