"""Train an epoch of a dense workload in JAX, as one JIT-compiled scan. Buffer donation has no effect on speed."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise

import jax
import numpy as np
import optax
from jax import numpy as jnp
from peers.losses import build_likelihood_losses, compute_mixture_nll
from workloads import EMBEDDING_BINS, EMBEDDING_SIZE, LEARNING_RATE, MUON_ITERATIONS, WEIGHT_DECAY, Workload

LOSSES = {
    "softmax": optax.softmax_cross_entropy_with_integer_labels,
    "linear": optax.l2_loss,
    "sigmoid": optax.sigmoid_binary_cross_entropy,
    "perceptron": lambda logits, labels: logits.max(1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0],
    "mixture": partial(compute_mixture_nll, array_module=jnp, logsumexp=jax.nn.logsumexp),
    **build_likelihood_losses(jnp, jax.lax.lgamma, jax.nn.logsumexp, jax.nn.softplus),
}


def _build_adam() -> optax.GradientTransformation:
    """Return Adam with the bias correction folded into the learning rate, as in nntrain.

    `optax.adam` applies the bias correction to every parameter.
    """

    def initialize_state(parameters):
        zeros = jax.tree.map(jnp.zeros_like, parameters)
        return jnp.zeros(()), zeros, zeros

    def compute_updates(gradients, state, _):
        step, first_moments, second_moments = state
        step = step + 1
        first_moments = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moments, gradients)
        second_moments = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second_moments, gradients)
        step_size = LEARNING_RATE * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        updates = jax.tree.map(lambda m, v: -step_size * m / (jnp.sqrt(v) + 1e-8), first_moments, second_moments)
        return updates, (step, first_moments, second_moments)

    return optax.GradientTransformation(initialize_state, compute_updates)


def _orthogonalize_matrix(matrix):
    """Return the Newton-Schulz approximation of the orthogonal factor of `matrix`, with a root mean square of 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix /= jnp.linalg.norm(matrix) + 1e-15
    for _ in range(MUON_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = (3.4445 * jnp.eye(len(gram)) - 4.775 * gram + 2.0315 * (gram @ gram)) @ matrix
    return matrix * (matrix.size**0.5 / (jnp.linalg.norm(matrix) + 1e-15))


def _build_muon() -> optax.GradientTransformation:
    """Return Adam with the update of each hidden weight matrix replaced by its orthogonalized first moment."""
    adam = _build_adam()

    def compute_updates(gradients, state, _):
        updates, state = adam.update(gradients, state, None)
        _, first_moments, _ = state
        for update, moment in zip(updates[:-1], first_moments[:-1], strict=True):
            update["weight"] = -0.2 * LEARNING_RATE * _orthogonalize_matrix(moment["weight"])
        return updates, state

    return optax.GradientTransformation(adam.init, compute_updates)


def _build_optimizer(workload: Workload) -> optax.GradientTransformation:
    transforms = {
        "sgd": [optax.sgd(LEARNING_RATE)],
        "momentum": [optax.sgd(LEARNING_RATE, 0.9)],
        "nesterov": [optax.sgd(LEARNING_RATE, 0.9, nesterov=True)],
        "muon": [_build_muon()],
        "adam": [_build_adam()],
        "adamw": [_build_adam(), optax.add_decayed_weights(-LEARNING_RATE * WEIGHT_DECAY)],
    }[workload.optimizer]
    if workload.clip_norm is not None:
        transforms.insert(0, optax.clip_by_global_norm(workload.clip_norm))
    return optax.chain(*transforms)


def _initialize_layers(workload: Workload, is_transposed: bool) -> list[dict]:
    generator = np.random.default_rng(0)
    layers = []
    for fan_in, units in pairwise([workload.dense_input_size, *workload.hidden_sizes, workload.logit_count]):
        weight = generator.normal(0, (2 / fan_in) ** 0.5, (fan_in, units))
        layers.append({"weight": weight.T if is_transposed else weight, "bias": np.zeros(units)})
    for layer in layers[:-1]:
        if workload.batch_norm:
            layer["gain"] = np.ones_like(layer["bias"])
        if workload.activation == "prelu":
            layer["slope"] = np.ones_like(layer["bias"])
    if workload.input_layer == "scale":
        layers[0]["scale"] = np.ones(workload.input_shape)
    elif workload.input_layer == "embedding":
        layers[0]["embedding"] = np.zeros((*workload.input_shape, EMBEDDING_BINS, EMBEDDING_SIZE))
    return jax.tree.map(lambda array: jnp.asarray(array, workload.dtype), layers)


def _embed_features(x, weight):
    """Append the piecewise linear embedding of each feature to `x` (batch, features)."""
    encoded = jnp.clip((x.T[:, :, None] - jnp.linspace(-3, 3, EMBEDDING_BINS)) * (EMBEDDING_BINS / 6), 0, 1)
    return jnp.hstack([x, (encoded @ weight).transpose(1, 0, 2).reshape(len(x), -1)])


def _compute_loss(workload: Workload, is_transposed: bool, layers, x, targets, key):
    def apply_weight(x, layer):
        return x @ (layer["weight"].T if is_transposed else layer["weight"])

    if workload.input_noise:
        x += workload.input_noise * jax.random.normal(key, x.shape, x.dtype)
    if workload.input_layer == "scale":
        x = x * layers[0]["scale"]
    elif workload.input_layer == "embedding":
        x = _embed_features(x, layers[0]["embedding"])
    for index, layer in enumerate(layers[:-1]):
        y = apply_weight(x, layer)
        if workload.batch_norm:
            y = jax.nn.standardize(y, 0) * layer["gain"]
        y = y + layer["bias"]
        y = jnp.where(y > 0, y, layer["slope"] * y) if "slope" in layer else getattr(jax.nn, workload.activation)(y)
        if workload.dropout:
            keep_probability = 1 - workload.dropout
            y *= jax.random.bernoulli(jax.random.fold_in(key, index), keep_probability, y.shape) / keep_probability
        x = x + y if workload.residual and index > 0 else y
    return LOSSES[workload.output_type](apply_weight(x, layers[-1]) + layers[-1]["bias"], targets).mean()


def list_options(workload: Workload) -> list[str]:
    """Return the tuning options that may speed up `workload`."""
    return [
        "eigen",  # multiply matrices with Eigen instead of YNNPACK
        "transposed",  # store weights as (units, inputs)
        "unrolled",  # run two steps per loop iteration
        "gathered",  # gather all shuffled batches before the loop
    ]


def build_epoch_function(workload: Workload, options: Collection[str]) -> Callable[[], object]:
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    optimizer = _build_optimizer(workload)
    initial_layers = _initialize_layers(workload, "transposed" in options)
    compute_loss_and_gradients = jax.value_and_grad(partial(_compute_loss, workload, "transposed" in options))
    compiler_options: dict[str, object] = {"xla_cpu_prefer_vector_width": 512}
    if "eigen" in options:
        compiler_options["xla_cpu_experimental_ynn_fusion_type"] = ""

    @partial(jax.jit, compiler_options=compiler_options)
    def scan_batches(state, batch_indices, *arrays):
        def run_step(state, scan_inputs):
            layers, optimizer_state = state
            indices, batch = scan_inputs
            key = jax.random.key(indices[0]) if workload.dropout or workload.input_noise else None
            if batch is None:
                batch = [array[indices] for array in arrays]
            loss, gradients = compute_loss_and_gradients(layers, *batch, key)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state, layers)
            return (optax.apply_updates(layers, updates), optimizer_state), loss

        batches = [array[batch_indices] for array in arrays] if "gathered" in options else None
        return jax.lax.scan(run_step, state, (batch_indices, batches), unroll=2 if "unrolled" in options else 1)

    generator = np.random.default_rng(0)
    state = initial_layers, optimizer.init(initial_layers)
    inputs, targets = map(jnp.asarray, workload.generate_data())

    def run_epoch() -> object:
        nonlocal state
        batch_indices = generator.permutation(len(inputs)).reshape(-1, workload.batch_size)
        state, losses = scan_batches(state, batch_indices, inputs, targets)
        return losses.block_until_ready()

    return run_epoch
