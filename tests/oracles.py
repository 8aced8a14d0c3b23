"""A NumPy reference implementation of the network, with one example per row, against which kernels are tested.

A `layer` is the config of one layer as a dict, and its `parameters` are keyed by name without the layer's prefix.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, log_softmax

BATCH_NORM_EPSILON = 1e-5
TABLE_NUMERIC_COUNT = 19  # of `tests.networks.TABULAR_INPUT`
SPATIAL_AXES = (2, 3)

ACTIVATIONS = {
    "identity": lambda x, alpha: x,
    "sigmoid": lambda x, alpha: expit(x),
    "tanh": lambda x, alpha: np.tanh(x),
    "relu": lambda x, alpha: np.maximum(x, 0),
    "leaky_relu": lambda x, alpha: np.where(x > 0, x, (0.01 if alpha is None else alpha) * x),
    "prelu": lambda x, alpha: np.where(x > 0, x, alpha * x),
    "elu": lambda x, alpha: np.where(x > 0, x, (1 if alpha is None else alpha) * np.expm1(x)),
    "swish": lambda x, alpha: x * expit(x),
}


def compute_network_inputs(dataset, input_spec):
    """Return the scaled inputs of the first layer: channels-first images, or numeric and one-hot features.

    For an image beside table columns, return both.
    """
    if input_spec.columns:
        columns = compute_network_inputs(dataset.drop_image(), input_spec.columns)
        return compute_network_inputs(dataset, input_spec._replace(columns=None)), columns
    numeric = dataset.numeric[dataset.row_indices].astype(float).reshape(-1, *input_spec.shape)
    if input_spec.shift is not None:
        numeric = (numeric - input_spec.shift) / input_spec.scale
    if numeric.ndim == 4:
        return numeric.transpose(0, 3, 1, 2)
    codes = dataset.category_codes[dataset.row_indices]
    one_hots = [codes[:, [column]] == np.arange(count) for column, count in enumerate(input_spec.cardinalities)]
    return np.hstack([numeric, *one_hots])


def compute_logits(layers, state, x, training=False):
    """Return the logits of the network with hidden `layers` and weights `state` for inputs `x`, without dropout."""
    x, columns = x if isinstance(x, tuple) else (x, None)
    state = {name: array.astype(float) for name, array in state.items()}
    x = apply_hidden_layers(layers, state, x, training, columns=columns)
    return flatten_examples(x) @ state["output.weight"].T + state["output.bias"]


def compute_monotone_logits(layers, state, x, signs, roles):
    """Return the logits under constraints. `signs` maps input indices to 1 or -1, and `roles` is from the head."""
    constrained = x[:, list(signs)] * list(signs.values())
    free = np.where(np.isin(np.arange(x.shape[1]), list(signs)), 0, x)
    hidden = apply_hidden_layers(layers, state, free, training=False)

    def compute_ramps(name, values):
        ramps = []
        for column, knots, center in zip(values.T, state[f"{name}.knots"], state[f"{name}.center"], strict=True):
            for edges in sliding_window_view(knots, 2):
                ramps.append(np.interp(column, edges, [0, 0.25]) - np.interp(center, edges, [0, 0.25]))
        return np.column_stack(ramps)

    def combine_basis(name, basis, rectified_count):
        coefficients = (hidden @ state[f"{name}.weight"].T + state[f"{name}.bias"]).reshape(len(x), -1, basis.shape[1])
        coefficients[:, :rectified_count] = np.logaddexp(0, coefficients[:, :rectified_count])
        return np.einsum("nrk,nk->nr", coefficients, basis)

    basis = compute_ramps("monotone.main", constrained) if layers else constrained
    terms = combine_basis("monotone.main", basis, len(roles.increasing))
    if layers and len(signs) > 1:
        index_ramps = compute_ramps("monotone.joint", combine_basis("monotone.index", basis, None))
        terms += combine_basis("monotone.joint", index_ramps, len(roles.increasing))
    logits = compute_logits(layers, state, free)
    logits[:, [*roles.increasing, *roles.free]] += terms
    return logits


def apply_hidden_layers(layers, state, x, training, parent_prefix="", key="layers", columns=None):
    for index, layer in enumerate(layers):
        prefix = f"{parent_prefix}{key}.{index}."
        parameters = {name.removeprefix(prefix): array for name, array in state.items() if name.startswith(prefix)}
        match layer["type"]:
            case "dense":
                x = apply_bias_and_activation(flatten_examples(x) @ parameters["weight"].T, parameters, layer, training)
            case "conv":
                x = apply_convolution(x, parameters["weight"], layer)
                x = apply_bias_and_activation(x, parameters, layer, training)
            case "residual":
                branch = apply_hidden_layers(layer["layers"], state, x, training, prefix)
                shortcut = apply_hidden_layers(layer.get("shortcut") or [], state, x, training, prefix, "shortcut")
                shortcut = project_shortcut(shortcut, parameters, branch.shape)
                x = ACTIVATIONS[layer.get("activation", "identity")](branch + shortcut, None)
            case "max_pool" | "average_pool" | "global_max_pool" | "global_average_pool":
                x = apply_pooling(x, layer)
            case "squeeze_excitation":
                hidden = x.mean(SPATIAL_AXES) @ parameters["layers.0.weight"].T + parameters["layers.0.bias"]
                hidden = ACTIVATIONS[layer.get("activation", "relu")](hidden, None)
                x = x * expit(hidden @ parameters["layers.1.weight"].T + parameters["layers.1.bias"])[..., None, None]
            case "columns":
                branch = apply_hidden_layers(layer.get("layers", []), state, columns, training, prefix)
                x = np.hstack([flatten_examples(x), branch])
            case "embedding":
                x = apply_embedding(x, parameters, layer)
            case "scale":
                x = x * broadcast_channels(parameters["factor"], x)
            case "dropout":
                pass
            case layer_type:
                raise NotImplementedError(f"no reference implementation for layer type '{layer_type}'")
    return x


def flatten_examples(x):
    return x.reshape(len(x), -1)


def broadcast_channels(values, x):
    """Reshape per-channel `values` so that they broadcast against `x`."""
    return values[:, None, None] if x.ndim == 4 else values


def apply_embedding(x, parameters, layer):
    """Embed inputs shaped like `tests.networks.TABULAR_INPUT`, whose embedded categories come first."""
    outputs = [x[:, :TABLE_NUMERIC_COUNT]]
    one_hots = x[:, TABLE_NUMERIC_COUNT:]
    for name, weight in parameters.items():
        if name.startswith("categories"):
            cardinality = weight.shape[1]
            outputs.append(one_hots[:, :cardinality] @ weight.T)
            one_hots = one_hots[:, cardinality:]
    outputs.append(one_hots)
    for row, increments in enumerate(parameters.get("numbers.weight", ())):
        feature = row // layer.get("units", 4)
        knots = parameters["numbers.knots"][feature]
        knot_values = np.cumsum([0, *increments])
        center_value = np.interp(parameters["numbers.centre"][feature], knots, knot_values)
        outputs.append(np.interp(x[:, [feature]], knots, knot_values) - center_value)
    if "target_encoding" in layer:  # without training data, no key is known; test_target_encoding.py has the lookups
        outputs.append(np.zeros((len(x), parameters["target_encoding.statistics"].size)))
    return np.hstack(outputs)


def apply_bias_and_activation(x, parameters, layer, training):
    """Apply the bias, or batch normalization instead, and then the activation of `layer` to `x`."""
    if layer.get("batch_norm"):
        is_frozen = layer.get("frozen") or layer["batch_norm"] == "frozen_statistics"
        x = apply_batch_norm(x, parameters, use_batch_statistics=training and not is_frozen)
    else:
        x = x + broadcast_channels(parameters["bias"], x)
    alpha = broadcast_channels(parameters["slope"], x) if "slope" in parameters else layer.get("coefficient")
    return ACTIVATIONS[layer.get("activation", "relu")](x, alpha)


def apply_batch_norm(x, parameters, use_batch_statistics):
    axes = (0, *range(2, x.ndim))
    mean = x.mean(axes) if use_batch_statistics else parameters["mean"]
    variance = x.var(axes) if use_batch_statistics else parameters["variance"]
    normalized = (x - broadcast_channels(mean, x)) / broadcast_channels(np.sqrt(variance + BATCH_NORM_EPSILON), x)
    return normalized * broadcast_channels(parameters["scale"], x) + broadcast_channels(parameters["shift"], x)


def expand_to_pair(value, x, signal_value=1):
    """Return `value` as a (vertical, horizontal) pair. On a signal `x`, a scalar is paired with `signal_value`."""
    if isinstance(value, list):
        return value
    is_signal = x.shape[2] == 1
    return [signal_value if is_signal else value, value]


def extract_windows(x, size, stride):
    stride_y, stride_x = stride
    return sliding_window_view(x, size, SPATIAL_AXES)[:, :, ::stride_y, ::stride_x]


def apply_convolution(x, weight, layer):
    kernel_size = weight.shape[2:]
    stride = expand_to_pair(layer.get("stride", 1), x)
    padding = layer.get("padding", 0)
    if padding == "same":
        axes = zip(x.shape[2:], kernel_size, stride, strict=True)
        totals = [max(size - (length % step or step), 0) for length, size, step in axes]
        pad_widths = [(total // 2, total - total // 2) for total in totals]
    else:
        pad_widths = [(width, width) for width in expand_to_pair(padding, x, signal_value=0)]
    padded = np.pad(x, [(0, 0), (0, 0), *pad_widths])
    group_count = layer.get("groups", 1)
    groups = zip(np.split(padded, group_count, axis=1), np.split(weight, group_count), strict=True)
    return np.hstack(
        [np.einsum("ncyxij,fcij->nfyx", extract_windows(x, kernel_size, stride), w, optimize=True) for x, w in groups]
    )


def apply_pooling(x, layer):
    reduce = np.max if "max" in layer["type"] else np.mean
    if layer["type"].startswith("global"):
        return reduce(x, SPATIAL_AXES)
    size = expand_to_pair(layer.get("size", 2), x)
    stride = expand_to_pair(layer.get("stride", size), x)
    pad_widths = [(width, width) for width in expand_to_pair(layer.get("padding", 0), x, signal_value=0)]
    x = np.pad(x, [(0, 0), (0, 0), *pad_widths], constant_values=-np.inf if reduce is np.max else 0)
    return reduce(extract_windows(x, size, stride), (-2, -1))


def project_shortcut(x, parameters, output_shape):
    """Map the input `x` of a residual block to `output_shape`, by padding, cropping or stride 2 and a linear map."""
    if "projection.weight" not in parameters:
        return x
    weight = parameters["projection.weight"]
    if len(output_shape) == 2:
        return flatten_examples(x) @ weight.T
    for axis in SPATIAL_AXES:
        input_size = x.shape[axis]
        output_size = output_shape[axis]
        if output_size > input_size:
            padding = (output_size - input_size) // 2
            x = np.pad(x, [(padding, padding) if other == axis else (0, 0) for other in range(x.ndim)])
        elif input_size == 2 * output_size - 1:
            x = x.take(2 * np.arange(output_size), axis)
        else:
            x = x.take(np.arange(output_size) + (input_size - output_size) // 2, axis)
    return np.einsum("ncyx,fc->nfyx", x, weight[:, :, 0, 0])


def compute_losses(output, logits, targets):
    """Return the loss of each row for the head whose config is `output`."""
    if output["type"] == "softmax":
        return -np.take_along_axis(log_softmax(logits, 1), targets.astype(int), 1)[:, 0]
    if output["type"] == "perceptron":
        scores = np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits
        return scores.max(1) - np.take_along_axis(scores, targets.astype(int), 1)[:, 0]
    if output["type"] == "sigmoid":
        return (np.logaddexp(0, logits) - targets * logits).sum(1)
    predictions = ACTIVATIONS[output.get("activation", "identity")](logits, None)
    return ((predictions - targets) ** 2).sum(1) / 2
