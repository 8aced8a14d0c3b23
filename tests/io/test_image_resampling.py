import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from nntrain.io.image_decoding import ImageFormat, convert_array

source_sides = st.integers(90, 400)
sides = st.integers(1, 300)


@settings(deadline=None, max_examples=60, derandomize=True)
@given(st.tuples(source_sides, source_sides), st.tuples(sides, sides), st.sampled_from([1, 3]), st.booleans())
def test_resized_pixels_are_identical_to_those_of_pillow(source_size, size, channels, is_cropped):
    pixels = np.random.default_rng(0).integers(0, 256, (*source_size, channels), np.uint8)
    pixels[:40, :40] = 255
    resize = ImageOps.fit if is_cropped else Image.Image.resize
    expected = resize(Image.fromarray(pixels.squeeze()), size[::-1], Image.Resampling.BILINEAR)
    actual = convert_array(pixels, ImageFormat(size, channels, 8), "crop" if is_cropped else "stretch")
    assert np.array_equal(actual, np.atleast_3d(np.asarray(expected)))
