"""Compares ten float64 optimizer steps with PyTorch."""

import numpy as np
import pytest
import torch

from nntrain.network.network import Network
from tests.networks import (
    IMAGE_INPUT,
    TABULAR_INPUT,
    build_network,
    build_trainer,
    collect_history,
    make_conv_spec,
    make_dense_spec,
    make_random_dataset,
    make_residual_spec,
)
from tests.peers import torch_reference

ROW_COUNT = 370
BATCH_SIZE = 37
WEIGHT_DECAY = 0.01

# The optimizer config, the equivalent PyTorch class, and its keyword arguments.
OPTIMIZERS = {
    "sgd": ({"type": "sgd", "learning_rate": 0.1}, torch.optim.SGD, {"lr": 0.1}),
    "momentum": ({"type": "momentum", "momentum": 0.8}, torch.optim.SGD, {"lr": 0.1 * 0.2, "momentum": 0.8}),
    "nesterov": (
        {"type": "momentum", "nesterov": True},
        torch.optim.SGD,
        {"lr": 0.01, "momentum": 0.9, "nesterov": True},
    ),
    "adam": ({"type": "adam", "learning_rate": 0.01}, torch.optim.Adam, {"lr": 0.01}),
    "adamw": ({"type": "adamw", "beta1": 0.8, "beta2": 0.9}, torch.optim.AdamW, {"betas": (0.8, 0.9)}),
}
MLP_LAYERS = [
    make_dense_spec(33, activation="tanh"),
    make_dense_spec(batch_norm=True, activation="prelu"),
    make_dense_spec(activation="elu"),
]
CNN_LAYERS = [
    make_conv_spec(padding=1, batch_norm=True),
    make_residual_spec(make_conv_spec(padding=1, batch_norm=True), make_conv_spec(7, padding=1, activation="identity")),
    {"type": "max_pool"},
    make_conv_spec(6, 2, stride=2),
    make_dense_spec(),
]


def train_with_pytorch(net: Network, layers, dataset, optimizer_name, clip_norm):
    """Train a copy of `net` for one epoch, and return its parameters and the mean loss."""
    _, optimizer_class, optimizer_arguments = OPTIMIZERS[optimizer_name]
    tensors = torch_reference.convert_parameters(net)
    inputs = torch_reference.convert_inputs(net, dataset)
    labels = torch.tensor(dataset.targets[:, 0]).long()
    parameter_groups = [
        {"params": [tensors[parameter.name]], "weight_decay": WEIGHT_DECAY if parameter.role == "weight" else 0.0}
        for parameter in net.parameters
    ]
    optimizer = optimizer_class(parameter_groups, **optimizer_arguments)
    losses = []
    for row_indices in torch.arange(ROW_COUNT).split(BATCH_SIZE):
        optimizer.zero_grad()
        logits = torch_reference.compute_logits(layers, tensors, inputs[row_indices], training=True)
        loss = torch.nn.functional.cross_entropy(logits, labels[row_indices])
        loss.backward()
        losses.append(loss)
        gradients = [tensors[parameter.name].grad for parameter in net.parameters]
        if clip_norm and (gradient_norm := torch.nn.utils.get_total_norm(gradients)) > clip_norm:
            for gradient in gradients:
                gradient *= clip_norm / gradient_norm
        optimizer.step()
    return tensors, torch.stack(losses).mean().item()


def assert_epoch_matches_pytorch(layers, input_spec, optimizer_name, threads, clip_norm=None):
    net: Network = build_network(layers, input_spec)
    dataset = make_random_dataset(input_spec, row_count=ROW_COUNT)
    expected_tensors, expected_loss = train_with_pytorch(net, layers, dataset, optimizer_name, clip_norm)
    optimizer_config, _, _ = OPTIMIZERS[optimizer_name]
    config = {
        "optimizer": optimizer_config | {"clip_norm": clip_norm},
        "regularizer": {"weight_decay": WEIGHT_DECAY},
        "training": {"batch_size": BATCH_SIZE, "sampling": "in_order"},
    }
    rows = collect_history(build_trainer(net, dataset, None, threads, **config))
    assert [row["train_loss"] for row in rows] == pytest.approx([expected_loss], abs=1e-9)
    state = net.state_dict()
    for parameter in net.parameters:
        np.testing.assert_allclose(state[parameter.name], expected_tensors[parameter.name].detach(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_mlp_training_matches_pytorch(optimizer_name, clip_norm, threads):
    assert_epoch_matches_pytorch(MLP_LAYERS, TABULAR_INPUT, optimizer_name, threads, clip_norm)


@pytest.mark.parametrize("optimizer_name", ["momentum", "adam"])
def test_residual_cnn_training_with_batch_norm_matches_pytorch(optimizer_name, threads):
    assert_epoch_matches_pytorch(CNN_LAYERS, IMAGE_INPUT, optimizer_name, threads)
