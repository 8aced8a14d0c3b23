"""The memory that a CSV file needs does not grow with the product of its size and its column count."""

import subprocess
import sys

import pytest

from nntrain.config.defaults.tables import choose_table_defaults
from nntrain.dataset import InputSpec

READ_UNDER_LIMIT = """
import resource, sys
from nntrain.resources import limit_allocator_arenas
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
limit_allocator_arenas()
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import read_table
table = read_table(sys.argv[1], ReadOptions(), ["x0"])
print(len(table), len(table.columns))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
def test_wide_file_is_read_under_address_space_limit(write_file):
    header = ",".join(f"x{index}" for index in range(2500))
    path = write_file([header, *[",".join(["0.125"] * 2500)] * 200])
    result = subprocess.run([sys.executable, "-c", READ_UNDER_LIMIT, path], capture_output=True, text=True, check=False)
    assert result.stdout == "200 2500\n", result.stderr


@pytest.mark.parametrize(("column_count", "member_count"), [(20_000, 6), (100_000, 2)])
def test_default_ensemble_shrinks_with_the_column_count(column_count, member_count):
    assert choose_table_defaults(InputSpec((column_count,)), 200, False, True)["model"]["ensemble"] == member_count
