"""Implement PyTorch's float32 linear layer with oneDNN. The default, MKL, is half as fast on AMD processors."""

import torch

IS_AVAILABLE = torch.backends.mkldnn.is_available()


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        return _matmul_transposed(x, weight, bias)

    @staticmethod
    def backward(context, grad_output):
        x, weight = context.saved_tensors
        needs_input_grad, _, needs_bias_grad = context.needs_input_grad
        grad_input = _matmul_transposed(grad_output, weight.T) if needs_input_grad else None
        grad_weight = _matmul_transposed(grad_output.T, x.T)
        grad_bias = grad_output.sum(0) if needs_bias_grad else None
        return grad_input, grad_weight, grad_bias


def _matmul_transposed(a, b, bias=None):
    """Return `a @ b.T + bias`."""
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


linear = _LinearFunction.apply


class Linear(torch.nn.Linear):
    def forward(self, x):
        return linear(x, self.weight, self.bias)
