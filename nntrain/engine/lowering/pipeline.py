"""A Numba compiler pipeline that disables runtime loop unrolling in kernels.

The inner loop of a kernel already fills the SIMD registers, so unrolling it, as LLVM does for Zen 4 and Zen 5, causes
register spills. Loops with a constant trip count are still unrolled. Numba optimizes each function as soon as it is
lowered, so the loop metadata must be attached during lowering.
"""

from llvmlite import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering


def _create_loop_metadata(module: ir.Module) -> ir.MDValue:
    """Return an `llvm.loop` node that disables runtime unrolling. LLVM requires its first operand to be itself."""
    option = module.add_metadata(["llvm.loop.unroll.runtime.disable"])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, option)
    return node


class KernelLower(Lower):
    """Numba's function lowering, with `llvm.loop` metadata on every branch.

    LLVM reads the metadata only from a loop's latch, but which branch becomes the latch depends on CFG simplification.
    """

    def post_lower(self) -> None:
        super().post_lower()
        metadata = _create_loop_metadata(self.module)
        for block in self.function.blocks:
            if isinstance(block.terminator, ir.Branch | ir.ConditionalBranch):
                block.terminator.set_metadata("llvm.loop", metadata)


@register_pass(mutates_CFG=True, analysis_only=False)
class KernelLoweringPass(NativeLowering):
    _name = "nntrain_kernel_lowering"
    lowering_class = KernelLower


class KernelCompiler(CompilerBase):
    """Numba's nopython pipeline, with `KernelLoweringPass` replacing `NativeLowering`."""

    def define_pipelines(self) -> list[PassManager]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (KernelLoweringPass if compiler_pass is NativeLowering else compiler_pass, description)
            for compiler_pass, description in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]
