"""The defaults and the checks for full-batch optimizers."""

from nntrain.config.architecture import check_training_memory
from nntrain.config.optimizer import FullBatchSpec, LbfgsSpec
from nntrain.config.training import TrainingSpec
from nntrain.errors import ConfigError
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.stored_format import Settings

ROW_BUDGET = 2 * 10**8  # the default iteration count is this divided by the row count, within bounds
PIXEL_BUDGET = 4 * 10**9  # for the default convolutional network, it is at most this divided by the total pixel count
LBFGS_PAIR_BYTES = 3 * 16  # per weight: two float64 values, and their copies while a checkpoint is written


def adapt_defaults_to_full_batch(
    defaults: Settings, optimizer: FullBatchSpec, epochs: int | None, row_count: int, pixel_count: int
) -> Settings:
    """Return `defaults` without dropout or augmentation, and with training.epochs in iterations of `optimizer`.

    `pixel_count` is the size of one image if the default convolutional network is used, and otherwise 0.
    """
    iterations = min(2000, max(200, ROW_BUDGET // row_count))
    if pixel_count:
        iterations = min(iterations, max(100, PIXEL_BUDGET // (row_count * pixel_count)))
    if optimizer.after:
        training: Settings = {"epochs": epochs or optimizer.after_epochs + iterations}
    else:
        training = {"epochs": epochs or iterations, "batch_size": "full"}
    settings = defaults | {"training": defaults["training"] | training}
    settings.pop("augmentation", None)
    if "layers" in defaults.get("model", ()):
        layers = [
            {key: value for key, value in layer.items() if key != "dropout"}
            for layer in defaults["model"]["layers"]
            if layer["type"] != "dropout"
        ]
        settings["model"] = defaults["model"] | {"layers": layers, "ngram_dropout": 0.0}
    return settings


def check_full_batch_training(
    optimizer: FullBatchSpec, training: TrainingSpec, epochs: int, network: Network, loss: Loss, row_count: int
) -> None:
    """Raise ConfigError if the loss is stochastic, or if `optimizer` has no epochs left or exceeds the memory limit."""
    requirement = f"{optimizer.type} requires a deterministic loss, but"
    for is_used, name, key in [
        (network.text_table and network.text_input.dropout, "n-gram dropout", ("model", "ngram_dropout")),
        (network.is_stochastic, "dropout", ("model", "layers")),
        (loss.augmentation, "augmentation", ("augmentation",)),
        (loss.tangents, "tangent propagation", ("regularizer", "tangent_propagation")),
    ]:
        if is_used:
            raise ConfigError(
                f"{requirement} {name} is random", key, hint="use regularizer.weight_decay instead, or adam"
            )
    if optimizer.after is None:
        if (batch_size := training.get_batch_size(row_count)) < row_count:
            message = f"{requirement} a batch has only {batch_size:,} of {row_count:,} rows; set it to 'full'"
            raise ConfigError(message, ("training", "batch_size"))
        if training.sampling == "with_replacement":
            message = f"{requirement} 'with_replacement' samples different rows in each epoch; remove this setting"
            raise ConfigError(message, ("training", "sampling"))
    elif epochs <= optimizer.after_epochs:
        cause = f"{epochs} must exceed optimizer.after_epochs ({optimizer.after_epochs}) for {optimizer.type} to run"
        raise ConfigError(
            cause, ("training", "epochs"), hint="increase training.epochs, or reduce optimizer.after_epochs"
        )
    if isinstance(optimizer, LbfgsSpec):
        value_count = LBFGS_PAIR_BYTES * optimizer.memory * network.trainable_size // network.dtype.itemsize
        check_training_memory(network, value_count, "reduce optimizer.memory, or use cg", ("optimizer", "memory"))
