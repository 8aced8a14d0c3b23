"""Compares Jacobians, Hessians, Hessian-vector products and Gauss-Newton matrices with PyTorch's autograd."""

import numpy as np
import pytest
import torch
from torch.autograd import functional as autograd
from torch.nn import functional

from nntrain.inspection.hessian import Curvature
from nntrain.network.gradients import InputGradients, WeightGradients
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.uncertainty.laplace.linearization import Linearization
from tests.networks import (
    CLASS_TARGETS,
    IMAGE_INPUT,
    LABEL_TARGETS,
    NUMERIC_TARGETS,
    TABULAR_INPUT,
    build_network,
    make_conv_spec,
    make_dense_spec,
    make_random_dataset,
    make_residual_spec,
)
from tests.peers import torch_reference

torch.set_num_threads(1)  # the tensors are too small to benefit from threads

ROW_COUNT = 21
WEIGHT_DECAY = 0.1
MAX_POOL = {"type": "max_pool"}
CASES = {
    "tanh": (
        TABULAR_INPUT,
        NUMERIC_TARGETS,
        [make_dense_spec(5, activation="tanh"), make_dense_spec(4, activation="swish")],
    ),
    "relu": (
        TABULAR_INPUT,
        CLASS_TARGETS,
        [make_dense_spec(6), make_dense_spec(5, activation="prelu", batch_norm=True, dropout=0.3)],
    ),
    "multi-label": (TABULAR_INPUT, LABEL_TARGETS, [make_dense_spec(5, activation="elu")]),
    "convolution": (
        IMAGE_INPUT,
        CLASS_TARGETS,
        [
            make_conv_spec(3),
            MAX_POOL,
            make_residual_spec(make_conv_spec(2, padding=1)),
            make_conv_spec(2, 2, stride=2),
            make_dense_spec(4),
        ],
    ),
}
ROW_LOSSES = {
    type(NUMERIC_TARGETS): lambda logits, targets: 0.5 * (logits - targets).square().sum(1),
    type(CLASS_TARGETS): lambda logits, targets: functional.cross_entropy(
        logits, targets[:, 0].long(), reduction="none"
    ),
    type(LABEL_TARGETS): lambda logits, targets: (functional.softplus(logits) - targets * logits).sum(1),
}


class ReferenceModel:
    """A network and a dataset with sample weights, plus the equivalent PyTorch functions of the flat weight vector."""

    def __init__(self, input_spec, targets, layers):
        self.layers = layers
        self.net: Network = build_network(layers, input_spec, targets)
        self.dataset = make_random_dataset(input_spec, targets, row_count=ROW_COUNT, weighted=True)
        self.inputs = torch_reference.convert_inputs(self.net, self.dataset)
        self.weights = torch.tensor(self.net.get_parameter_vector())

    def compute_logits(self, weights, inputs=None):
        parameters = torch_reference.convert_parameters(self.net)
        for name, span in self.net.get_parameter_slices().items():
            parameters[name] = weights[span].reshape(self.net.named_parameters[name].shape)
        return torch_reference.compute_logits(self.layers, parameters, self.inputs if inputs is None else inputs)

    def compute_loss(self, logits):
        row_losses = ROW_LOSSES[type(self.net.targets)](logits, torch.tensor(self.dataset.targets))
        return (row_losses * torch.tensor(self.dataset.weights)).mean()

    def compute_objective(self, weights):
        return self.compute_loss(self.compute_logits(weights)) + WEIGHT_DECAY / 2 * weights.square().sum()

    def create_curvature(self) -> Curvature:
        return Curvature(self.net, self.dataset, Loss(), np.full(len(self.weights), WEIGHT_DECAY))

    def stack_jacobian(self, compute_gradients):
        """Return the (rows, logits, variables) Jacobian by calling `compute_gradients` once for each logit."""
        one_hot_vectors = np.eye(self.net.head.logit_count)
        gradients = [compute_gradients(self.dataset, np.tile(one_hot, (ROW_COUNT, 1))) for one_hot in one_hot_vectors]
        return np.stack(gradients, 1)


@pytest.fixture(params=CASES)
def model(request):
    return ReferenceModel(*CASES[request.param])


def assert_close(actual, expected):
    assert np.abs(actual - expected.detach().numpy()).max() < 1e-8 * max(1, expected.abs().max())


def test_input_jacobian_matches_autograd(model: ReferenceModel):
    def compute_logit_sums(inputs):
        return model.compute_logits(model.weights, inputs).sum(0)

    expected = autograd.jacobian(compute_logit_sums, model.inputs).transpose(0, 1)
    if expected.ndim == 5:  # images: move the channel axis last, and flatten each image
        expected = expected.permute(0, 1, 3, 4, 2).flatten(2)
    assert_close(model.stack_jacobian(InputGradients(model.net)), expected)


def test_weight_jacobian_matches_autograd(model: ReferenceModel):
    expected = autograd.jacobian(model.compute_logits, model.weights)
    assert_close(model.stack_jacobian(WeightGradients(model.net)), expected)


def test_hessian_matches_autograd(model: ReferenceModel):
    assert_close(model.create_curvature().compute_hessian(), autograd.hessian(model.compute_objective, model.weights))


def test_hessian_vector_product_matches_autograd(model: ReferenceModel):
    vector = np.random.default_rng(0).standard_normal(len(model.weights)) * 30
    _, expected = autograd.vhp(model.compute_objective, model.weights, torch.tensor(vector))
    assert_close(model.create_curvature().compute_vector_product(vector), expected)


def test_gauss_newton_matrix_matches_autograd(model: ReferenceModel):
    jacobian = autograd.jacobian(model.compute_logits, model.weights).flatten(0, 1)
    logits = model.compute_logits(model.weights).detach()
    loss_hessian = autograd.hessian(model.compute_loss, logits).reshape(len(jacobian), -1)
    gauss_newton = Linearization(model.net, model.dataset, Loss()).compute_gauss_newton()
    assert_close(gauss_newton, jacobian.T @ loss_hessian @ jacobian)
