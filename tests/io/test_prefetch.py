import threading

import pytest

from nntrain.errors import DataError
from nntrain.io.prefetch import prefetch


def test_prefetch_raises_exception_after_all_earlier_items():
    def generate_items():
        yield from range(3)
        raise DataError("invalid cell")

    received = []
    with pytest.raises(DataError, match="invalid cell"):
        for item in prefetch(generate_items()):
            received.append(item)
    assert received == [0, 1, 2]


def test_prefetch_reads_exactly_one_item_ahead():
    produced = []
    second_item_produced = threading.Event()

    def generate_items():
        for item in range(10):
            produced.append(item)
            if item == 1:
                second_item_produced.set()
            yield item

    items = prefetch(generate_items())
    assert next(items) == 0
    assert second_item_produced.wait(timeout=30)
    items.close()
    assert produced == [0, 1]
