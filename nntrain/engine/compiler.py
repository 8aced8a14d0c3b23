"""Compilation of a kernel to object code. Only a cache miss imports this module, and with it Numba."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.extending import register_jitable

from nntrain.engine import host, language
from nntrain.engine.loader import ArgumentSpec, ArraySpec
from nntrain.engine.lowering.numba_types import ArrayType
from nntrain.engine.lowering.pipeline import KernelCompiler

JIT_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
    "pipeline_class": KernelCompiler,
}
ALLOWED_LIBC_SYMBOLS = {"abort", "memcpy", "memmove", "memset", "sched_yield", "usleep"}
NUMBA_PARAMETER_COUNT = 2  # Numba's calling convention starts with pointers to the result and to the exception.
_registered_functions: set[Callable[..., Any]] = set()


@contextmanager
def _enable_jit() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT inside the `with` block, because the kernel language has no Python implementation."""
    config: Any = numba.config
    config.reload_config()  # Otherwise the compiler reloads a changed environment, which would undo the override.
    previous_value = config.DISABLE_JIT
    config.DISABLE_JIT = False
    try:
        yield
    finally:
        config.DISABLE_JIT = previous_value


@_enable_jit()
def compile_kernel(kernel: Callable[..., Any], specs: tuple[ArgumentSpec, ...], symbol: str) -> bytes:
    """Return object code that defines `int64 symbol(int64 *frame)`, which runs `kernel` on the arguments in `frame`."""
    _register_inline_functions()
    dispatcher = numba.njit(**JIT_OPTIONS)(kernel)
    dispatcher.typingctx.refresh()
    dispatcher.compile(tuple(_resolve_numba_type(spec, dispatcher) for spec in specs))
    (overload,) = dispatcher.overloads.values()
    kernel_ir = dispatcher.inspect_llvm(overload.signature.args)
    function = binding.parse_assembly(kernel_ir).get_function(overload.fndesc.mangled_name)
    entry_ir = _generate_entry_point(symbol, function, has_result=overload.signature.return_type != types.none)
    module = binding.parse_assembly(kernel_ir + entry_ir)
    machine = host.create_target_machine()
    _optimize_module(module, symbol, machine)
    _check_external_symbols(module, symbol)
    return machine.emit_object(module)


def _register_inline_functions() -> None:
    for function in language.INLINE_FUNCTIONS:
        if function not in _registered_functions:
            register_jitable(forceinline=True, **JIT_OPTIONS)(function)
            _registered_functions.add(function)


def _resolve_numba_type(spec: ArgumentSpec, dispatcher: Any) -> types.Type:
    if isinstance(spec, ArraySpec):
        return ArrayType(spec.view, numba.from_dtype(spec.dtype), spec.ndim)
    if isinstance(spec, int):
        return types.literal(spec)
    if spec is int:
        return types.int64
    if spec is float:
        return types.float64
    return dispatcher.typingctx.resolve_value_type(spec)


def _generate_entry_point(symbol: str, function: binding.ValueRef, has_result: bool) -> str:
    """Return the LLVM IR of `symbol`, which loads one frame word for each parameter of `function` and calls it."""
    parameter_types = [str(argument.type) for argument in function.arguments][NUMBA_PARAMETER_COUNT:]
    loads = "\n".join(
        f"%pointer{i} = getelementptr i64, ptr %frame, i64 {i}\n%word{i} = load {parameter_type}, ptr %pointer{i}"
        for i, parameter_type in enumerate(parameter_types)
    )
    arguments = "".join(f", {parameter_type} %word{i}" for i, parameter_type in enumerate(parameter_types))
    return f"""
        define i64 @{symbol}(ptr %frame) nounwind {{
            %result = alloca i64
            %exception = alloca ptr
            store i64 0, ptr %result
            {loads}
            call i32 @"{function.name}"(ptr %result, ptr %exception{arguments}) alwaysinline
            %value = load i64, ptr %result
            ret i64 {"%value" if has_result else 0}
        }}"""


def _optimize_module(module: binding.ModuleRef, symbol: str, machine: binding.TargetMachine) -> None:
    """Inline the kernel into the entry point `symbol`, and eliminate every other definition in `module`."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol and not value.name.startswith("llvm."):
            value.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False  # Kernels are vectorized explicitly.
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def _check_external_symbols(module: binding.ModuleRef, symbol: str) -> None:
    """Raise if `module` references Numba's runtime, because cached object code is linked without importing Numba."""
    declared = {value.name for value in (*module.functions, *module.global_variables) if value.is_declaration}
    if unresolved := sorted(name for name in declared - ALLOWED_LIBC_SYMBOLS if not name.startswith("llvm.")):
        raise RuntimeError(
            f"kernel {symbol} references the external symbols {unresolved}, which cannot be linked without Numba; "
            "use only the operations of nntrain.engine.language"
        )
