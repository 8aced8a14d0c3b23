"""New runs must write every name that earlier versions wrote, and produce the same results for the same seed.

Field names become stored keys, and the names of RNG streams and of dropout layers are hashed into
seeds. So if one of these tests fails after a rename, restore the stored string: the fixtures never change.
"""

import contextlib
import shutil

import pytest

from tests.compatibility.assertions import FIXTURES, assert_matches
from tests.fixtures.commands import read_json
from tests.fixtures.outputs import collect_outputs

pytestmark = pytest.mark.xdist_group("compatibility")

EXPECTED_NAMES = {
    f"{path.parent.name}-{label}": (label, names)
    for path in sorted(FIXTURES.glob("format_*_outputs/names.json"))
    for label, names in read_json(path).items()
}
EXPECTED_RESULTS = read_json(FIXTURES / "format_1_outputs" / "results.json") | {
    path.name.partition(".")[0]: read_json(path) for path in sorted(FIXTURES.glob("format_1_stopped/*.resumed.json"))
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outputs")
    data_directory = FIXTURES / "format_1_stopped"
    shutil.copytree(data_directory / "images", directory / "images")
    for path in data_directory.glob("*.csv"):
        shutil.copy(path, directory)
    with contextlib.chdir(directory):
        return collect_outputs()


@pytest.mark.parametrize(("label", "expected_names"), EXPECTED_NAMES.values(), ids=EXPECTED_NAMES)
def test_output_has_every_stored_key_and_enumerated_value(outputs, label, expected_names):
    missing_names = sorted(set(expected_names) - outputs.names[label])
    assert not missing_names, f"{label} lacks {missing_names}"


@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_same_seed_reproduces_the_stored_results(outputs, name):
    assert_matches(outputs.results[name], EXPECTED_RESULTS[name], name)
