import logging
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

import nntrain
from nntrain.errors import DataError
from nntrain.io import images, limits
from nntrain.io.images import convert_images, is_image_source, read_images, stream_images
from nntrain.io.split_directories import find_split_directories
from tests.commands import assert_error, run_cli


def make_random_pixels(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if image is None:
        image = make_random_pixels(4, 6)
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(path, **options)
    return path


def create_image_files(directory, *names):
    for name in names:
        save_image(directory / name)
    return directory


def test_labels_come_from_directories_in_natural_order_ignoring_system_files(tmp_path, caplog):
    create_image_files(tmp_path, "dog/10.png", "dog/2.PNG", "cat/more/a.png", "01/x.png", "preview.png")
    create_image_files(tmp_path, "cat/.hidden.png", ".cache/x.png", "__MACOSX/cat/a.png")
    (tmp_path / "cat/Thumbs.db").write_text("text")
    (tmp_path / "cat/notes.txt").write_text("text")
    (tmp_path / "bird").mkdir()
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    with caplog.at_level(logging.INFO, "nntrain"):
        batch = read_images(tmp_path)
    assert batch.names.tolist() == ["01/x.png", "cat/more/a.png", "dog/2.PNG", "dog/10.png"]
    assert batch.labels.tolist() == ["01", "cat", "dog", "dog"]
    assert batch.pixels.shape == (4, 4, 6, 1)
    assert "(1, such as notes.txt)" in caplog.text
    assert "(1, such as preview.png)" in caplog.text
    assert "no images in the class directories bird" in caplog.text


@pytest.mark.parametrize(("relative_path", "expected_names"), [(".", ["a.png", "b.png"]), ("b.png", ["b.png"])])
def test_flat_directory_and_single_file_have_names_but_no_labels(tmp_path, relative_path, expected_names):
    batch = read_images(create_image_files(tmp_path, "b.png", "a.png") / relative_path)
    assert batch.names.tolist() == expected_names
    assert batch.labels is None


def test_labels_are_nfc_normalized_with_undecodable_bytes_escaped(tmp_path):
    create_image_files(tmp_path, "cafe\u0301/a.png", os.fsdecode(b"th\xe9/a.png"))
    assert read_images(tmp_path).labels.tolist() == ["caf\u00e9", "th\\xe9"]


@pytest.mark.parametrize("suffix", ["png", "bmp", "tiff", "ppm", "tga", "webp", "jp2"])
def test_lossless_formats_round_trip_exactly(tmp_path, suffix):
    pixels = make_random_pixels(5, 7, 3)
    path = save_image(tmp_path / f"a.{suffix}", pixels, lossless=True)
    assert np.array_equal(read_images(path).pixels[0], pixels)


@pytest.mark.parametrize(
    ("mode", "suffix", "channels"),
    [("1", "png", 1), ("LA", "png", 1), ("P", "png", 1), ("P", "gif", 1), ("RGBA", "png", 3), ("CMYK", "tiff", 3)],
)
def test_color_modes_decode_to_grayscale_or_rgb(tmp_path, mode, suffix, channels):
    pixels = np.where(make_random_pixels(5, 7) > 127, 255, 0).astype(np.uint8)
    path = save_image(tmp_path / f"a.{suffix}", Image.fromarray(pixels).convert(mode))
    assert np.array_equal(read_images(path).pixels[0], np.stack([pixels] * channels, axis=-1))


def test_palette_decodes_to_rgb_with_transparent_entry_as_white(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    image.putpalette([200, 10, 20, 0, 0, 0])
    path = save_image(tmp_path / "a.png", image, transparency=1)
    assert read_images(path).pixels.tolist() == [[[[200, 10, 20], [255, 255, 255]]]]


@pytest.mark.parametrize(("luminance", "expected"), [(0, [0, 127, 255]), (255, [255, 128, 0])])
def test_alpha_only_image_is_composited_on_contrasting_background(tmp_path, luminance, expected):
    pixels = np.array([[[luminance, 255], [luminance, 128], [luminance, 0]]], np.uint8)
    assert read_images(save_image(tmp_path / "a.png", pixels)).pixels.ravel().tolist() == expected


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_16_bit_image_is_preserved_and_8_bit_images_are_rescaled_to_match(tmp_path, suffix):
    pixels_16_bit = make_random_pixels(4, 6, dtype=np.uint16)
    pixels_8_bit = make_random_pixels(4, 6)
    path = save_image(tmp_path / f"a.{suffix}", pixels_16_bit)
    save_image(tmp_path / "b.png", pixels_8_bit)
    decoded = read_images(tmp_path).pixels
    assert decoded.dtype == np.uint16
    assert np.array_equal(decoded[..., 0], [pixels_16_bit, pixels_8_bit.astype(int) * 257])
    assert np.array_equal(read_images(path, depth=8).pixels[0, ..., 0], np.rint(pixels_16_bit / 257))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    expected = np.kron(make_random_pixels(2, 3), np.ones((8, 8), np.uint8))
    flipped_axes = {1: (), 2: 1, 3: (0, 1), 4: 0, 5: (), 6: 0, 7: (0, 1), 8: 1}[orientation]
    stored_pixels = np.flip(expected.T if orientation > 4 else expected, flipped_axes)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / f"a.{suffix}", stored_pixels, exif=exif, lossless=True)
    np.testing.assert_allclose(read_images(path, channels=1).pixels[0, ..., 0], expected, atol=2)


def test_exif_orientation_is_applied_despite_malformed_tag(tmp_path):
    orientation_tag = struct.pack(">HHIHH", ExifTags.Base.Orientation, 3, 1, 6, 0)
    ascii_resolution_tag = struct.pack(">HHI4s", ExifTags.Base.YResolution, 2, 4, b"abc")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + orientation_tag + ascii_resolution_tag + bytes(4)
    path = save_image(tmp_path / "a.jpg", make_random_pixels(4, 6), exif=exif)
    assert read_images(path).pixels.shape == (1, 6, 4, 1)


def test_resize_modes_stretch_crop_or_pad_to_requested_size(tmp_path):
    stripes = np.tile(np.repeat(np.array([60, 120, 180], np.uint8), 30), (30, 1))
    path = save_image(tmp_path / "a.png", stripes)
    resized = {mode: read_images(path, (9, 9), resize=mode).pixels[0, ..., 0] for mode in ("stretch", "crop", "pad")}
    assert resized["stretch"][:, 1::3].tolist() == [[60, 120, 180]] * 9
    assert (resized["crop"][:, 1:-1] == 120).all()
    assert resized["pad"][:, 1::3].tolist() == [[0, 0, 0]] * 3 + [[60, 120, 180]] * 3 + [[0, 0, 0]] * 3


def test_default_size_is_median_and_large_images_are_downscaled(tmp_path, caplog):
    for index, size in enumerate([(10, 20), (12, 18), (300, 400)]):
        save_image(tmp_path / f"{index}.jpg", make_random_pixels(*size, 3))
    with caplog.at_level(logging.INFO, "nntrain"):
        assert read_images(tmp_path).pixels.shape == (3, 12, 20, 3)
    assert "resizing 3 of 3 images to 12x20" in caplog.text
    assert read_images(tmp_path / "2.jpg").pixels.shape == (1, 55, 74, 3)
    assert read_images(tmp_path / "2.jpg", size=(300, 400)).pixels.shape == (1, 300, 400, 3)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    source_size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    source_format=st.sampled_from([(1, np.uint8), (3, np.uint8), (1, np.uint16)]),
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    channels=st.sampled_from([1, 3]),
    depth=st.sampled_from([8, 16]),
    resize=st.sampled_from(["stretch", "crop", "pad"]),
)
def test_file_and_array_convert_identically_to_any_format(
    tmp_path_factory, source_size, source_format, size, channels, depth, resize
):
    source_channels, source_dtype = source_format
    pixels = make_random_pixels(*source_size, source_channels, dtype=source_dtype)
    path = save_image(tmp_path_factory.mktemp("images") / "a.png", pixels if source_channels == 3 else pixels[..., 0])
    decoded = read_images(path, size, channels, depth, resize).pixels
    assert decoded.shape == (1, *size, channels)
    assert decoded.itemsize * 8 == depth
    assert np.array_equal(decoded, convert_images(path, pixels[None], size, channels, depth, resize))


def test_stream_images_matches_read_images_and_includes_unlabeled_files_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "BATCH_BYTES", 1)
    for index in range(20):
        # The files are large enough to be decoded in the thread pool.
        save_image(tmp_path / f"{index % 2}/{index}.png", make_random_pixels(100, 100) + index)
    save_image(tmp_path / "unlabeled.png")
    expected = read_images(tmp_path, (8, 8))
    batches = list(stream_images(tmp_path, (8, 8), 1, labeled=True))
    assert len(batches) == 3
    for field in ("pixels", "labels", "names"):
        assert np.array_equal(np.concatenate([getattr(batch, field) for batch in batches]), getattr(expected, field))
    assert sum(len(batch.names) for batch in stream_images(tmp_path, (8, 8), 1)) == 21


@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "bmp", "tiff", "webp"])
@pytest.mark.parametrize("size_fraction", [0, 0.01, 0.5])
def test_truncated_image_error_names_file(tmp_path, suffix, size_fraction):
    save_image(tmp_path / "cat/valid.png")
    path = save_image(tmp_path / f"cat/truncated.{suffix}", make_random_pixels(40, 40, 3))
    os.truncate(path, int(size_fraction * path.stat().st_size))
    with pytest.raises(DataError, match=rf"cat/truncated\.{suffix}: "):
        read_images(tmp_path)


def test_unreadable_images_raise_instead_of_being_skipped(tmp_path):
    create_image_files(tmp_path, "heic/a.png", "broken_link/a.png")
    (tmp_path / "heic/b.heic").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "broken_link/b.png").symlink_to("missing.png")
    save_image(tmp_path / "float/b.tiff", np.full((2, 2), 0.5, np.float32))
    (tmp_path / "empty").mkdir()
    messages = {"heic": "save it as PNG", "broken_link": "No such file", "float": "npz", "empty": "no images found"}
    for directory_name, message in messages.items():
        with pytest.raises(DataError, match=message):
            read_images(tmp_path / directory_name)


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_pixel_limit_is_enforced_from_header(tmp_path, side):
    path = save_image(tmp_path / "a.png")
    original = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + original[24:29]
    path.write_bytes(original[:12] + header + struct.pack(">I", zlib.crc32(header)) + original[33:])
    with pytest.raises(DataError, match="limit of 120,000,000 pixels"):
        read_images(path)


def test_images_over_half_of_process_memory_limit_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 10**8)
    with pytest.raises(
        DataError, match=r"8000x8000x1 requires 0\.06 GB, which exceeds half of the 0\.1 GB memory limit"
    ):
        read_images(save_image(tmp_path / "a.png"), size=(8000, 8000))


def test_memory_limit_is_checked_before_decoding(tmp_path):
    with pytest.raises(DataError, match=r"exceeds half of the .* GB memory limit"):
        read_images(save_image(tmp_path / "a.png"), size=(10**7, 10**7))


@pytest.mark.parametrize(
    ("files", "expected_splits"),
    [
        (["train/cat/a.png", "test/cat/a.png"], {"train": "train", "test": "test"}),
        (["set/Training/cat/a.png", "set/val/cat/a.png"], {"train": "set/Training", "validation": "set/val"}),
        (["seg_train/cat/a.png", "seg_test/cat/a.png", "extra/a.png"], {"train": "seg_train", "test": "seg_test"}),
        (["train/a.png", "test/a.png"], {"train": "train", "test": "test"}),
        (["train/a.png", "bus/a.png"], {}),
        (["train/steam/a.png", "bus/red/a.png"], {}),
        (["train/a.png"], {}),
        (["cat/images/a.png", "dog/images/a.png"], {}),
        (["cat/old/a.png", "cat/new/a.png", "dog/old/a.png", "dog/new/a.png", "bird/a.png"], {}),
        (["train/cat/a.png", "train/dog/a.png", "eval/cat/a.png"], {"train": "train", "validation": "eval"}),
        (["train/cat/a.png", "train/dog/a.png", "eval/a.png"], {"train": "train", "test": "eval"}),
    ],
)
def test_split_directories_are_distinguished_from_class_directories(tmp_path, files, expected_splits):
    expected = {split: tmp_path / name for split, name in expected_splits.items()}
    assert find_split_directories(create_image_files(tmp_path, *files)) == expected


def create_split_directories(directory, names):
    return create_image_files(directory, *(f"{name}/{label}/a.png" for name in names for label in ("cat", "dog")))


@pytest.mark.parametrize(
    "names",
    [
        {"train": "train", "validation": "eval"},
        {"train": "Training", "test": "holdout"},
        {"train": "TrainSet", "validation": "ValSet", "test": "TestSet"},
        {"train": "train", "validation": "evaluation", "test": "test"},
        {"train": "train", "validation": "val", "test": "eval"},
        {"train": "seg_train", "test": "other"},
        {"train": "learn", "test": "test"},
        {"train": "myTrain", "validation": "EVAL2017", "test": "held-out"},
    ],
    ids=str,
)
def test_sibling_directories_with_the_same_classes_are_splits(tmp_path, names):
    create_split_directories(tmp_path, names.values())
    assert find_split_directories(tmp_path) == {split: tmp_path / name for split, name in names.items()}


def test_class_directories_that_contain_splits_are_not_splits(tmp_path):
    create_image_files(tmp_path, *(f"{label}/{name}/a.png" for label in ("cat", "dog") for name in ("train", "test")))
    assert find_split_directories(tmp_path) == {}


@pytest.mark.parametrize("names", [("strain_a", "control"), ("intestine", "liver")])
def test_role_inside_another_word_does_not_identify_a_split(tmp_path, names):
    create_split_directories(tmp_path, names)
    with pytest.raises(DataError, match="do not identify their roles"):
        find_split_directories(tmp_path)


def test_directories_without_images_are_not_splits(tmp_path):
    for partition in ("year=1/month=1", "year=1/month=2", "year=2/month=1", "year=2/month=2"):
        (tmp_path / partition).mkdir(parents=True)
        (tmp_path / partition / "part.parquet").touch()
    assert find_split_directories(tmp_path) == {}


def test_ambiguous_split_roles_raise_an_error_whose_hints_work(working_directory):
    create_split_directories(working_directory / "set", ["north", "south"])
    arguments = ["fit", "data.train=set", "model.layers=[]", "training.epochs=1", "data.validation=0", "--out", "run"]
    assert_error(run_cli(*arguments), 3, f"data.train={working_directory}/set/north data.test=")
    for overrides, expected_class in [
        (["data.train=set/north", "data.test=set/south"], "cat"),
        (["data.classes=[north, south]"], "north"),
    ]:
        assert run_cli(*arguments, *overrides).exit_code == 0
        rows = run_cli("predict", "run", "set").parse_csv()
        assert len(rows) == 4
        assert f"probability_{expected_class}" in rows[0]
    assert run_cli("eval", "run", "set", "--json").parse_json()["rows"] == 4
    assert nntrain.load("run").predict("set")["file"][0] == "north/cat/a.png"


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_16_bit_white_is_zero_tiff_is_inverted(tmp_path, compression):
    stored = make_random_pixels(4, 6, dtype=np.uint16)
    tags = {ExifTags.Base.PhotometricInterpretation: 0, ExifTags.Base.Orientation: 3}
    path = save_image(tmp_path / "a.tif", stored, tiffinfo=tags, compression=compression)
    assert np.array_equal(read_images(path).pixels[0, :, :, 0], 65535 - stored[::-1, ::-1])


@pytest.mark.parametrize("options", [{}, {"rle": True}, {"orientation": 1}])
def test_tga_is_decoded_exactly(tmp_path, options):
    pixels = make_random_pixels(4, 6, 3)
    assert np.array_equal(read_images(save_image(tmp_path / "a.tga", pixels, **options)).pixels[0], pixels)


@pytest.mark.parametrize("wrapper", ["pets", "train", "seg_test/seg_test"])
def test_wrapper_directory_is_not_treated_as_class(tmp_path, wrapper):
    batch = read_images(create_image_files(tmp_path, f"{wrapper}/cat/a.png", f"{wrapper}/dog/a.png"))
    assert batch.labels.tolist() == ["cat", "dog"]
    assert batch.names[0] == f"{wrapper}/cat/a.png"


def test_is_image_source_accepts_directories_and_image_suffixes(tmp_path):
    assert is_image_source(tmp_path)
    assert is_image_source(tmp_path / "a.JPG")
    assert not is_image_source(tmp_path / "a.csv")


def test_importing_image_readers_does_not_import_pillow():
    script = "import sys, nntrain.io.idx, nntrain.io.images; assert 'PIL' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
