"""A small substitute for MNIST that needs no download."""

import numpy as np
from scipy.ndimage import shift, zoom
from sklearn.datasets import load_digits

IMAGE_COUNT = 900
PADDING = 2
PADDED_SIZE = 8 + 2 * PADDING
INTENSITY_SCALE = 15  # maps the range 0 to 16 of `load_digits` to 0 to 240


def write_mnist_substitute(directory, image_size):
    """Write scikit-learn's 8x8 digits to a file in `directory`, and return its path.

    Each image is padded, upsampled to `image_size` pixels square, and translated by up to one pixel of the original.
    """
    digits = load_digits()
    rng = np.random.default_rng(0)
    padded = np.pad(digits.images[:IMAGE_COUNT], ((0, 0), (PADDING, PADDING), (PADDING, PADDING)))
    zoom_factor = image_size / PADDED_SIZE
    upsampled = zoom(padded, (1, zoom_factor, zoom_factor), order=1)
    offsets = rng.uniform(-image_size, image_size, (IMAGE_COUNT, 2)) / PADDED_SIZE
    translated = np.array([shift(image, offset, order=1) for image, offset in zip(upsampled, offsets, strict=True)])
    path = directory / "digits.npz"
    np.savez(path, inputs=np.rint(INTENSITY_SCALE * translated).astype(np.uint8), targets=digits.target[:IMAGE_COUNT])
    return path
