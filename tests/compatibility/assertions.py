"""Comparison with stored results, with a tolerance for rounding differences between processors."""

from pathlib import Path
from typing import Any

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_matches(actual: Any, expected: Any, path: str = "result") -> None:
    """Assert that the JSON trees `actual` and `expected` match. `actual` may have additional keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), f"{path} lacks the keys {sorted(expected.keys() - actual.keys())}"
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} has {len(actual)} items, expected {len(expected)}"
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5), f"{path} is {actual!r}, expected {expected!r}"
    else:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"
