"""The mixture of all members' predictions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.concurrency import Synchronized
from nntrain.dataset import Array, ArrayDataset
from nntrain.distributions.base import Distribution, mix_distributions
from nntrain.layers.tile import Tile
from nntrain.model.member import Member
from nntrain.network.network import Network
from nntrain.network.passes import Predictor


class EnsemblePredictor:
    """Predicts the mixture of `members`. With compatible inputs and heads, all networks share one pass per tile."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        weights = np.array([member.weight for member in members], float)
        self.weights = weights / weights.sum()
        largest = max(members, key=lambda member: member.network.mac_count)
        self.largest_network = largest.network
        self._head = largest.head
        self.shares_pass = all(
            not member.posterior
            and not member.architecture.backbone
            and self._head.can_share_ensemble_pass(member.head)
            and _have_same_inputs(member.network, largest.network)
            for member in members
        )
        networks = [member.network for member in members]
        passes = ceil_div(sum(network.mac_count for network in networks), largest.network.mac_count)
        self.record_outputs = partial(_record_ensemble, networks, self.weights)  # a method would make a reference cycle
        self._create_predictor = partial(Predictor, largest.network, largest.threads, self.record_outputs, passes)
        self._predictor = Synchronized(self._create_predictor)

    def predict_distribution(self, dataset: ArrayDataset) -> Distribution:
        if not self.shares_pass or not len(dataset):
            return mix_distributions([member.predict_distribution(dataset) for member in self.members], self.weights)
        return self.mix_outputs(self._predictor(dataset))

    def mix_outputs(self, values: Array) -> Distribution:
        """Return the mixture for the (rows, outputs) `values` of `record_outputs`. Requires `shares_pass`."""
        return self._head.mix_ensemble(values, [member.noise for member in self.members], self.weights)

    def create_unscaled_predictor(self, parameters: Array) -> Synchronized[Array | None]:
        """Return an `UnscaledPredictor` of `record_outputs` with the scaling `parameters`. Requires `shares_pass`."""
        from nntrain.network.unscaled_predictor import UnscaledPredictor

        return Synchronized(partial(UnscaledPredictor, self._create_predictor, parameters))


def _have_same_inputs(first: Network, second: Network) -> bool:
    has_same_lookups = first.embedding_tables.keys() == second.embedding_tables.keys()
    has_same_codes = first.reads_category_codes == second.reads_category_codes or not first.category_widths
    return has_same_lookups and has_same_codes and first.category_widths == second.category_widths


def _record_ensemble(networks: Sequence[Network], weights: Array, tile: Tile, inputs: Array) -> Array:
    tile = replace(tile, is_forward_only=True)
    member_logits = [network.body.forward(replace(tile, storage=network.storage), inputs)[0] for network in networks]
    return networks[0].head.record_ensemble(tile, member_logits, weights)
