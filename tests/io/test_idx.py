import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from nntrain.errors import DataError
from nntrain.io.idx import is_idx, read_idx
from nntrain.io.split_directories import find_split_directories

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 5), np.uint8)


def encode_idx(values, type_code=0x08, shape=None):
    shape = shape or values.shape
    return struct.pack(f">4B{len(shape)}I", 0, 0, type_code, len(shape), *shape) + values.tobytes()


def write_file(path, content):
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


@pytest.mark.parametrize(
    ("images_name", "labels_name"),
    [
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
        ("train-images-idx3-ubyte", "train-labels-idx1-ubyte.gz"),
        ("t10k-images.idx3-ubyte", "t10k-labels.idx1-ubyte"),
        ("imagenet-images.idx.gz", "imagenet-labels.idx"),
    ],
)
def test_read_idx_loads_labels_from_matching_file(tmp_path, images_name, labels_name):
    path = write_file(tmp_path / images_name, encode_idx(PIXELS))
    assert is_idx(path)
    assert read_idx(path).labels is None
    write_file(tmp_path / labels_name, encode_idx(np.array([7, 0, 10], np.uint8)))
    batch = read_idx(path)
    assert np.array_equal(batch.pixels, PIXELS[..., None])
    assert batch.pixels.dtype == np.uint8
    assert batch.labels.tolist() == [7, 0, 10]


def test_multibyte_values_are_read_as_big_endian(tmp_path):
    values = (PIXELS.astype(int) - 300).astype(">i2")
    path = write_file(tmp_path / "images", encode_idx(values, type_code=0x0B))
    assert np.array_equal(read_idx(path).pixels[..., 0], values)


def test_is_idx_is_false_for_other_files_directories_and_missing_paths(tmp_path):
    paths = [
        write_file(tmp_path / "a.csv", b"x,y\n"),
        write_file(tmp_path / "a.csv.gz", b"x,y\n"),
        write_file(tmp_path / "empty", b""),
        tmp_path,
        tmp_path / "missing",
    ]
    assert list(filter(is_idx, paths)) == []


@pytest.mark.parametrize("name", ["images", "images.gz"])
@pytest.mark.parametrize(
    "content",
    [
        pytest.param(encode_idx(PIXELS)[:-1], id="truncated data"),
        pytest.param(encode_idx(PIXELS) + b"\0", id="trailing byte"),
        pytest.param(encode_idx(PIXELS)[:9], id="truncated header"),
        pytest.param(encode_idx(PIXELS, shape=(2**32 - 1,) * 3), id="oversized shape"),
        pytest.param(encode_idx(PIXELS[:0]), id="empty array"),
    ],
)
def test_header_inconsistent_with_file_length_is_rejected(tmp_path, name, content):
    with pytest.raises(DataError, match=f"{name}: .*download or copy the file again"):
        read_idx(write_file(tmp_path / name, content))


def test_flipped_bit_fails_gzip_checksum(tmp_path):
    compressed = bytearray(gzip.compress(encode_idx(PIXELS), 0))
    compressed[-12] ^= 1
    (tmp_path / "images.gz").write_bytes(compressed)
    with pytest.raises(DataError, match="CRC"):
        read_idx(tmp_path / "images.gz")


def test_label_count_mismatch_error_names_labels_file(tmp_path):
    write_file(tmp_path / "labels", encode_idx(np.zeros(2, np.uint8)))
    with pytest.raises(DataError, match=r"labels: .* for 3 images"):
        read_idx(write_file(tmp_path / "images", encode_idx(PIXELS)))


def test_labels_file_is_rejected_as_images(tmp_path):
    with pytest.raises(DataError, match="specify the images file"):
        read_idx(write_file(tmp_path / "labels", encode_idx(np.zeros(2, np.uint8))))


def test_peak_memory_is_close_to_array_size(tmp_path):
    path = write_file(tmp_path / "images.gz", encode_idx(np.zeros((20_000, 28, 28), np.uint8)))
    tracemalloc.start()
    try:
        array_bytes = read_idx(path).pixels.nbytes
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.3 * array_bytes


def test_mnist_directory_is_detected_as_presplit_dataset(tmp_path):
    train_path = tmp_path / "train-images-idx3-ubyte.gz"
    test_path = tmp_path / "t10k-images-idx3-ubyte"
    for path in (train_path, train_path.with_suffix(""), test_path, tmp_path / "train-labels-idx1-ubyte.gz"):
        path.touch()
    assert find_split_directories(tmp_path) == {"train": train_path, "test": test_path}
