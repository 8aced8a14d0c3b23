"""`Explainer`, which combines the contributions of all members into the columns of `predict --explain`."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.distributions.base import Distribution
from nntrain.heads.columns import Columns
from nntrain.model.attribution.columns import build_column_fractions, has_pixel_columns, list_column_names
from nntrain.model.attribution.outputs import (
    OutputFunction,
    choose_output_indices,
    compute_target_outputs,
    select_outputs,
)
from nntrain.model.attribution.paths import PathIntegrator, sample_paths
from nntrain.model.attribution.reference import embed_reference, estimate_reference
from nntrain.network.split_network import SplitNetwork

if TYPE_CHECKING:
    from nntrain.model.model import Model

BASE_NAME = "base"


class Explanation(NamedTuple):
    """outputs = bases + contributions.sum(1)."""

    outputs: Array  # (targets, rows)
    bases: Array  # (targets, rows)
    contributions: Array  # (targets, columns, rows)


class Explainer:
    """Approximates the Shapley values of the input columns of `model` by expected gradients."""

    def __init__(self, model: Model) -> None:
        self.head = model.head
        self.members = model.members
        self.weights = model.member_weights
        schema = model.encoder.schema
        self.column_names = list_column_names(schema)
        reference = model.reference or estimate_reference(model.encoder)
        fractions = build_column_fractions(model.encoder)
        self._integrators = []
        for member, paths in zip(self.members, sample_paths(self.weights, len(self.column_names)), strict=True):
            network = SplitNetwork(member.build_network_view(), has_pixel_columns(schema), member.threads)
            function = OutputFunction(
                member.head, member.noise, model.calibration_factor, not self.head.is_probabilistic
            )
            rows = embed_reference(network, reference)
            self._integrators.append(PathIntegrator(network, function, rows, fractions, paths))

    def __call__(self, dataset: ArrayDataset, distribution: Distribution) -> Columns:
        """Return the contribution columns for `dataset`, for which the model predicted `distribution`."""
        names = [f"contribution_{name}" for name in _rename_base_column(self.column_names)]
        by_target = []
        for outputs, bases, contributions in zip(*self.explain_rows(dataset, distribution), strict=True):
            columns = {} if self.head.is_probabilistic else {"score": outputs}
            by_target.append(
                columns | {f"contribution_{BASE_NAME}": bases} | dict(zip(names, contributions, strict=True))
            )
        return self.head.merge_target_columns(by_target)

    @np.errstate(over="ignore", invalid="ignore")  # an infinite prediction has NaN contributions
    def explain_rows(self, dataset: ArrayDataset, distribution: Distribution) -> Explanation:
        """Return the weighted mean of the members' explanations, corrected so that it sums to the model's outputs.

        The remainder is sampling error, or an effect that no member has by itself, such as the temperature of their
        mixture. It is divided in proportion to the variances of the estimates, so an unused column receives none.
        """
        all_outputs = self._compute_outputs(dataset, distribution)
        indices = choose_output_indices(all_outputs, self.head.positive_index)
        outputs = select_outputs(all_outputs, indices).T
        bases = np.zeros(outputs.shape)
        contributions, variances = np.zeros((2, len(outputs), len(self.column_names), len(dataset)))
        for integrator, weight in zip(self._integrators, self.weights, strict=True):
            bases += weight * select_outputs(integrator.mean_outputs, indices).T
            if len(self.column_names) > 1 and len(dataset):
                member_contributions, member_variances = integrator.estimate_contributions(dataset, indices)
                contributions += weight * member_contributions
                variances += weight**2 * member_variances
        variances = np.where(variances.any(1, keepdims=True), variances, 1)
        remainders = outputs - bases - contributions.sum(1)
        contributions += remainders[:, None] * (variances / variances.sum(1, keepdims=True))
        return Explanation(outputs, bases, contributions)

    def _compute_outputs(self, dataset: ArrayDataset, distribution: Distribution) -> list[Array]:
        if self.head.is_probabilistic:
            return compute_target_outputs(self.head, distribution)
        return [np.tensordot(self.weights, [member.predict_logits(dataset) for member in self.members], 1)]


def _rename_base_column(names: list[str]) -> list[str]:
    """Return `names` with underscores appended to `BASE_NAME`, until it differs from that and from the other names."""
    replacement = BASE_NAME
    while replacement in names:
        replacement += "_"
    return [replacement if name == BASE_NAME else name for name in names]
