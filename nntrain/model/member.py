"""One trained network of a model."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from nntrain.concurrency import Synchronized
from nntrain.config.architecture import Architecture
from nntrain.config.model import ModelSpec
from nntrain.dataset import Array, ArrayDataset
from nntrain.distributions.base import Distribution
from nntrain.heads.base import Head
from nntrain.network.network import Network
from nntrain.network.passes import Predictor
from nntrain.preprocessing.encoder import Encoder
from nntrain.stored_format import MemberState, Weights

if TYPE_CHECKING:
    from nntrain.uncertainty.laplace.posterior import Posterior


@dataclass(eq=False)
class Member:
    architecture: Architecture
    network: Network
    weight: float = 1.0  # relative to the other members, in the mixture of their predictions
    noise: Array | None = None  # with `head.needs_noise`: the (targets,) residual standard deviation, in encoded units
    posterior: Posterior | None = None  # of the weights, with `weight_decay: evidence`
    threads: int | None = None
    reuses_features: bool = False  # whether a backbone's features of an image are cached between calls
    candidate: str | None = None  # its name in `model.portfolio`

    def __post_init__(self) -> None:
        self._predictor = self._create_predictor()

    def load_weights(self, weights: Weights) -> None:
        """Replace the parameters of `network` that are in `weights`."""
        self.network.load_matching_weights(weights)
        self._predictor = self._create_predictor()  # the previous one may hold a copy of some layers

    def _create_predictor(self) -> Synchronized[Array]:
        if not (self.reuses_features and self.architecture.backbone):
            return Synchronized(partial(Predictor, self.network, self.threads))
        from nntrain.model.head_training import build_cached_predictor

        return Synchronized(partial(build_cached_predictor, self.architecture, self.network, self.threads))

    @property
    def head(self) -> Head:
        return self.network.head

    def predict_logits(self, dataset: ArrayDataset) -> Array:
        return self._predictor(dataset)

    def predict_distribution(self, dataset: ArrayDataset) -> Distribution:
        logits = self.predict_logits(dataset)
        if self.posterior:
            return self.posterior.predict_distribution(dataset, logits, self.noise)
        return self.head.predict_distribution(logits, self.noise)

    def predict_encoded_means(self, dataset: ArrayDataset) -> Array:
        """Return the (rows, targets) means for `dataset`, in encoded units. Requires `head.needs_noise`."""
        return self.head.compute_means(self.predict_logits(dataset))

    def build_float64_network(self) -> Network:
        """Return a float64 copy of `network`, for finite differences."""
        network = self.architecture.build_network(self.network.input_spec, self.network.targets, "float64")
        network.load_state_dict(self.network.state_dict())
        return network

    def build_network_view(self) -> Network:
        """Return a network that shares the weights of `network`, but whose layers may be modified."""
        network = self.architecture.build_network(self.network.input_spec, self.network.targets, self.network.dtype)
        network.storage = self.network.storage
        network.load_matching_weights(self.network.buffers)
        return network

    def state_dict(self) -> MemberState:
        state: MemberState = {
            "architecture": self.architecture.to_settings(),
            "weight": self.weight,
            "weights": self.network.state_dict(),
            "noise": self.noise,
        }
        if self.architecture.backbone:
            state["backbone"] = self.architecture.backbone.state_dict()
        if self.candidate is not None:
            state["candidate"] = self.candidate
        if self.posterior:
            state["posterior"] = self.posterior.state_dict()
        return state


def load_member(state: MemberState, encoder: Encoder, dtype: str, is_in_ensemble: bool) -> Member:
    architecture = ModelSpec.model_validate(state["architecture"]).resolve_architecture(encoder.targets)
    if "backbone" in state:
        from nntrain.config.backbone import BackboneArchitecture

        architecture = architecture._replace(backbone=BackboneArchitecture.from_state_dict(state["backbone"]))
    network = architecture.build_network(encoder.input_spec, encoder.targets, dtype)
    network.load_state_dict(state["weights"])
    shares_backbone = is_in_ensemble and architecture.has_frozen_backbone
    posterior = None
    if "posterior" in state:
        from nntrain.uncertainty.laplace.posterior import Posterior

        posterior = Posterior.from_state_dict(state["posterior"], network)
    member = Member(architecture, network, state["weight"], state["noise"], posterior, reuses_features=shares_backbone)
    member.candidate = state.get("candidate")
    return member
