"""The object-code cache and bounds checks. Both are configured at import, so each run is a subprocess."""

import os
import signal
import subprocess
import sys

import pytest

MAIN_SOURCE = """
import logging, sys
import numpy as np
from dependency import add_constant
from nntrain.engine.language import Scalars
from nntrain.engine.thread_group import ThreadGroup

def update_element(x: Scalars, index: int):
    x[index] = add_constant(x[index])

logging.basicConfig(level="INFO")
x = np.ones(4)
group = ThreadGroup(1)
group.tapes[0].record(update_element, x, int(sys.argv[1]))
group.run_tapes()
print(x[0], "compiled" if "numba" in sys.modules else "cached")
"""
DEPENDENCY_SOURCE = """
from nntrain.engine.language import inline

@inline
def add_constant(x):
    return x + {constant}
"""


@pytest.fixture
def run_kernel(tmp_path):
    """Return a function that runs a script, which prints `1 + constant` and whether Numba was imported."""
    (tmp_path / "main.py").write_text(MAIN_SOURCE)

    def run_script(constant=1, index=0, cache_directory=tmp_path / "cache"):
        (tmp_path / "dependency.py").write_text(DEPENDENCY_SOURCE.format(constant=constant))
        variables = {"NNTRAIN_CACHE": str(cache_directory), "NNTRAIN_CHECK_BOUNDS": "1", "TMPDIR": str(tmp_path)}
        command = [sys.executable, "-B", tmp_path / "main.py", str(index)]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run_script


def test_cache_hit_skips_numba_until_file_is_corrupted_or_dependency_changes(run_kernel, tmp_path):
    cold = run_kernel()
    assert cold.stdout == "2.0 compiled\n"
    assert "Compiling kernels" in cold.stderr
    warm = run_kernel()
    assert warm.stdout == "2.0 cached\n"
    assert warm.stderr == ""
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert run_kernel().stdout == "2.0 compiled\n"
    assert run_kernel(constant=5).stdout == "6.0 compiled\n"


def test_numba_disable_jit_is_ignored_with_cold_and_warm_cache(run_kernel, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert run_kernel().stdout == "2.0 compiled\n"
    assert run_kernel().stdout == "2.0 cached\n"


def test_out_of_bounds_index_aborts_when_bounds_checks_are_enabled(run_kernel):
    assert run_kernel(index=3).stdout == "1.0 compiled\n"
    result = run_kernel(index=4)
    assert result.returncode == -signal.SIGABRT
    assert result.stdout == ""


def test_unwritable_cache_falls_back_to_temporary_directory_only_if_private(run_kernel, tmp_path):
    unwritable_directory = tmp_path / "main.py" / "cache"
    assert run_kernel(cache_directory=unwritable_directory).stdout == "2.0 compiled\n"
    assert run_kernel(cache_directory=unwritable_directory).stdout == "2.0 cached\n"
    (tmp_path / f"nntrain-{os.getuid()}").chmod(0o777)
    assert run_kernel(cache_directory=unwritable_directory).stdout == "2.0 compiled\n"
