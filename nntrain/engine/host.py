"""The target processor of the kernels: its name, features, SIMD registers and L1 cache size."""

import os
from functools import cache
from pathlib import Path

from llvmlite import binding

# These are Numba's environment variables, so one setting retargets both Numba's optimizer and the emitted object code.
CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
CPU_FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if CPU_NAME == "generic" else binding.get_host_cpu_features().flatten()
)
IS_X86 = binding.get_process_triple().startswith("x86")
DEFAULT_L1_CACHE_BYTES = 32 * 1024

_FEATURES = CPU_FEATURES.split(",")
if "+avx512f" in _FEATURES:
    REGISTER_COUNT = 32
    REGISTER_BYTES = 64
elif "+avx" in _FEATURES:
    REGISTER_COUNT = 16
    REGISTER_BYTES = 32
elif IS_X86:
    REGISTER_COUNT = 16
    REGISTER_BYTES = 16
else:
    REGISTER_COUNT = 32
    REGISTER_BYTES = 16

LANES = 16 if REGISTER_BYTES == 64 else 8
"""The number of elements in a kernel vector of any dtype. A float64 vector takes twice the registers of float32."""


def count_vector_registers(itemsize: int) -> int:
    """Return how many kernel vectors with `itemsize` bytes per element fit in the SIMD registers."""
    return REGISTER_COUNT * REGISTER_BYTES // (LANES * itemsize)


@cache
def get_l1_cache_bytes() -> int:
    """Return the size of one core's L1 data cache."""
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text().strip("K\n")) * 1024
    except OSError, ValueError:  # Only Linux has sysfs.
        return DEFAULT_L1_CACHE_BYTES


def create_target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, opt=3, jit=True)
