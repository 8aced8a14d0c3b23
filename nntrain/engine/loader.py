"""Loading of a kernel's machine code: from this process, else from the disk cache, else from the compiler."""

import contextlib
import hashlib
import importlib.util
import logging
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding

from nntrain.engine import host
from nntrain.resources import setup_stopwatch

CHECK_BOUNDS = os.environ.get("NNTRAIN_CHECK_BOUNDS") == "1"
CHECKSUM_BYTES = 32
PRIVATE_MODE = 0o700
_lock = threading.RLock()
# A child that is forked during compilation would inherit the locks of Numba and LLVM, so a fork waits for the loader.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class ArraySpec(NamedTuple):
    """The compile-time type of an array argument. `view` is "Vectors", "Scalars" or "Strided"."""

    view: str
    dtype: np.dtype
    ndim: int


type ArgumentSpec = ArraySpec | Callable[..., Any] | int
"""The compile-time type of one kernel argument: an `ArraySpec`, the type `int` or `float`, or a `Constexpr` value."""


@cache
def get_cache_directory() -> Path:
    """Return $NNTRAIN_CACHE or the user's cache directory, or a private temporary directory if that is read-only."""
    # platformdirs is not used for this line: its import adds 3.5 ms to every command that loads a kernel.
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    preferred = Path(os.environ.get("NNTRAIN_CACHE") or Path(user_cache, "nntrain"))
    with contextlib.suppress(OSError):
        preferred.mkdir(PRIVATE_MODE, parents=True, exist_ok=True)
        if os.access(preferred, os.W_OK):
            return preferred
    with contextlib.suppress(OSError):
        fallback = Path(tempfile.gettempdir(), f"nntrain-{os.getuid()}")
        fallback.mkdir(PRIVATE_MODE, exist_ok=True)
        status = fallback.lstat()
        # Cached code is executed, so no other user may be able to write to the directory.
        if status.st_mode == stat.S_IFDIR | PRIVATE_MODE and status.st_uid == os.getuid():
            return fallback
    return preferred


@cache
def load_kernel(kernel: Callable[..., Any], specs: tuple[ArgumentSpec, ...]) -> int:
    """Return the address of `int64 kernel(int64 *frame)`, specialized for the argument types `specs`."""
    cache_key = [_hash_toolchain(), *(part for value in (kernel, *specs) for part in _iter_cache_key_parts(value))]
    symbol = f"{kernel.__name__}_{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:24]}"
    with _lock:
        linker = _get_linker()
        if not linker.get_function_address(symbol):
            path = get_cache_directory() / f"{symbol}.o"
            object_code = _read_object_code(path)
            if object_code is None:
                with setup_stopwatch.measure():
                    compile_kernel = _import_compiler()
                    object_code = compile_kernel(kernel, specs, symbol)
                _write_object_code(path, object_code)
            linker.add_object_file(binding.ObjectFileRef.from_data(object_code))
            linker.finalize_object()
        return linker.get_function_address(symbol)


def _iter_cache_key_parts(value: Any) -> Iterator[Any]:
    """Yield `value`, or for a function its bytecode and, recursively, the global functions and constants it uses."""
    if not isinstance(value, FunctionType):
        yield value
        return
    code = value.__code__
    yield code.co_name, code.co_code, code.co_consts, code.co_names
    for name in code.co_names:
        if isinstance(dependency := value.__globals__.get(name), FunctionType | int | float | tuple):
            yield from _iter_cache_key_parts(dependency)


@cache
def _hash_toolchain() -> str:
    """Hash the dependencies of all kernels: the Python, LLVM and Numba versions, the target and the compiler source.

    Numba's version file is hashed directly, because importing Numba is slow.
    """
    numba_spec = importlib.util.find_spec("numba")
    if numba_spec is None or numba_spec.origin is None:
        raise ModuleNotFoundError("the required package 'numba' is not installed; reinstall nntrain", name="numba")
    engine_directory = Path(__file__).parent
    paths = [
        Path(numba_spec.origin).with_name("_version.py"),
        engine_directory / "compiler.py",
        *sorted(engine_directory.glob("lowering/*.py")),
    ]
    settings = sys.version, binding.llvm_version_info, host.CPU_NAME, host.CPU_FEATURES, host.LANES, CHECK_BOUNDS
    return hashlib.sha256(repr(settings).encode() + b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def _get_linker() -> binding.ExecutionEngine:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), host.create_target_machine())


@cache
def _import_compiler() -> Callable[..., bytes]:
    """Return `compile_kernel`, logging once per process that compilation starts."""
    logging.getLogger("nntrain").info("Compiling kernels for this processor: a few seconds, the first time only.")
    from nntrain.engine.compiler import compile_kernel

    return compile_kernel


def _read_object_code(path: Path) -> bytes | None:
    """Return the object code cached at `path`, or None if the file is missing or fails its checksum."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, object_code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return object_code if hashlib.sha256(object_code).digest() == checksum else None


def _write_object_code(path: Path, object_code: bytes) -> None:
    """Write `object_code` and its checksum to `path` atomically. A failed write only causes a later recompilation."""
    temporary_path = path.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        temporary_path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
        temporary_path.replace(path)
