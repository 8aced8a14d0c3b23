"""Generated free text, names and identifiers."""

import numpy as np

LATIN = "abcdefghijklmnopqrstuvwxyz"
# The alphabet, the word length and the separator of each script.
SCRIPTS = {
    "latin": (LATIN, 6, " "),
    "cyrillic": ("".join(map(chr, range(0x430, 0x450))), 6, " "),
    "arabic": ("".join(map(chr, range(0x627, 0x63A))), 5, " "),
    "han": ("".join(map(chr, range(0x4E00, 0x5000))), 2, ""),
    "kana": ("".join(map(chr, range(0x3041, 0x3097))), 4, ""),
    "thai": ("".join(map(chr, range(0xE01, 0xE2F))), 4, ""),
}


def make_words(rng, count, alphabet=LATIN, length=6):
    return ["".join(letters) for letters in rng.choice(list(alphabet), (count, length))]


def make_messages(topics, script="latin", seed=0):
    """Return a text of 6 common words and 2 keywords for each of the integer `topics`. Only the keywords are signal."""
    alphabet, length, separator = SCRIPTS[script]
    words = np.array(make_words(np.random.default_rng(0), 200, alphabet, length))
    rng = np.random.default_rng(seed)
    keywords = 100 + 5 * topics[:, None] + rng.integers(0, 5, (len(topics), 2))
    indices = rng.permuted(np.hstack([rng.integers(0, 100, (len(topics), 6)), keywords]), axis=1)
    return [separator.join(row) for row in words[indices].tolist()]


def make_personal_columns(rng, row_count):
    """Return columns of names, addresses and identifiers that are independent of everything else."""
    first, last, streets = (rng.choice(make_words(rng, count), row_count) for count in (60, 300, 100))
    return {
        "name": [f"{a.title()} {b.title()}" for a, b in zip(first, last, strict=True)],
        "email": [f"{a}.{b}@example.org" for a, b in zip(first, last, strict=True)],
        "address": [
            f"Flat {rng.integers(99)}, Upper {street} Road, {b}" for street, b in zip(streets, last, strict=True)
        ],
        "token": [rng.bytes(12).hex() for _ in range(row_count)],
    }
