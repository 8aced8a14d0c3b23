"""Builds the ONNX graph of `Posterior.compute_variance`, which includes a backward pass for per-example gradients."""

from collections.abc import Callable, Sequence

import numpy as np

from nntrain.errors import ConfigError
from nntrain.export.graph import Value, collect_dependencies, concatenate_values
from nntrain.export.layers import ParameterConstants
from nntrain.network.network import Network
from nntrain.uncertainty.laplace.posterior import Posterior


def build_logit_variances(
    network: Network, posterior: Posterior, logits: Value, constants: ParameterConstants
) -> Value:
    """Return the (N, directions) variances g^T covariance g, where g is the gradient of sum(direction * logits).

    The head defines the directions: one per logit, or for a softmax only the log odds of the most probable class.
    """
    covariance = posterior.covariance
    factor = logits.graph.add_constant(covariance.factor, np.float64)
    trainable = [constants[parameter] for parameter in network.parameters]
    variances = []
    for direction in posterior.laplace_support.iter_onnx_variance_directions(logits):
        gradients = _build_per_example_gradients(logits, direction, trainable)
        flattened = [gradients[constants[parameter]].reshape_rows(parameter.size) for parameter in network.parameters]
        gradient = concatenate_values(flattened).cast(np.float64)
        projected = gradient.apply_operator("Gemm", factor, transB=1)
        variance = (projected * projected).reduce_sum(keepdims=True)
        if covariance.prior_variances is not None:
            variance = (
                (gradient * gradient * covariance.prior_variances).reduce_sum(keepdims=True) - variance
            ).apply_operator("Relu")
        variances.append(variance)
    return concatenate_values(variances)


def _build_per_example_gradients(logits: Value, d_logits: Value, trainable: Sequence[Value]) -> dict[Value, Value]:
    """Backpropagate `d_logits`. The result maps each `trainable` constant to its (N, *shape) per-example gradients."""
    requires_gradient = set(trainable)
    forward_nodes = []
    for value in collect_dependencies([logits]):
        if value.dtype != bool and not requires_gradient.isdisjoint(value.operands):
            requires_gradient.add(value)
            forward_nodes.append(value)
    if any(node.operator not in BACKWARD_RULES for node in forward_nodes):
        raise ConfigError(
            "regularizer.weight_decay: with 'evidence', the predictive variance can be exported for dense layers, "
            "but not for convolution or embedding layers",
            hint="train with a numeric weight decay, and export that run",
        )
    gradients = {logits: d_logits}
    for node in reversed(forward_nodes):
        operand_gradients = BACKWARD_RULES[node.operator](gradients[node], node)
        for operand, gradient in zip(node.operands, operand_gradients, strict=False):  # a Gemm may have no bias
            if operand in requires_gradient:
                gradients[operand] = gradients[operand] + gradient if operand in gradients else gradient
    return gradients


def _backpropagate_gemm(dy: Value, y: Value) -> tuple[Value, ...]:
    inputs, weight = y.operands[:2]
    return dy.apply_operator("MatMul", weight), dy.unsqueeze(2) * inputs.unsqueeze(1), dy


def _backpropagate_where(dy: Value, y: Value) -> tuple[Value, ...]:
    """Route `dy` to the selected branch. The first result is a placeholder for the mask, which has no gradient."""
    mask = y.operands[0]
    d_false_branch = dy.masked_fill(mask, 0)
    return dy, dy - d_false_branch, d_false_branch


# Each rule maps the gradient dy of an operator's output y to the gradient of each operand.
# `Graph.to_proto` removes the gradients that are unused.
BACKWARD_RULES: dict[str, Callable[[Value, Value], tuple[Value, ...]]] = {
    "Gemm": _backpropagate_gemm,
    "Where": _backpropagate_where,
    "Flatten": lambda dy, y: (dy,),
    "Add": lambda dy, y: (dy, dy),
    "Sub": lambda dy, y: (dy, dy * -1),
    "Mul": lambda dy, y: (dy * y.operands[1], dy * y.operands[0]),
    "Exp": lambda dy, y: (dy * y,),
    "Tanh": lambda dy, y: (dy * (1 - y * y),),
    "Sigmoid": lambda dy, y: (dy * y * (1 - y),),
    "Relu": lambda dy, y: (dy.masked_fill(y.apply_predicate("LessOrEqual", 0), 0),),
}
