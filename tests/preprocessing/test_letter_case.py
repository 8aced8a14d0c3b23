"""Categories that differ only in letter case."""

import pytest

import nntrain


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["north", "NORTH", "North", "south"], ("north", "south")),
        (["New York", "NEW YORK", "Rome"], ("New York", "Rome")),
        (["M", "m", "k"], ("M", "k", "m")),
        (["AaBb", "AABB", "aabb"], ("AABB", "AaBb", "aabb")),
    ],
)
def test_letter_case_is_merged_unless_it_may_carry_meaning(working_directory, labels, expected):
    columns = {"label": labels * 10, "y": [index + 0.5 for index in range(10 * len(labels))]}
    model = nntrain.fit({"data": {"train": columns, "target": "y"}, "model": {"layers": []}})
    assert model.encoder.columns[0].categories == expected
    assert len(set(model.predict({"label": labels})["prediction"])) == len(expected)
