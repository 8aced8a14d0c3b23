"""Binary search of many values at once."""

from nntrain.engine.language import Scalars, inline


@inline
def search_sorted(table: Scalars, row: int, start: int, stop: int, values: Scalars, key: int, indices: Scalars) -> None:
    """Find each of values[key] in the ascending table[row, start:stop].

    indices[key, n] becomes the last index whose element is at most values[key, n], or `start` if there is none. All
    searches advance together and without branches, so that their loads overlap.
    """
    for n in range(indices.shape[1]):
        indices[key, n] = start
    length = stop - start
    while length > 1:
        half = length // 2
        for n in range(indices.shape[1]):
            indices[key, n] += half * (table[row, indices[key, n] + half] <= values[key, n])
        length -= half
