"""The perceptron head.

With a batch size of 1, gradient descent on the perceptron criterion is Rosenblatt's learning rule: a misclassified
example adds `learning_rate * t * x` to the weights, where t is -1 or 1, and a correct one changes nothing. A tie counts
as a misclassification, so that training can start from zero weights.
"""

from nntrain.dataset import Array
from nntrain.distributions.discrete import DiscreteDistribution
from nntrain.engine.language import Vectors, splat, where
from nntrain.errors import ConfigError
from nntrain.heads.classification import ClassificationHead
from nntrain.heads.columns import ColumnOptions
from nntrain.heads.targets import ClassTargets
from nntrain.layers.tile import Tile

MIN_SCORE = -1e38


def compute_binary_criterion(
    logits: Vectors, gate_inputs: Vectors, targets: Vectors, losses: Vectors, d_logits: Vectors
) -> None:
    """E = max(0, -t a), for one output unit."""
    for n in range(len(losses)):
        sign = 2 * targets[0, n] - 1
        d_logits[0, n] = where(sign * gate_inputs[0, n] > 0, 0, 0 - sign)
        losses[n] = d_logits[0, n] * logits[0, n]


def compute_multiclass_criterion(
    logits: Vectors, gate_inputs: Vectors, targets: Vectors, losses: Vectors, d_logits: Vectors
) -> None:
    """E = max(0, a_wrong - a_label), where a_wrong is the highest score among the wrong classes."""
    for n in range(len(losses)):
        label = targets[0, n]
        wrong_score = splat(logits, MIN_SCORE)
        wrong_class = true_score = loss = splat(logits, 0)
        for unit in range(len(logits)):
            true_score = where(label == unit, gate_inputs[unit, n], true_score)
            score = where(label == unit, MIN_SCORE, gate_inputs[unit, n])
            wrong_class = where(score > wrong_score, unit, wrong_class)
            wrong_score = where(score > wrong_score, score, wrong_score)
        is_misclassified = where(true_score > wrong_score, 0, splat(logits, 1))
        for unit in range(len(logits)):
            d_wrong = where(wrong_class == unit, is_misclassified, 0)
            d_logits[unit, n] = d_wrong - where(label == unit, is_misclassified, 0)
            loss += d_logits[unit, n] * logits[unit, n]
        losses[n] = loss


class PerceptronHead(ClassificationHead):
    """A head with the perceptron criterion. Its scores have an arbitrary scale, and are not probabilities."""

    title = "perceptron output"
    is_probabilistic = False
    primary_metric = monitored_metric = "accuracy"  # the criterion itself would favor small weights
    baseline_description = "the most frequent class"
    baseline_hint = "A perceptron does not converge if the classes overlap: set model.output to sigmoid or softmax"

    def __init__(self, targets: ClassTargets) -> None:
        class_count = len(targets.classes[0])
        super().__init__(targets, 1 if class_count == 2 else class_count)

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        kernel = compute_binary_criterion if self.logit_count == 1 else compute_multiclass_criterion
        tile.record(kernel, logits, tile.get_gate_input(self, logits), targets, losses, d_logits)

    def compute_losses(self, distribution: DiscreteDistribution, encoded: Array) -> Array:
        """Return the (rows,) highest score in `distribution` minus the score of the true class in `encoded`."""
        scores = distribution.get_marginals()[0]
        return scores.log_probabilities.max(1) - scores.compute_log_density(encoded)

    def check_column_options(self, options: ColumnOptions) -> None:
        super().check_column_options(options)
        if options.sample_count:
            raise ConfigError(
                f"--samples {options.sample_count}: sampling requires probabilities, which a perceptron does not "
                "predict",
                hint="train with model.output set to sigmoid or softmax",
            )
