"""Define the networks whose training steps are timed.

By default a workload is a float32 ReLU classifier that Adam trains on shuffled minibatches of Gaussian noise.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

LEARNING_RATE = 1e-3
WEIGHT_DECAY = 1e-2  # for AdamW only
MUON_ITERATIONS = 3
EMBEDDING_BINS = 32  # per numeric feature
EMBEDDING_SIZE = 4  # per numeric feature
TWEEDIE_POWER = 1.5
STUDENT_T_DEGREES = 4.0
QUANTILE_LEVELS = (0.05, 0.5, 0.95)
LIKELIHOOD_SETTINGS: dict[str, dict[str, object]] = {
    "poisson": {},
    "negative_binomial": {"dispersion": "varying"},
    "gamma": {"dispersion": "varying"},
    "tweedie": {"dispersion": "varying", "power": TWEEDIE_POWER},
    "student_t": {"dispersion": "varying", "degrees_of_freedom": STUDENT_T_DEGREES},
    "quantile": {"levels": QUANTILE_LEVELS},
}
OPTIMIZER_SETTINGS: dict[str, dict[str, object]] = {
    "nesterov": {"type": "momentum", "nesterov": True},
    "muon": {"type": "muon", "iterations": MUON_ITERATIONS},
}
LOGITS_PER_TARGET = dict.fromkeys(LIKELIHOOD_SETTINGS, 2) | {"poisson": 1, "quantile": len(QUANTILE_LEVELS)}
AFFINE_TRANSFORMS = {"shift": 2, "rotation": 10, "scale": 0.1}


class ConvLayer(NamedTuple):
    filters: int
    kernel_size: int
    padding: int


@dataclass(frozen=True)
class Workload:
    input_shape: tuple[int, ...]  # (features,) or (height, width, channels), with a height of 1 for a signal
    hidden_sizes: tuple[int, ...]
    output_count: int
    batch_size: int
    steps_per_epoch: int
    conv_layers: tuple[ConvLayer, ...] = ()
    pooling: str | None = "max"  # 2x2 pooling after each convolution; None selects a stride of 2 instead
    global_pooling: str | None = None
    input_layer: str | None = None  # "scale" or "embedding"
    activation: str = "relu"
    output_type: str = "softmax"
    mixture_components: int = 0
    optimizer: str = "adam"
    clip_norm: float | None = None
    batch_norm: bool = False
    dropout: float = 0.0
    residual: bool = False  # a skip connection around each dense layer except the first
    residual_conv: bool = False  # a residual block of one size-preserving convolution after each pooling
    augment: bool = False  # with AFFINE_TRANSFORMS
    elastic: float = 0.0  # elastic distortion in pixels, in addition to AFFINE_TRANSFORMS
    tangent_propagation: bool = False  # along AFFINE_TRANSFORMS
    input_noise: float = 0.0  # standard deviation
    dtype: str = "float32"

    @property
    def logit_count(self) -> int:
        if self.mixture_components:
            return self.mixture_components * (1 + 2 * self.output_count)
        return self.output_count * LOGITS_PER_TARGET.get(self.output_type, 1)

    def expand_to_pair(self, size: int, signal_height: int = 1) -> tuple[int, int]:
        """Return the (height, width) of a square kernel, stride or padding. A signal has `signal_height` instead."""
        return (signal_height if self.input_shape[0] == 1 else size), size

    @property
    def dense_input_size(self) -> int:
        """The number of inputs of the first dense layer."""
        size, _ = self._trace_feature_extractor()
        return size

    def generate_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return random inputs and targets for one epoch."""
        generator = np.random.default_rng(0)
        row_count = self.batch_size * self.steps_per_epoch
        inputs = generator.standard_normal((row_count, *self.input_shape), dtype=np.dtype(self.dtype))
        if self.output_type in ("softmax", "perceptron"):
            return inputs, generator.permutation(row_count) % self.output_count
        targets = generator.standard_normal((row_count, self.output_count), dtype=np.dtype(self.dtype))
        if self.output_type == "sigmoid":
            return inputs, (targets > 0).astype(self.dtype)
        if self.output_type in ("poisson", "negative_binomial"):
            return inputs, generator.poisson(np.exp(targets)).astype(self.dtype)
        if self.output_type == "gamma":
            return inputs, np.exp(targets)
        if self.output_type == "tweedie":
            return inputs, generator.gamma(generator.poisson(1, targets.shape)).astype(self.dtype)
        return inputs, targets

    def build_config(self) -> dict:
        """Return the nntrain config of the workload, without the `data` section."""
        output: dict[str, object] = {"type": self.output_type, **LIKELIHOOD_SETTINGS.get(self.output_type, {})}
        if self.mixture_components:
            output["components"] = self.mixture_components
        augmentation = (AFFINE_TRANSFORMS if self.augment else {}) | {
            "elastic": self.elastic,
            "noise": self.input_noise,
        }
        optimizer = OPTIMIZER_SETTINGS.get(self.optimizer, {"type": self.optimizer})
        return {
            "model": {"layers": self._build_layer_configs(), "output": output},
            "augmentation": augmentation if any(augmentation.values()) else None,
            "optimizer": optimizer | {"learning_rate": LEARNING_RATE, "clip_norm": self.clip_norm},
            "regularizer": {
                "weight_decay": WEIGHT_DECAY if self.optimizer == "adamw" else 0.0,
                "tangent_propagation": AFFINE_TRANSFORMS if self.tangent_propagation else None,
            },
            "early_stopping": None,
            "training": {"batch_size": self.batch_size, "dtype": self.dtype},
        }

    def _build_layer_configs(self) -> list[dict]:
        common = {"activation": self.activation, "batch_norm": self.batch_norm}
        layers: list[dict] = [{"type": self.input_layer}] if self.input_layer else []
        for filters, kernel_size, padding in self.conv_layers:
            conv = {"type": "conv", "filters": filters, "size": kernel_size, "padding": padding, **common}
            layers += [conv, {"type": f"{self.pooling}_pool"}] if self.pooling else [conv | {"stride": 2}]
            if self.residual_conv:
                layers.append({"type": "residual", "layers": [conv | {"padding": "same"}]})
        if self.global_pooling:
            layers.append({"type": f"global_{self.global_pooling}_pool"})
        for index, units in enumerate(self.hidden_sizes):
            dense = {"type": "dense", "units": units, "dropout": self.dropout, **common}
            layers.append({"type": "residual", "layers": [dense]} if self.residual and index > 0 else dense)
        return layers

    def _trace_feature_extractor(self) -> tuple[int, list[int]]:
        """Return the output size of the layers before the dense layers, and each one's multiply-adds per example."""
        if self.input_layer == "embedding":
            (feature_count,) = self.input_shape
            return feature_count * (1 + EMBEDDING_SIZE), [feature_count * EMBEDDING_BINS * EMBEDDING_SIZE]
        if not self.conv_layers:
            return math.prod(self.input_shape), []
        height, width, channels = self.input_shape
        sides = np.array([height, width])
        stride = self.expand_to_pair(1 if self.pooling else 2)
        mac_counts = []
        for filters, kernel_size, padding in self.conv_layers:
            kernel = self.expand_to_pair(kernel_size)
            sides = (sides + self.expand_to_pair(2 * padding, signal_height=0) - kernel) // stride + 1
            mac_counts.append(int(sides.prod()) * filters * channels * math.prod(kernel))
            sides //= self.expand_to_pair(2 if self.pooling else 1)
            channels = filters
            if self.residual_conv:
                mac_counts.append(int(sides.prod()) * filters * channels * math.prod(kernel))
        return (channels if self.global_pooling else int(sides.prod()) * channels), mac_counts

    def count_flops(self) -> int:
        """Return the FLOPs of one step's matrix multiplications: three per layer, and two for the first layer.

        The count includes multiplications that nntrain avoids: by zero, and through Winograd's algorithm.
        """
        dense_input_size, mac_counts = self._trace_feature_extractor()
        layer_sizes = [dense_input_size, *self.hidden_sizes, self.logit_count]
        mac_counts += [fan_in * fan_out for fan_in, fan_out in pairwise(layer_sizes)]
        pass_count = 2 if self.tangent_propagation else 1
        return 2 * self.batch_size * pass_count * (3 * sum(mac_counts) - mac_counts[0])

    def perturb_shapes(self, generator: np.random.Generator) -> Workload:
        """Return a copy with every size changed by up to 25%. Image inputs become RGB with probability 0.5."""

        def perturb_size(size: int) -> int:
            return max(2, round(size * generator.uniform(0.75, 1.25)))

        input_size = perturb_size(self.input_shape[1] if self.conv_layers else self.input_shape[0])
        channels = int(generator.choice([1, 3]))
        return replace(
            self,
            input_shape=(*self.expand_to_pair(input_size), channels) if self.conv_layers else (input_size,),
            hidden_sizes=tuple(map(perturb_size, self.hidden_sizes)),
            conv_layers=tuple(layer._replace(filters=perturb_size(layer.filters)) for layer in self.conv_layers),
            output_count=1 if self.output_type in LIKELIHOOD_SETTINGS else perturb_size(self.output_count),
            batch_size=perturb_size(self.batch_size),
        )

    def __str__(self) -> str:
        inputs = "x".join(map(str, self.input_shape))
        hidden = [*(f"conv{layer.filters}" for layer in self.conv_layers), *map(str, self.hidden_sizes)]
        if len(hidden) > 5:
            hidden = [f"{len(self.hidden_sizes)}x{self.hidden_sizes[0]}"]
        return f"{'-'.join([inputs, *hidden, str(self.logit_count)])}, batch {self.batch_size:,}"


_TINY = Workload((8,), (50,), 2, batch_size=32, steps_per_epoch=512)
_TABLE = Workload((54,), (128, 128), 7, batch_size=256, steps_per_epoch=256)
_MLP = Workload((784,), (256, 128), 10, batch_size=128, steps_per_epoch=128)
_WIDE = Workload((784,), (1024, 1024), 10, batch_size=512, steps_per_epoch=8)
_LENET = Workload(
    (28, 28, 1),
    (120, 84),
    10,
    batch_size=128,
    steps_per_epoch=32,
    conv_layers=(ConvLayer(6, 5, 2), ConvLayer(16, 5, 0)),
)
_CONVNET = Workload(
    (28, 28, 1), (), 10, batch_size=128, steps_per_epoch=16, conv_layers=(ConvLayer(32, 3, 0), ConvLayer(64, 3, 0))
)
_CIFAR = Workload(
    (32, 32, 3),
    (),
    10,
    batch_size=256,
    steps_per_epoch=2,
    conv_layers=tuple(ConvLayer(n, 3, 1) for n in (64, 128, 256)),
)
_SHORT_TABLE = replace(_TABLE, steps_per_epoch=64)
_ACTIVATIONS = ("identity", "sigmoid", "tanh", "leaky_relu", "prelu", "elu", "swish")

REFERENCE_WORKLOADS = {
    "tiny": _TINY,
    "table": _TABLE,
    "mlp": _MLP,
    "wide": _WIDE,
    "lenet": _LENET,
    "convnet": _CONVNET,
    "cifar": _CIFAR,
}
MIXTURE_WORKLOADS = {
    "small mixture": replace(_TINY, output_count=1, output_type="mixture", mixture_components=3),
    "large mixture": replace(_TABLE, output_count=2, output_type="mixture", mixture_components=5),
}
LIKELIHOOD_WORKLOADS = {name: replace(_TABLE, output_count=1, output_type=name) for name in LIKELIHOOD_SETTINGS}
FEATURE_WORKLOADS = {
    **{name: replace(_SHORT_TABLE, activation=name) for name in _ACTIVATIONS},
    **{name: replace(_SHORT_TABLE, optimizer=name) for name in ("sgd", "momentum", "nesterov", "adamw", "muon")},
    "clip_norm": replace(_SHORT_TABLE, clip_norm=1.0),
    **{f"{name} output": replace(_SHORT_TABLE, output_type=name) for name in ("linear", "sigmoid", "perceptron")},
    **{name: replace(_SHORT_TABLE, input_layer=name) for name in ("scale", "embedding")},
    "dropout": replace(_SHORT_TABLE, dropout=0.2),
    "batch norm": replace(_SHORT_TABLE, batch_norm=True),
    "residual": replace(_SHORT_TABLE, residual=True),
    "average pool": replace(_LENET, pooling="average"),
    **{f"global {name} pool": replace(_CONVNET, global_pooling=name) for name in ("average", "max")},
    "strides": replace(_CONVNET, pooling=None),
    "conv batch norm": replace(_LENET, batch_norm=True),
    "3x3 conv batch norm": replace(_CONVNET, batch_norm=True),
    "residual conv": replace(_CONVNET, residual_conv=True, steps_per_epoch=8),
    "signal": replace(_CONVNET, input_shape=(1, 256, 3), conv_layers=(ConvLayer(32, 7, 3), ConvLayer(64, 5, 2))),
    "augmentation": replace(_LENET, augment=True),
    "elastic": replace(_LENET, augment=True, elastic=1.0),
    "noise": replace(_SHORT_TABLE, input_noise=0.1),
    "tangent propagation": replace(_LENET, tangent_propagation=True),
    "float64": replace(_SHORT_TABLE, dtype="float64"),
    "float64 mlp": replace(_MLP, dtype="float64", steps_per_epoch=32),
    "batch 1": replace(_TABLE, batch_size=1, steps_per_epoch=1024),
    "batch 1 mlp": replace(_MLP, batch_size=1, steps_per_epoch=256),
    "full batch": replace(_TABLE, batch_size=50_000, steps_per_epoch=1),
    "10,000 inputs": replace(_TABLE, input_shape=(10_000,), steps_per_epoch=16),
    "1,000 classes": replace(_SHORT_TABLE, output_count=1000),
    "20 layers": replace(_TABLE, hidden_sizes=(128,) * 20, steps_per_epoch=16),
}
WORKLOAD_GROUPS = {
    "reference": REFERENCE_WORKLOADS,
    "features": FEATURE_WORKLOADS,
    "mixture": MIXTURE_WORKLOADS,
    "likelihoods": LIKELIHOOD_WORKLOADS,
}
WORKLOADS = REFERENCE_WORKLOADS | FEATURE_WORKLOADS | MIXTURE_WORKLOADS | LIKELIHOOD_WORKLOADS
