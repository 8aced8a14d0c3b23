"""Recommendations for high bias and high variance, as command-line overrides of a run's resolved config."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from nntrain.config.config import Config
from nntrain.config.layer_base import LinearBlockSpec
from nntrain.config.optimizer import FirstOrderSpec, has_decoupled_decay
from nntrain.config.yaml_io import dump_inline

# A layer's width is its number of units or filters.
NARROW_WIDTH = 16  # a layer below this width is widened before other changes are recommended
SUFFICIENT_WIDTH = 64
MAX_WIDTH = 512
MIN_IMAGE_SIDE = 8
HIGH_DROPOUT = 0.4
MAX_NGRAM_DROPOUT = 0.9
LOW_LEARNING_RATE = 3e-4
RECOMMENDED_LEARNING_RATE = 3e-3
CONVOLUTION_BLOCK = [{"type": "conv", "filters": 16, "size": 3, "padding": "same"}, {"type": "max_pool"}]


class RecommendationJson(TypedDict):
    text: str
    words: list[str]
    command: str | None


class Recommendation(NamedTuple):
    """A suggested change `text`. `words` are the KEY=VALUE arguments of the nntrain `command`, if one applies."""

    text: str
    words: tuple[str, ...] = ()
    command: str | None = "fit"

    def format_command_line(self, run_directory: Path) -> str:
        """Return the shell command, for the resolved config.yaml in `run_directory`, which has every overridden key."""
        config_path = str(run_directory / "config.yaml")
        if config_path.startswith("-"):  # would be parsed as an option
            config_path = f"./{config_path}"
        return shlex.join(["nntrain", self.command or "", config_path, *self.words])

    def to_json(self) -> RecommendationJson:
        return {"text": self.text, "words": list(self.words), "command": self.command}


MORE_ROWS = Recommendation("more training rows", command=None)
CROSS_VALIDATION = Recommendation("cross-validation", command="cv")


@dataclass
class Recommender:
    """Generates recommendations, in order of expected benefit, from `config` and the learning curves' properties."""

    config: Config
    train_row_count: int
    image_shape: tuple[int, ...] | None  # None for tabular data
    is_probabilistic: bool
    is_unstable: bool  # the training loss spiked, or ended above the baseline's
    is_still_decreasing: bool  # the training loss had not converged at the last epoch
    has_degraded: bool  # the final validation error is significantly above its minimum

    def iter_bias_recommendations(self) -> Iterator[Recommendation]:
        if not self.is_probabilistic:
            layers = [{"type": "dense", "units": 32}]
            overrides = {"model.layers": layers, "model.output": "sigmoid", "optimizer": "adam"}
            yield make_recommendation("a hidden layer", overrides)
            return
        yield from self._recommend_lower_learning_rate()
        yield from self._recommend_less_regularization()
        yield from self._recommend_architecture()
        has_narrow_layer = any(_get_width(layer) < NARROW_WIDTH for layer in self._trainable_layers.values())
        if has_narrow_layer:
            yield from self._recommend_wider_layers()
        yield from self._recommend_optimizer()
        if self.is_still_decreasing:
            yield self._recommend_more_epochs()
        if not has_narrow_layer:
            yield from self._recommend_wider_layers()
        if not self.is_still_decreasing:
            yield self._recommend_more_epochs()

    def iter_variance_recommendations(self) -> Iterator[Recommendation]:
        config = self.config
        is_regularized = config.model.ensemble > 1 and config.early_stopping and config.regularizer.weight_decay
        if is_regularized:  # further tuning would gain little
            yield MORE_ROWS
        if self.has_degraded and not config.early_stopping:
            yield make_recommendation("early stopping", {"early_stopping": {}})
        allows_stochastic_loss = isinstance(config.optimizer, FirstOrderSpec)
        if self._is_2d_image and allows_stochastic_loss and not config.augmentation:
            yield make_recommendation("augmentation", {"augmentation.shift": max(1, self._shorter_image_side // 14)})
        if allows_stochastic_loss and "text" in config.data.columns.values():
            yield from self._recommend_more_ngram_dropout()
        if self.is_probabilistic:
            yield from self._recommend_more_weight_decay()
        if not is_regularized:
            yield MORE_ROWS
        if allows_stochastic_loss:
            yield from self._recommend_more_dropout()
        if overrides := self._resize_layers(lambda width: max(width // 4, min(width, NARROW_WIDTH // 2))):
            yield make_recommendation("a smaller network", overrides)

    def has_sufficient_capacity(self) -> bool:
        """Return whether 2 or more layers reach `SUFFICIENT_WIDTH`, and no setting is likely to cause underfitting."""
        wide_layer_count = sum(_get_width(layer) >= SUFFICIENT_WIDTH for layer in self._trainable_layers.values())
        recommendations = [
            *self._recommend_less_regularization(),
            *self._recommend_architecture(),
            *self._recommend_optimizer(),
        ]
        return wide_layer_count > 1 and not recommendations and not self.is_unstable

    @property
    def _trainable_layers(self) -> dict[str, LinearBlockSpec]:
        """The dense and convolutional hidden layers that are not frozen, by config key."""
        return {
            f"model.layers.{index}": layer
            for index, layer in enumerate(self.config.model.layers or ())
            if isinstance(layer, LinearBlockSpec) and not layer.frozen
        }

    @property
    def _shorter_image_side(self) -> int:
        return min(self.image_shape[:2]) if self.image_shape else 0

    @property
    def _is_2d_image(self) -> bool:
        return self._shorter_image_side >= MIN_IMAGE_SIDE

    @property
    def _typical_weight_decay(self) -> float:
        """The reference weight decay: of order 1 / `train_row_count` for an L2 penalty, or a constant for AdamW."""
        if has_decoupled_decay(self.config.optimizer):
            return 0.3
        return min(0.03, _round_to_one_digit(3 / self.train_row_count))

    def _resize_layers(self, compute_width: Callable[[int], int]) -> dict[str, int]:
        """Return the overrides that apply `compute_width` to each trainable layer without explicit weights."""
        overrides = {}
        for key, layer in self._trainable_layers.items():
            width = _get_width(layer)
            new_width = compute_width(width)
            if new_width != width and not getattr(layer, "weights", None):
                overrides[f"{key}.{_get_width_key(layer)}"] = new_width
        return overrides

    def _recommend_wider_layers(self) -> Iterator[Recommendation]:
        if overrides := self._resize_layers(lambda width: max(width, min(MAX_WIDTH, 2 * max(width, NARROW_WIDTH)))):
            yield make_recommendation("a wider network", overrides)

    def _recommend_architecture(self) -> Iterator[Recommendation]:
        layers = self.config.model.layers or []
        trainable_layers = self._trainable_layers
        if any(layer.type == "residual" for layer in layers):
            return
        if self._is_2d_image and not any(layer.type == "conv" for layer in layers):
            yield make_recommendation("convolution", {"model.layers": [*CONVOLUTION_BLOCK, *CONVOLUTION_BLOCK]})
        elif not trainable_layers:
            hidden_layer = {"type": "dense", "units": SUFFICIENT_WIDTH}
            yield make_recommendation("a hidden layer", {f"model.layers.{len(layers)}": hidden_layer})
        elif all(layer.activation == "identity" for layer in trainable_layers.values()):
            yield make_recommendation("an activation", {f"{key}.activation": "relu" for key in trainable_layers})

    def _recommend_optimizer(self) -> Iterator[Recommendation]:
        optimizer = self.config.optimizer
        if optimizer.type in ("sgd", "momentum"):
            adam = {"type": "adam", "learning_rate": RECOMMENDED_LEARNING_RATE}
            yield make_recommendation("a better optimizer", {"optimizer": adam})
        elif isinstance(optimizer, FirstOrderSpec) and optimizer.learning_rate < LOW_LEARNING_RATE:
            yield make_recommendation("a higher learning rate", {"optimizer.learning_rate": RECOMMENDED_LEARNING_RATE})

    def _recommend_lower_learning_rate(self) -> Iterator[Recommendation]:
        optimizer = self.config.optimizer
        if self.is_unstable and isinstance(optimizer, FirstOrderSpec):
            learning_rate = _round_to_one_digit(optimizer.learning_rate / 10)
            yield make_recommendation("a lower learning rate", {"optimizer.learning_rate": learning_rate})

    def _recommend_more_epochs(self, factor: int = 4, min_epochs: int = 50) -> Recommendation:
        config = self.config
        overrides = {"training.epochs": max(min_epochs, factor * (config.training.epochs or 0))}
        if config.early_stopping and config.early_stopping.patience:
            overrides["early_stopping.patience"] = factor * config.early_stopping.patience
        return make_recommendation("longer training", overrides)

    def _recommend_less_regularization(self) -> Iterator[Recommendation]:
        weight_decay = self.config.regularizer.weight_decay
        if isinstance(weight_decay, float) and weight_decay > 3 * self._typical_weight_decay:
            new_decay = _round_to_one_digit(self._typical_weight_decay / 10)
            yield make_recommendation("less weight decay", {"regularizer.weight_decay": new_decay})
        layers = self._trainable_layers
        if overrides := {f"{key}.dropout": 0.1 for key, layer in layers.items() if layer.dropout >= HIGH_DROPOUT}:
            yield make_recommendation("less dropout", overrides)

    def _recommend_more_weight_decay(self) -> Iterator[Recommendation]:
        weight_decay = self.config.regularizer.weight_decay
        if isinstance(weight_decay, float):
            new_decay = _round_to_one_digit(max(4 * weight_decay, self._typical_weight_decay))
            text = "more weight decay" if weight_decay else "weight decay"
            yield make_recommendation(text, {"regularizer.weight_decay": new_decay})

    def _recommend_more_ngram_dropout(self) -> Iterator[Recommendation]:
        """Halve the fraction of n-grams that are kept. The default `weight_decay` does not apply to their weights."""
        rate = self.config.model.ngram_dropout
        if rate < MAX_NGRAM_DROPOUT:
            new_rate = min(round((1 + rate) / 2, 2), MAX_NGRAM_DROPOUT)
            text = "more n-gram dropout" if rate else "n-gram dropout"
            yield make_recommendation(text, {"model.ngram_dropout": new_rate})

    def _recommend_more_dropout(self) -> Iterator[Recommendation]:
        rates = {key: layer.dropout for key, layer in self._trainable_layers.items() if layer.type == "dense"}
        if overrides := {f"{key}.dropout": round(rate + 0.2, 2) for key, rate in rates.items() if rate < HIGH_DROPOUT}:
            yield make_recommendation("more dropout" if any(rates.values()) else "dropout", overrides)


def make_recommendation(text: str, overrides: Mapping[str, Any]) -> Recommendation:
    return Recommendation(text, tuple(f"{key}={dump_inline(value)}" for key, value in overrides.items()))


def _round_to_one_digit(value: float) -> float:
    """Round `value` to one significant digit."""
    return float(f"{value:.1g}")


def _get_width_key(layer: LinearBlockSpec) -> str:
    return "units" if layer.type == "dense" else "filters"


def _get_width(layer: LinearBlockSpec) -> int:
    return getattr(layer, _get_width_key(layer))
