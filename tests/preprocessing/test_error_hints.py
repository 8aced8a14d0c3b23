"""Each setting that a data error advises resolves that error."""

import openpyxl
import pytest

from nntrain.errors import NntrainError


def make_lines(inputs, targets=None):
    targets = targets or [f"{row}.5" for row in range(len(inputs))]
    return ["x\tz\ty", *(f"{x}\t{row % 3}.25\t{y}" for row, (x, y) in enumerate(zip(inputs, targets, strict=True)))]


def make_target_lines(targets):
    return make_lines([f"{row * 7 % 11}.5" for row in range(len(targets))], targets)


CENSORED = ["<0.5", *(f"{row}.7" for row in range(12))]
RANGES = [f"{row}-{2 * row + 40}" for row in range(40)]
AS_CATEGORY = {"columns": {"x": "category"}}
CLASSIFY = {"task": "classification"}
REGRESS = {"task": "regression"}

# The file, its initial settings, a pattern for the error, and the alternative settings that the error advises.
TRAINING_CASES = {
    "censored": (make_lines(CENSORED), {}, "not a number", [{"missing": ["<0.5"]}, {"ignore": ["x"]}, AS_CATEGORY]),
    "ranges": (make_lines(RANGES), {}, "not a number", [{"ignore": ["x"]}, AS_CATEGORY]),
    "other currency": (make_lines(["$1", "$2", "$3", "€4"]), {}, "'€4'", [{"missing": ["€4"]}, AS_CATEGORY]),
    "non-ASCII word": (make_lines(["1", "2", "3", "½"]), {}, "'½'", [{"missing": ["½"]}]),
    "word among durations": (make_lines(["48:51", "52:10", "1:02:03", "DNF"]), {}, "'DNF'", [{"missing": ["DNF"]}]),
    "infinity": (make_lines(["1", "2", "Infinity"]), {}, "add inf to", [{"missing": ["inf"]}]),
    "overflow": (make_lines(["1", "2", "-1e999"]), {}, "add -inf to", [{"missing": ["-inf"]}]),
    "ambiguous mark": (["x;y", "1,349;a", "985;b"], {}, "ambiguous", [{"decimal": "point"}, {"decimal": "comma"}]),
    "stray separator": (make_lines(["1.5", "1,234"]), {}, "decimal to point", [{"decimal": "point"}]),
    "mixed percent": (make_lines(["30%", "40"]), {}, "percent sign", [{"percent": "points"}, {"percent": "fraction"}]),
    "invalid date": (
        make_lines([*(f"2024-02-{day}" for day in range(20, 29)), "soon"]),
        {},
        "'soon'",
        [{"missing": ["soon"]}],
    ),
    "date order": (make_lines(["03/04/2020", "05/06/2020"]), {}, "order", [{"date_order": "day_first"}]),
    "year first": (
        make_lines([f"24-01-{day:02}" for day in range(1, 29)]),
        {},
        "its year",
        [{"date_order": "year_first"}, {"date_order": "day_first"}],
    ),
    "wrong date order": (
        make_lines(["01/31/2020", "05/06/2020"]),
        {"date_order": "day_first"},
        "whole column",
        [{"date_order": "month_first"}],
    ),
    "invalid time": (
        make_lines([*(f"{hour}:30" for hour in range(10, 19)), "late"]),
        {},
        "'late'",
        [{"missing": ["late"]}],
    ),
    "no input": (["id,key,y", *(f"{n},k{n},{n}.5" for n in range(9))], {}, "no usable", [{"inputs": ["key"]}]),
    "shape": (make_lines(["1", "2"]), {"shape": [1]}, "requires 1", [{"shape": [2]}, {"ignore": ["z"]}]),
    "censored target": (make_target_lines(CENSORED), {}, "not a number", [{"missing": ["<0.5"]}, CLASSIFY]),
    "range target": (make_target_lines(RANGES), REGRESS, "not a number", [CLASSIFY]),
    "unique labels": (make_target_lines(list("abcdefghij")), {}, "too few rows", [CLASSIFY]),
    "few integers": (make_target_lines(["1", "2", "3"] * 3), {}, "classes or counts", [CLASSIFY, REGRESS]),
    "date target": (make_target_lines(["2020-01-03", "2020-02-14"]), {}, "dates", [CLASSIFY]),
    "time target": (make_target_lines(["18:30", "20:15"]), {}, "durations", [CLASSIFY, REGRESS]),
    "NA label": (
        make_target_lines(["EU", "NA", "AS"]),
        {},
        "may be a class",
        [{"missing": ["NA"]}, {"classes": ["AS", "EU", "NA"]}],
    ),
    "near duplicates": (
        make_target_lines(["cat", "Cat", "dog"]),
        {},
        "near-duplicate",
        [{"classes": ["cat", "Cat", "dog"]}, {"relabel": {"Cat": "cat"}}],
    ),
    "unlisted class": (
        make_target_lines(["a", "b", "c"]),
        {"classes": ["a", "b"]},
        "not one of",
        [{"relabel": {"c": "a"}}, {"missing": ["c"]}, {"classes": ["a", "b", "c"]}],
    ),
    "encoding": ("x,y\né,a\nb,b\n".encode("cp1252"), {}, "not utf-8", [{"encoding": "cp1252"}]),
    "UTF-16": ("x,y\n1,a\n2,b\n".encode("utf-16-le"), {}, "not UTF-8", [{"encoding": "utf-16-le"}]),
}


@pytest.mark.parametrize(("content", "settings", "pattern", "fixes"), TRAINING_CASES.values(), ids=TRAINING_CASES)
def test_advised_setting_resolves_the_training_error(load_test_splits, content, settings, pattern, fixes):
    with pytest.raises(NntrainError, match=pattern) as error:
        load_test_splits(content, **settings)
    for fix in fixes:
        assert f"data.{next(iter(fix))}" in str(error.value)
        assert len(load_test_splits(content, **settings | fix).train)


# The training cells, the new file, the advised read options, and the resulting value of x.
PREDICTION_CASES = {
    "invalid cell": (["1", "3"], ["x,z", "soon,1"], {"missing": ["soon"]}, 2),
    "points for a fraction": (["10%", "90%"], ["x,z", "30,1"], {"percent": "points"}, 0.3),
    "large fraction": (["10%", "90%"], ["x,z", "30,1"], {"percent": "fraction"}, 30),
    "percentage for points": (["10", "90"], ["x,z", "30%,1"], {"percent": "points"}, 30),
    "duration for a number": (["10", "90"], ["x,z", "0:15:00,1"], {"duration_unit": "minutes"}, 15),
    "ambiguous mark": (["10", "9000"], ["x;z", "1,234;1"], {"decimal": "point"}, 1234),
    "no header": (["10", "90"], ["20,1"], {"header": False}, 20),
}


@pytest.mark.parametrize(("cells", "lines", "fix", "expected"), PREDICTION_CASES.values(), ids=PREDICTION_CASES)
def test_advised_setting_resolves_the_prediction_error(
    load_test_splits, read_inference_dataset, cells, lines, fix, expected
):
    splits = load_test_splits(make_lines(cells))
    with pytest.raises(NntrainError, match=f"data.{next(iter(fix))}"):
        read_inference_dataset(splits, lines)
    assert read_inference_dataset(splits, lines, **fix).numeric[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize(("cells", "new_cell"), [(["10%", "90%"], "90"), (["10.5", "90"], "90%")])
def test_advised_percent_scale_resolves_the_target_error(load_test_splits, read_inference_dataset, cells, new_cell):
    splits = load_test_splits(make_target_lines(cells), **REGRESS)
    lines = make_target_lines([new_cell])
    with pytest.raises(NntrainError, match=r"data\.percent to points"):
        read_inference_dataset(splits, lines, with_targets=True)
    dataset = read_inference_dataset(splits, lines, with_targets=True, percent="points")
    assert dataset.targets[0] == pytest.approx(splits.train.targets[1])


def test_advised_sheet_resolves_the_error(load_test_splits, tmp_path):
    workbook = openpyxl.Workbook()
    for sheet in (workbook.active, workbook.create_sheet("second")):
        for row in (["x", "y"], [1.5, "a"], [2.5, "b"]):
            sheet.append(row)
    workbook.save(path := tmp_path / "table.xlsx")
    for settings in ({}, {"sheet": "third"}):
        with pytest.raises(NntrainError, match=r"(?=.*'second').*set data\.sheet"):
            load_test_splits(path, **settings)
    assert len(load_test_splits(path, sheet="second").train) == 2


def test_advised_settings_resolve_the_errors_for_limits(load_test_splits, monkeypatch):
    monkeypatch.setattr("nntrain.preprocessing.targets.MAX_CLASSES", 2)
    monkeypatch.setattr("nntrain.preprocessing.type_inference.MAX_CATEGORIES", 2)
    lines = make_lines(["a", "b", "c"])
    with pytest.raises(NntrainError, match=r"set data\.task to regression"):
        load_test_splits(lines, **CLASSIFY)
    with pytest.raises(NntrainError, match=r"add the column to data\.ignore"):
        load_test_splits(lines, **REGRESS)
    assert len(load_test_splits(lines, ignore=["x"], **REGRESS).train) == 3
