"""The candidates of the default portfolio, from which the noise and the structure of a table select a few."""

from collections.abc import Sequence
from typing import NamedTuple

from nntrain.config.defaults.tables import DEFAULT_ACTIVATIONS, choose_dense_layers
from nntrain.dataset import InputSpec
from nntrain.stored_format import Settings

RELU_ACTIVATIONS = ("relu", "relu", "relu")  # cheaper to train, because the engine skips zeros


class Candidate(NamedTuple):
    """How one network differs from that of `choose_table_defaults`."""

    activations: Sequence[str] = DEFAULT_ACTIVATIONS  # of each dense layer
    width_factor: float = 1.0
    dropout: float = 0.1
    column_dropout: float = 0.0
    input_noise: float = 0.0
    embeds_numbers: bool = True
    encodes_targets: bool = False
    learning_rate: float = 0.005
    embedding_rate_factor: float = 1.0
    weight_decay: float = 0.3
    scale_decay: float = 0.0  # with decayed weights, this shrinks all weights of a weak feature, as a group lasso does
    epoch_factor: float = 1.0
    muon_iterations: int | None = None
    batch_size: int | None = None

    def to_settings(
        self, input_layers: Sequence[Settings], inputs: InputSpec, units: int, target_encoding: Settings | None
    ) -> Settings:
        """Return the spec of this candidate, given the default `input_layers` and the `units` of a dense layer."""
        first, *others = input_layers
        rate_factors = {"*.factor": 8.0 if self.scale_decay else 4.0}
        if first["type"] == "embedding":
            first = first | {
                "bins": first["bins"] if self.embeds_numbers else 0,
                "column_dropout": self.column_dropout,
                "target_encoding": target_encoding if self.encodes_targets else None,
            }
            has_vectors = max(inputs.cardinalities, default=0) > first["most_one_hot"]
            if self.embedding_rate_factor != 1 and (has_vectors or (first["bins"] and inputs.shape[0])):
                rate_factors["layers.0.*.weight"] = self.embedding_rate_factor
        elif self.column_dropout:
            others.append({"type": "dropout", "rate": self.column_dropout})
        width = 16 * round(self.width_factor * units / 16)
        scale_group = {"scale": {"arrays": ["*.factor"], "weight_decay": self.scale_decay}}
        return {
            "layers": [first, *others, *choose_dense_layers(inputs, width, self.activations, self.dropout)],
            "learning_rate": self.learning_rate,
            "muon_iterations": self.muon_iterations,
            "batch_size": self.batch_size,
            "rate_factors": rate_factors,
            "regularizer": {"weight_decay": self.weight_decay, "groups": scale_group if self.scale_decay else {}},
            "augmentation": {"noise": self.input_noise} if self.input_noise and inputs.shape[0] else None,
            "epoch_factor": self.epoch_factor,
        }


CANDIDATES = {
    "standard": Candidate(width_factor=1.25, scale_decay=0.05),
    "low_noise": Candidate(dropout=0.0, learning_rate=0.012, scale_decay=0.05, epoch_factor=2),
    "raw_numbers": Candidate(
        RELU_ACTIVATIONS, width_factor=1.25, embeds_numbers=False, learning_rate=0.01, epoch_factor=1.5
    ),
    "noisy_inputs": Candidate(input_noise=0.15, embedding_rate_factor=0.3, epoch_factor=0.75),
    "sparse": Candidate(
        DEFAULT_ACTIVATIONS[:2], column_dropout=0.05, learning_rate=0.01, weight_decay=1.0, scale_decay=0.3
    ),
    "regularized": Candidate(column_dropout=0.2, weight_decay=2.0, scale_decay=0.3, epoch_factor=0.4),
    "shallow": Candidate(
        DEFAULT_ACTIVATIONS[:1],
        width_factor=1.5,
        dropout=0.2,
        column_dropout=0.15,
        embedding_rate_factor=0.3,
        weight_decay=1.0,
        scale_decay=0.3,
        epoch_factor=0.5,
    ),
    "target_encoded": Candidate(
        DEFAULT_ACTIVATIONS[:2],
        dropout=0.2,
        column_dropout=0.1,
        encodes_targets=True,
        embedding_rate_factor=0.02,
        epoch_factor=0.4,
    ),
    "linear": Candidate((), embeds_numbers=False, learning_rate=0.01, weight_decay=0.1, epoch_factor=0.25),
}

# With thousands of rows, an epoch has enough steps that a short schedule with a high learning rate does as well.
LARGE_TABLE_CANDIDATES = CANDIDATES | {
    "standard": Candidate(dropout=0.05, learning_rate=0.02, scale_decay=0.05, epoch_factor=0.4),
    "low_noise": CANDIDATES["low_noise"]._replace(
        width_factor=0.75, dropout=0.02, learning_rate=0.02, epoch_factor=0.7, muon_iterations=2, batch_size=512
    ),
    "noisy_inputs": CANDIDATES["noisy_inputs"]._replace(learning_rate=0.01, epoch_factor=0.3),
    "sparse": CANDIDATES["sparse"]._replace(learning_rate=0.015, weight_decay=0.8, epoch_factor=0.7),
}

# A time limit adds these in order, which is that of their gain for their cost.
EXTRA_CANDIDATES = {
    "sparse_muon": CANDIDATES["sparse"]._replace(weight_decay=2.0, muon_iterations=2, batch_size=256),
    "regularized_wide": CANDIDATES["regularized"]._replace(width_factor=2, epoch_factor=1),
    "low_noise_muon": CANDIDATES["low_noise"]._replace(
        dropout=0.05, learning_rate=0.01, epoch_factor=4, muon_iterations=2, batch_size=256
    ),
    "wide": CANDIDATES["standard"]._replace(width_factor=2, dropout=0.25, epoch_factor=1.5),
    "low_noise_long": CANDIDATES["low_noise"]._replace(epoch_factor=6),
    "noisy_inputs_wide": CANDIDATES["noisy_inputs"]._replace(width_factor=2, dropout=0.25, epoch_factor=1.5),
}
_LARGE_LOW_NOISE = LARGE_TABLE_CANDIDATES["low_noise"]
LARGE_TABLE_EXTRA_CANDIDATES = {
    "two_wide_layers": _LARGE_LOW_NOISE._replace(
        activations=DEFAULT_ACTIVATIONS[:2],
        width_factor=1.5,
        dropout=0.07,
        learning_rate=0.025,
        epoch_factor=0.9,
        batch_size=1024,
    ),
    "low_noise_long": _LARGE_LOW_NOISE._replace(epoch_factor=1.75),
    "wide": _LARGE_LOW_NOISE._replace(width_factor=1.5, dropout=0.1, epoch_factor=0.9),
    "raw_numbers_wide": CANDIDATES["raw_numbers"]._replace(width_factor=2, dropout=0.15, epoch_factor=2),
}
