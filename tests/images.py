"""Small generated image datasets."""

import numpy as np
from PIL import Image

SIDE = 8
CONV_LAYERS = [{"type": "conv", "filters": 3, "size": 3, "batch_norm": True}, {"type": "dropout", "rate": 0.2}]


def write_image(path, brightness, rng, side=SIDE):
    """Write a noisy RGB PNG whose mean is `brightness`, between 0 and 1."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = 40 + 170 * brightness + rng.uniform(-40, 40, (side, side, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def write_class_directories(directory, count_per_class=20, seed=0, side=SIDE):
    """Write the classes "bright" and "dark" under `directory`, and return the relative paths in reading order."""
    rng = np.random.default_rng(seed)
    names = []
    for label, low, high in (("bright", 0.4, 1), ("dark", 0, 0.6)):
        for index in range(count_per_class):
            names.append(f"{label}/{index}.png")
            write_image(directory / names[-1], rng.uniform(low, high), rng, side)
    return names
