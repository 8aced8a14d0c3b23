"""Train an epoch of a workload in PyTorch.

For speed, the model uses fused optimizers, the channels-last memory format, max pooling before the activation, and
flushes denormals to zero.
"""

import shutil
from collections.abc import Callable, Collection
from typing import Any

import torch
from peers import onednn
from peers.losses import build_likelihood_losses, compute_mixture_nll
from torch import Tensor, nn
from torch.nn import functional
from workloads import EMBEDDING_BINS, EMBEDDING_SIZE, LEARNING_RATE, WEIGHT_DECAY, Workload

ACTIVATIONS = {
    "identity": nn.Identity,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "swish": nn.SiLU,
}
GLOBAL_POOLING_LAYERS = {"max": nn.AdaptiveMaxPool2d, "average": nn.AdaptiveAvgPool2d}
LIKELIHOOD_LOSSES = build_likelihood_losses(torch, torch.lgamma, torch.logsumexp, functional.softplus)
LOSSES = {
    "softmax": functional.cross_entropy,
    "linear": functional.mse_loss,
    "sigmoid": functional.binary_cross_entropy_with_logits,
    "perceptron": lambda logits, labels: logits.max(1).values.mean() + functional.nll_loss(logits, labels),
    "mixture": lambda logits, targets: compute_mixture_nll(logits, targets, torch, torch.logsumexp).mean(),
    **{
        name: lambda logits, targets, compute_losses=compute_losses: compute_losses(logits, targets).mean()
        for name, compute_losses in LIKELIHOOD_LOSSES.items()
    },
}
FINITE_DIFFERENCE_STEP = 1 / 16  # for tangent propagation


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Scale(nn.Module):
    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(feature_count))

    def forward(self, x):
        return x * self.weight


class PiecewiseLinearEmbedding(nn.Module):
    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(feature_count, EMBEDDING_BINS, EMBEDDING_SIZE))
        self.knots = torch.linspace(-3, 3, EMBEDDING_BINS).expand(feature_count, 1, -1)
        self.inverse_bin_widths = torch.ones(feature_count, 1, EMBEDDING_BINS)

    def forward(self, x):
        encoded = (x.T[:, :, None] - self.knots).mul_(self.inverse_bin_widths).clamp_(0, 1)
        return torch.cat([x, (encoded @ self.weight).transpose(0, 1).flatten(1)], 1)


INPUT_LAYERS = {"scale": Scale, "embedding": PiecewiseLinearEmbedding}


def _build_activation(name: str, unit_count: int) -> nn.Module:
    return nn.PReLU(unit_count) if name == "prelu" else ACTIVATIONS[name]()


def _build_convolution(workload: Workload, channels: int, filters: int, *window: Any) -> list[nn.Module]:
    """Return a convolution with the kernel size, stride and padding `window`, and its batch normalization if any."""
    convolution = nn.Conv2d(channels, filters, *window, bias=not workload.batch_norm)
    return [convolution, nn.BatchNorm2d(filters)] if workload.batch_norm else [convolution]


def _build_feature_extractor(workload: Workload) -> list[nn.Module]:
    channels = workload.input_shape[-1]
    layers = [INPUT_LAYERS[workload.input_layer](channels)] if workload.input_layer else []
    stride = workload.expand_to_pair(1 if workload.pooling else 2)
    pool_size = workload.expand_to_pair(2)
    for filters, kernel_size, padding in workload.conv_layers:
        # A signal is an image of height 1, because `nn.Conv1d` has no channels-last format.
        kernel = workload.expand_to_pair(kernel_size)
        layers += _build_convolution(
            workload, channels, filters, kernel, stride, workload.expand_to_pair(padding, signal_height=0)
        )
        if workload.pooling == "max":
            layers.append(nn.MaxPool2d(pool_size))
        layers.append(_build_activation(workload.activation, filters))
        if workload.pooling == "average":
            layers.append(nn.AvgPool2d(pool_size))
        if workload.residual_conv:
            branch = _build_convolution(workload, filters, filters, kernel, 1, "same")
            layers.append(Residual(*branch, _build_activation(workload.activation, filters)))
        channels = filters
    if workload.global_pooling:
        layers.append(GLOBAL_POOLING_LAYERS[workload.global_pooling](1))
    return layers


def _build_model(workload: Workload, linear_class: type[nn.Linear]) -> nn.Sequential:
    layers = [*_build_feature_extractor(workload), nn.Flatten()]
    fan_in = workload.dense_input_size
    for index, units in enumerate(workload.hidden_sizes):
        block = [linear_class(fan_in, units, bias=not workload.batch_norm)]
        if workload.batch_norm:
            block.append(nn.BatchNorm1d(units))
        block.append(_build_activation(workload.activation, units))
        if workload.dropout:
            block.append(nn.Dropout(workload.dropout))
        layers += [Residual(*block)] if workload.residual and index > 0 else block
        fan_in = units
    return nn.Sequential(*layers, linear_class(fan_in, workload.logit_count)).to(memory_format=torch.channels_last)


def _build_optimizer(workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
    optimizer_class, hyperparameters = {
        "sgd": (torch.optim.SGD, {}),
        "momentum": (torch.optim.SGD, {"momentum": 0.9}),
        "nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        "adam": (torch.optim.Adam, {}),
        "adamw": (torch.optim.AdamW, {"weight_decay": WEIGHT_DECAY}),
    }[workload.optimizer]
    return optimizer_class(model.parameters(), LEARNING_RATE, fused=True, **hyperparameters)


def _sample_affine_parameters(batch_size: int) -> Tensor:
    """Return rotation, log scale, x shift and y shift as a (4, `batch_size`) tensor, uniform in [-1, 1)."""
    return torch.rand(4, batch_size) * 2 - 1


def _warp_images(images: Tensor, affine_parameters: Tensor, elastic: float = 0) -> Tensor:
    """Apply `affine_parameters` to `images`, plus `elastic` pixels of distortion from an upsampled random grid."""
    rotation, log_scale, x_shift, y_shift = affine_parameters
    size = images.shape[-1]
    cos = torch.exp(0.1 * log_scale) * torch.cos(0.17 * rotation)
    sin = torch.exp(0.1 * log_scale) * torch.sin(0.17 * rotation)
    matrices = torch.stack([cos, -sin, x_shift * 4 / size, sin, cos, y_shift * 4 / size], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, images.shape, align_corners=False)
    if elastic:
        displacements = torch.randn(len(images), 2, size // 4 + 2, size // 4 + 2) * (2 * elastic / size)
        grid += functional.interpolate(displacements, images.shape[2:], mode="bilinear").permute(0, 2, 3, 1)
    return functional.grid_sample(images, grid, "bilinear", "border", align_corners=False)


def _compute_loss(workload: Workload, model: nn.Module, x: Tensor, targets: Tensor) -> Tensor:
    """Return the mean loss of `model` on the batch (`x`, `targets`). Tangent propagation uses a finite difference."""
    if workload.augment:
        x = _warp_images(x, _sample_affine_parameters(len(x)), workload.elastic)
    if workload.input_noise:
        x.add_(torch.randn_like(x), alpha=workload.input_noise)
    logits = model(x)
    loss = LOSSES[workload.output_type](logits, targets)
    if not workload.tangent_propagation:
        return loss
    direction = _sample_affine_parameters(len(x))
    perturbed = x + FINITE_DIFFERENCE_STEP / 2 * (_warp_images(x, direction) - _warp_images(x, -direction))
    penalty_scale = workload.logit_count / 2 / FINITE_DIFFERENCE_STEP**2
    return loss + functional.mse_loss(model(perturbed), logits) * penalty_scale


def list_options(workload: Workload) -> list[str]:
    """Return the tuning options that may speed up `workload`."""
    options = []
    if workload.dtype == "float32" and onednn.IS_AVAILABLE:
        options.append("onednn")
    # `torch.compile` is faster only if it can fuse batch normalization into the convolutions.
    if workload.conv_layers and workload.batch_norm and shutil.which("g++"):
        options.append("compiled")
    return options


def build_epoch_function(workload: Workload, options: Collection[str]) -> Callable[[], object]:
    torch.set_flush_denormal(True)
    torch.set_default_dtype(getattr(torch, workload.dtype))
    model = _build_model(workload, onednn.Linear if "onednn" in options else nn.Linear)
    if "compiled" in options:
        flatten_index = [type(layer) for layer in model].index(nn.Flatten)
        model = nn.Sequential(torch.compile(model[:flatten_index]), model[flatten_index:])
    optimizer = _build_optimizer(workload, model)
    inputs, targets = map(torch.from_numpy, workload.generate_data())

    def run_epoch() -> None:
        for indices in torch.randperm(len(inputs)).split(workload.batch_size):
            x = inputs.index_select(0, indices)
            if workload.conv_layers:
                x = x.permute(0, 3, 1, 2)
            optimizer.zero_grad()
            _compute_loss(workload, model, x, targets[indices]).backward()
            if workload.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), workload.clip_norm, foreach=True)
            optimizer.step()

    return run_epoch
