"""SIMD kernels, their JIT compiler, and the tapes that replay kernel calls. The engine is independent of networks."""
