"""Builders of small networks, random datasets and trainers for the numerical tests."""

import numpy as np

from nntrain.config.config import Config
from nntrain.config.layer_base import ActivationName
from nntrain.config.model import ModelSpec
from nntrain.config.resolved import ResolvedConfig
from nntrain.dataset import ArrayDataset, InputSpec
from nntrain.engine.tape import Placeholder
from nntrain.heads.targets import ClassTargets, MultiLabelTargets, NumericTargets
from nntrain.network.executor import Executor
from nntrain.training.events import EpochEnd

TABULAR_INPUT = InputSpec((19,), cardinalities=(3, 2))
IMAGE_INPUT = InputSpec((9, 11, 3))
SIGNAL_INPUT = InputSpec((1, 23, 2))
MIXED_INPUT = IMAGE_INPUT._replace(columns=TABULAR_INPUT)
ASINH_INPUT = TABULAR_INPUT._replace(outlier_limits=np.full(19, 1.5), number_indices={"a": 11, "b": 2, "c": 3})
MONOTONE_DIRECTIONS = {"a": "increasing", "b": "decreasing", "c": "increasing"}

CLASS_TARGETS = ClassTargets(("y",), (tuple("abcde"),))
BINARY_TARGETS = ClassTargets(("y",), (("no", "yes"),))
LABEL_TARGETS = MultiLabelTargets(("a", "b", "c"), (("no", "yes"),) * 3)
NUMERIC_TARGETS = NumericTargets(("a", "b"), shift=np.zeros(2), scale=np.ones(2))


def make_dense_spec(units=7, **settings):
    return {"type": "dense", "units": units, **settings}


def make_conv_spec(filters=5, size=3, **settings):
    return {"type": "conv", "filters": filters, "size": size, **settings}


def make_residual_spec(*layers, **settings):
    return {"type": "residual", "layers": list(layers), **settings}


# Every layer type and activation, on odd sizes. Each case gets an oracle comparison and a gradient check.
LAYER_CASES = {
    "no hidden layer": (TABULAR_INPUT, []),
    **{
        name: (TABULAR_INPUT, [make_dense_spec(33, activation=name), make_dense_spec(activation=name)])
        for name in ActivationName.__args__
    },
    "custom coefficients": (
        TABULAR_INPUT,
        [make_dense_spec(activation="elu", coefficient=0.4), make_dense_spec(activation="leaky_relu", coefficient=0.3)],
    ),
    "wide": (TABULAR_INPUT, [make_dense_spec(131), make_dense_spec(67, activation="tanh")]),
    "sparse gradients": (TABULAR_INPUT, [make_dense_spec(165), make_dense_spec(83, dropout=0.2), make_dense_spec(3)]),
    "batch norm": (
        TABULAR_INPUT,
        [make_dense_spec(batch_norm=True), make_dense_spec(9, batch_norm=True, activation="prelu")],
    ),
    "dropout": (
        TABULAR_INPUT,
        [{"type": "dropout", "rate": 0.2}, make_dense_spec(dropout=0.3), make_dense_spec(dropout=0.1, batch_norm=True)],
    ),
    "frozen": (
        TABULAR_INPUT,
        [
            make_dense_spec(frozen=True),
            make_dense_spec(),
            make_dense_spec(frozen=True, batch_norm=True, activation="prelu"),
        ],
    ),
    "scale": (TABULAR_INPUT, [{"type": "scale"}, make_dense_spec(), {"type": "scale"}]),
    "scaled channels": (IMAGE_INPUT, [make_conv_spec(), {"type": "scale"}]),
    "embedded numeric features": (
        TABULAR_INPUT,
        [{"type": "embedding", "bins": 7, "units": 3}, {"type": "scale"}, make_dense_spec()],
    ),
    "embedded categories": (TABULAR_INPUT, [{"type": "embedding", "bins": 0, "most_one_hot": 1}, make_dense_spec()]),
    "embedded table": (
        TABULAR_INPUT,
        [{"type": "embedding", "bins": 18, "most_one_hot": 2, "category_units": 5}, make_dense_spec()],
    ),
    "target encoding and column dropout": (
        TABULAR_INPUT._replace(number_indices={"a": 4}, category_indices={"b": 0}),
        [
            {"type": "embedding", "bins": 5, "target_encoding": {"columns": ["a", "b"]}, "column_dropout": 0.3},
            make_dense_spec(),
        ],
    ),
    "conv": (IMAGE_INPUT, [make_conv_spec(), make_conv_spec(9, [2, 4], activation="prelu"), make_dense_spec()]),
    "conv with strides": (
        IMAGE_INPUT,
        [
            make_conv_spec(padding=[1, 2]),
            make_conv_spec(7, 4, stride=[2, 3], padding="same"),
            make_conv_spec(3, 2, stride=2),
        ],
    ),
    "conv with batch norm": (
        IMAGE_INPUT,
        [make_conv_spec(batch_norm=True, dropout=0.2), make_conv_spec(batch_norm=True, padding=1)],
    ),
    "max pool": (
        IMAGE_INPUT,
        [
            make_conv_spec(size=2),
            {"type": "max_pool"},
            make_conv_spec(size=1, activation="swish"),
            {"type": "max_pool"},
        ],
    ),
    "strided conv and wide max pool": (
        IMAGE_INPUT,
        [
            make_conv_spec(size=1),
            make_conv_spec(4, 2, stride=[1, 2], padding=1),
            {"type": "max_pool", "size": [3, 2], "stride": 2},
        ],
    ),
    "overlapping pools": (
        IMAGE_INPUT,
        [
            make_conv_spec(),
            {"type": "max_pool", "size": 3, "stride": 1},
            {"type": "average_pool", "size": [2, 3], "stride": 2},
        ],
    ),
    "padded pools": (
        IMAGE_INPUT,
        [
            make_conv_spec(),
            {"type": "max_pool", "size": 3, "stride": 2, "padding": 1},
            {"type": "average_pool", "size": [2, 3], "padding": [1, 1]},
        ],
    ),
    "many filters": (
        IMAGE_INPUT,
        [make_conv_spec(37, stride=2, padding=1), make_conv_spec(33, [3, 4], padding=1), make_conv_spec(34, 1)],
    ),
    "grouped conv": (
        IMAGE_INPUT,
        [
            make_conv_spec(6, groups=3, padding=1),
            make_conv_spec(6, 5, groups=6, stride=2, padding=2),
            make_conv_spec(4, groups=2),
        ],
    ),
    "frozen statistics": (
        IMAGE_INPUT,
        [
            make_conv_spec(batch_norm="frozen_statistics"),
            make_conv_spec(groups=5, padding=1, batch_norm="frozen_statistics", activation="identity"),
            make_conv_spec(32, 1, batch_norm=True, frozen=True),
            make_conv_spec(32, stride=2, batch_norm="frozen_statistics", activation="swish"),
            make_dense_spec(batch_norm="frozen_statistics"),
        ],
    ),
    "squeeze and excitation": (
        IMAGE_INPUT,
        [{"type": "squeeze_excitation", "units": 2}, make_conv_spec(), {"type": "squeeze_excitation", "units": 3}],
    ),
    "explicit shortcut": (
        IMAGE_INPUT,
        [
            make_conv_spec(),
            make_residual_spec(
                make_conv_spec(6, stride=2, padding=1),
                shortcut=[make_conv_spec(6, 1, stride=2, batch_norm=True, activation="identity")],
                activation="relu",
            ),
        ],
    ),
    "columns": (
        MIXED_INPUT,
        [
            make_conv_spec(),
            {"type": "columns", "layers": [{"type": "embedding", "bins": 5, "most_one_hot": 2}, make_dense_spec()]},
            make_dense_spec(),
        ],
    ),
    "columns beside cached features": (
        InputSpec((1, 1, 13), columns=TABULAR_INPUT),
        [{"type": "columns"}, make_dense_spec(batch_norm=True)],
    ),
    "global average": (IMAGE_INPUT, [make_conv_spec(activation="tanh"), {"type": "global_average_pool"}]),
    "global max": (IMAGE_INPUT, [make_conv_spec(), {"type": "global_max_pool"}, make_dense_spec()]),
    "signal": (SIGNAL_INPUT, [make_conv_spec(size=4, padding=2), {"type": "average_pool"}, make_conv_spec(stride=2)]),
    "residual dense": (
        TABULAR_INPUT,
        [
            make_residual_spec(make_dense_spec(), make_dense_spec(9)),
            make_residual_spec(make_dense_spec(9, dropout=0.2), activation="relu"),
        ],
    ),
    "residual conv": (
        IMAGE_INPUT,
        [
            make_conv_spec(padding="same"),
            make_residual_spec(make_conv_spec(padding="same", batch_norm=True)),
            make_residual_spec(make_conv_spec(6)),
            make_residual_spec(make_conv_spec(4, padding="same", stride=2), activation="tanh"),
            make_residual_spec(make_conv_spec(4, 1, padding=1)),
        ],
    ),
}
LINEAR_PATH_LAYERS = [{"type": "embedding", "bins": 0, "most_one_hot": 2, "category_units": 5}, make_dense_spec()]


def make_random_dataset(
    inputs=TABULAR_INPUT, targets=CLASS_TARGETS, row_count=37, dtype=np.float64, weighted=False, seed=0
):
    """Return `row_count` random rows. The category codes include -1, the code of an unseen category."""
    rng = np.random.default_rng(seed)
    numeric = rng.standard_normal((row_count, np.prod(inputs.shape))).astype(dtype)
    cardinalities = inputs.table_spec.cardinalities
    codes = rng.integers(-1, np.array(cardinalities, int), (row_count, len(cardinalities)), np.int32)
    if isinstance(targets, NumericTargets):
        target_values = rng.standard_normal((row_count, len(targets.names)))
    else:
        target_values = rng.integers(0, len(targets.classes[0]), (row_count, len(targets.names))).astype(float)
    sample_weights = rng.uniform(0, 3, row_count) if weighted else None
    features = inputs.columns and rng.standard_normal((row_count, *inputs.columns.shape)).astype(dtype)
    return ArrayDataset(numeric, codes, target_values, sample_weights, np.arange(row_count), column_features=features)


def make_dataset(inputs, targets):
    """Return a dataset of numeric `inputs` and `targets` that are already encoded."""
    row_count = len(inputs)
    numeric = np.ascontiguousarray(inputs, float).reshape(row_count, -1)
    target_values = np.ascontiguousarray(targets, float).reshape(row_count, -1)
    return ArrayDataset(numeric, np.zeros((row_count, 0), np.int32), target_values, None, np.arange(row_count))


def initialize_network(layers, input_spec, targets, dtype, seed, train=None, **model):
    """Build a network with the initial weights of a fit on `train`."""
    architecture = ModelSpec.model_validate({"layers": layers, **model}).resolve_architecture(targets)
    net = architecture.build_network(input_spec, targets, dtype)
    net.initialize_parameters(seed, train)
    return net


def build_network(layers, inputs=TABULAR_INPUT, targets=CLASS_TARGETS, dtype=np.float64, seed=0, **model):
    """Build a network with every parameter perturbed, so that a zero bias or a unit variance cannot mask a bug."""
    net = initialize_network(layers, inputs, targets, dtype, seed, **model)
    rng = np.random.default_rng(seed)
    state = net.state_dict()
    net.load_matching_weights(
        {name: state[name] + rng.uniform(-0.1, 0.1, state[name].shape) for name in net.named_parameters}
    )
    return net


def build_linear_path_network(dtype=np.float64, **model):
    """Build a network with one embedded and one one-hot column, for which inputs beyond 1.5 are outliers."""
    return build_network(LINEAR_PATH_LAYERS, ASINH_INPUT, NUMERIC_TARGETS, dtype, linear_path=True, **model)


def run_training_transform(dataset, input_spec, record_transform, rng_key=0, thread_count=1):
    """Return the result of `record_transform(tile, inputs)` in one training step, shaped (rows, *input_spec.shape)."""
    placeholder = Placeholder(np.float64, 2)

    def record_tile(tile, loader):
        loader.store_outputs(record_transform(tile, loader.load_inputs()), placeholder, loader.source.input_indices)

    executor = Executor(build_network([], input_spec), len(dataset), thread_count, record_tile, training=True)
    executor.load_batches(dataset, np.array([0, len(dataset)]), None, rng_key)
    outputs = np.zeros(dataset.numeric.shape)
    placeholder.bind(outputs)
    executor.run_batches()
    return outputs.reshape(-1, *input_spec.shape)


def _build_config(targets, training=(), **blocks):
    """Return a member's config with one epoch, one thread and no early stopping, unless overridden by keyword."""
    training = {"epochs": 1, "threads": 1} | dict(training)
    settings = {"data": {"train": "unread.csv"}, "early_stopping": None, "training": training}
    return ResolvedConfig.from_settings(Config.model_validate(settings | blocks), targets).members[0]


def build_trainer(net, train, validation=None, threads=1, *, training=(), **blocks):
    """Build a trainer for `net` from the config sections `training` and `blocks`."""
    return _build_config(net.targets, {"threads": threads} | dict(training), **blocks).build_trainer(
        net, train, validation
    )


def build_initialized_trainer(inputs, targets, train, validation=None, **blocks):
    """Build a network from the `model` section of `blocks`, initialized as in a fit, and return its trainer."""
    config = _build_config(targets, **blocks)
    net = config.build_network(inputs, targets, train)
    return config.build_trainer(net, train, validation)


def collect_history(trainer):
    """Run `trainer` to completion and return its history rows, without timings so that runs are comparable."""
    return [event.row | {"seconds": None} for event in trainer.run_epochs() if isinstance(event, EpochEnd)]
