"""A PyTorch reference implementation of the forward pass, for comparisons with autograd."""

import torch
from torch.nn import functional

from nntrain.network.network import Network
from tests import oracles

ACTIVATIONS = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "swish": functional.silu,
}


def convert_parameters(net: Network):
    """Return the parameters of `net` as tensors by name, with `requires_grad` set on the trainable ones."""
    state = net.state_dict()
    return {
        name: torch.tensor(state[name], requires_grad=parameter.trainable)
        for name, parameter in net.named_parameters.items()
    }


def convert_inputs(net: Network, dataset):
    return torch.tensor(oracles.compute_network_inputs(dataset, net.input_spec))


def compute_logits(layers, parameters, x, training=False):
    x = _apply_hidden_layers(layers, parameters, x, training, "")
    return functional.linear(x.flatten(1), parameters["output.weight"], parameters["output.bias"])


def _apply_hidden_layers(layers, parameters, x, training, parent_prefix):
    for index, layer in enumerate(layers):
        prefix = f"{parent_prefix}layers.{index}."
        tensors = {name.removeprefix(prefix): tensor for name, tensor in parameters.items() if name.startswith(prefix)}
        match layer["type"]:
            case "residual":
                branch = _apply_hidden_layers(layer["layers"], parameters, x, training, prefix)
                shortcut = functional.conv2d(x, tensors["projection.weight"]) if "projection.weight" in tensors else x
                x = branch + shortcut
            case "dense":
                x = functional.linear(x.flatten(1), tensors["weight"], tensors.get("bias"))
                x = _apply_batch_norm_and_activation(x, tensors, layer, training)
            case "conv":
                x = functional.conv2d(
                    x, tensors["weight"], tensors.get("bias"), layer.get("stride", 1), layer.get("padding", 0)
                )
                x = _apply_batch_norm_and_activation(x, tensors, layer, training)
            case "max_pool":
                x = functional.max_pool2d(x, layer.get("size", 2), layer.get("stride"))
            case "average_pool":
                x = functional.avg_pool2d(x, layer.get("size", 2), layer.get("stride"))
            case "global_average_pool":
                x = x.mean((2, 3))
            case layer_type:
                raise ValueError(f"layer type {layer_type!r} has no PyTorch reference implementation")
    return x


def _apply_batch_norm_and_activation(x, tensors, layer, training):
    if layer.get("batch_norm"):
        running_stats = (None, None) if training else (tensors["mean"], tensors["variance"])
        x = functional.batch_norm(x, *running_stats, tensors["scale"], tensors["shift"], training)
    if "slope" in tensors:
        return functional.prelu(x, tensors["slope"])
    return ACTIVATIONS[layer.get("activation", "relu")](x)
