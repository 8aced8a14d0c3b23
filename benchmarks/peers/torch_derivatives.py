"""Reproduce `nntrain gradcheck` and `nntrain inspect` in PyTorch, in float64.

    python -m peers.torch_derivatives {gradcheck,inspect} DATA PROBLEM_JSON

The gradient check uses PyTorch's fast mode, which tests one random direction. The weights are untrained, because
their values do not affect the running time.
"""

import json
import sys
from collections.abc import Sequence
from itertools import batched, pairwise
from pathlib import Path

import pandas as pd
import torch
from peers.pandas_io import read_frame
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

GRADCHECK_ROW_COUNT = 16
LANCZOS_ITERATIONS = 100  # one Hessian-vector product each


def compute_preactivations(inputs: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return each layer's output before the ReLU. `parameters` alternates weights and biases."""
    outputs: list[Tensor] = []
    for weight, bias in batched(parameters, 2, strict=True):
        outputs.append(linear(outputs[-1].relu() if outputs else inputs, weight, bias))
    return outputs


def run_gradcheck(inputs: Tensor, targets: Tensor, parameters: list[Tensor]) -> None:
    def compute_loss(*perturbed_parameters: Tensor) -> Tensor:
        logits = compute_preactivations(inputs[:GRADCHECK_ROW_COUNT], perturbed_parameters)[-1]
        return cross_entropy(logits, targets[:GRADCHECK_ROW_COUNT])

    print(torch.autograd.gradcheck(compute_loss, parameters, fast_mode=True, raise_exception=False))


def run_inspect(inputs: Tensor, targets: Tensor, parameters: list[Tensor]) -> None:
    """Print the dead unit counts, input sensitivities, gradient norm and extreme Hessian eigenvalues (by Lanczos)."""
    *hidden_layers, logits = compute_preactivations(inputs.requires_grad_(), parameters)
    print([(preactivations <= 0).all(0).sum() for preactivations in hidden_layers])
    (input_gradient,) = torch.autograd.grad(logits.softmax(1)[:, -1].sum(), inputs, retain_graph=True)
    print(input_gradient.square().mean(0))
    gradient = _flatten_tensors(torch.autograd.grad(cross_entropy(logits, targets), parameters, create_graph=True))
    basis, hessian_products = torch.zeros(2, LANCZOS_ITERATIONS, len(gradient))
    direction = torch.randn(len(gradient))
    for step in range(LANCZOS_ITERATIONS):
        basis[step] = direction / direction.norm()
        product = torch.autograd.grad(gradient, parameters, basis[step], retain_graph=True)
        hessian_products[step] = _flatten_tensors(product)
        direction = hessian_products[step] - basis[: step + 1].T @ (basis[: step + 1] @ hessian_products[step])
    print(gradient.norm(), torch.linalg.eigvalsh(basis @ hessian_products.T)[[0, -1]])


def _flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.ravel() for tensor in tensors])


def main() -> None:
    command, data_path, problem_json = sys.argv[1:]
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    problem = json.loads(problem_json)
    frame = read_frame(Path(data_path))
    class_indices, _ = pd.factorize(frame.pop("y"))
    inputs = torch.tensor(pd.get_dummies(frame).to_numpy(float))
    inputs = (inputs - inputs.mean(0)) / inputs.std(0)
    layer_sizes = [inputs.shape[1], *problem["hidden_sizes"], problem["class_count"]]
    layers = [torch.nn.Linear(fan_in, fan_out) for fan_in, fan_out in pairwise(layer_sizes)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    commands = {"gradcheck": run_gradcheck, "inspect": run_inspect}
    commands[command](inputs, torch.tensor(class_indices), parameters)


if __name__ == "__main__":
    main()
