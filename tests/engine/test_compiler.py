"""Code generation for other processors. The target is fixed at import, so each test starts a subprocess."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from nntrain.engine import host

UNROLLING_SOURCE = """
import numpy as np
from nntrain.engine import compiler
from nntrain.engine.language import Vectors, inline
from nntrain.engine.loader import ArraySpec

@inline
def square_element(x, index):
    x[index] = x[index] * x[index]

def square_directly(x: Vectors):
    for i in range(len(x)):
        x[i] = x[i] * x[i]

def square_through_call(x: Vectors):
    for i in range(len(x)):
        square_element(x, i)

compiler._check_external_symbols = lambda module, symbol: print(str(module).count(" = fmul "))
for kernel in (square_directly, square_through_call):
    compiler.compile_kernel(kernel, (ArraySpec("Vectors", np.dtype(np.float32), 1),), kernel.__name__)
"""

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="requires an x86-64 processor")


def run_python(arguments, cpu_name, cpu_features):
    variables = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": cpu_features, "NNTRAIN_CHECK_BOUNDS": "0"}
    return subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)


def test_loops_with_runtime_trip_count_are_not_unrolled_for_zen4():
    """The script only compiles, and prints the number of multiplications in each kernel's optimized IR."""
    result = run_python(["-c", UNROLLING_SOURCE], "znver4", "+avx,+avx2,+fma,+avx512f")
    assert result.stdout.split() == ["1", "1"], result.stderr


@pytest.mark.skipif("+avx2" not in host.CPU_FEATURES, reason="requires AVX2")
@pytest.mark.parametrize(("cpu_name", "cpu_features"), [("haswell", "+avx,+avx2,+fma"), ("generic", "")])
def test_layer_tests_pass_on_other_targets_without_bounds_checks(cpu_name, cpu_features):
    """`make test-processors` runs all numerical tests for these targets."""
    test_file = Path(__file__).parents[1] / "layers" / "test_layers.py"
    selection = "many_tiles and float32 and threads and (wide or strides)"
    result = run_python(["-m", "pytest", test_file, "-k", selection], cpu_name, cpu_features)
    assert result.returncode == 0, result.stdout
    assert " passed" in result.stdout
