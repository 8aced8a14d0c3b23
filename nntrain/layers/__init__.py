"""Layers. Each module holds the kernels, the forward pass and the backward pass of one layer family."""
