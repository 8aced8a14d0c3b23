"""Trains the layers that follow a backbone on its cached features, which costs a small fraction of an epoch."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from nntrain.config.architecture import Architecture
from nntrain.config.defaults.mixed import IMAGE_VARIANCE
from nntrain.config.defaults.photos import configure_head_fit
from nntrain.config.member import MemberConfig
from nntrain.dataset import Array, ArrayDataset, Dataset, concatenate_chunks
from nntrain.io.limits import check_memory
from nntrain.layers.backbone import PROBE_SCALE_NAME, FeatureScaler
from nntrain.network.features import FeatureExtractor
from nntrain.network.network import Network
from nntrain.network.passes import Predictor
from nntrain.resources import trim_heap
from nntrain.training.events import EpochEnd
from nntrain.training.head_epochs import HeadEpochMethod, HeadFit
from nntrain.training.trainer import Trainer
from nntrain.training.validation import Validator

IMAGES_PER_THREAD = 32  # between two progress events


def build_head_network(architecture: Architecture, network: Network) -> Network:
    """Return a copy of the layers of `network` that follow its backbone. Its input is a 1 x 1 image of the features."""
    inputs = network.input_spec._replace(shape=(1, 1, *network.blocks[0].shape), shift=None, scale=None)
    head_network = architecture.without_trunk().build_network(inputs, network.targets, network.dtype)
    for name, parameter in head_network.named_parameters.items():
        parameter.view(head_network.storage)[:] = network.named_parameters[name].view(network.storage)
    return head_network


def build_cached_predictor(
    architecture: Architecture, network: Network, threads: int | None
) -> Callable[[ArrayDataset], Array]:
    """Return a function that computes the logits of `network`, from cached features where possible."""
    extractor = FeatureExtractor(network, threads)
    predictor = Predictor(build_head_network(architecture, network), threads)
    return lambda dataset: predictor(replace(_drop_pixels(dataset), numeric=extractor(dataset)))


class HeadTrainer:
    """Builds the `trainer` of `config` for the layers after the backbone of `network`, which it does not modify.

    `iter_extraction` must be exhausted before `trainer` runs. If those layers are linear, the first epoch fits them in
    closed form.
    """

    def __init__(self, config: MemberConfig, network: Network, train: Dataset, validation: Dataset | None) -> None:
        self.config = config
        self.network = network
        self._train = _allocate_features(train, network)
        self._datasets = [(train, self._train)]
        validation_features = None
        if validation:
            validation_features = _allocate_features(validation, network)
            self._datasets.append((validation, validation_features))
        head_network = build_head_network(config.architecture, network)
        if config.architecture.has_closed_form_head(network.input_spec, network.targets):
            fit_head = partial(_fit_output_layer, config, head_network, self._train)
            self.trainer = _build_trainer(config, head_network, self._train, validation_features, fit_head)
        else:
            self.trainer = config.build_trainer(head_network, self._train, validation_features)

    def iter_extraction(self) -> Iterator[float]:
        """Compute the features and their scaling, and yield the completed fraction of the images."""
        extractor = FeatureExtractor(self.network, self.config.threads)
        total_count = sum(len(features) for _, features in self._datasets)
        completed_count = 0
        for images, features in self._datasets:
            start = 0
            for chunk in images.iter_chunks():
                for indices in batched(range(len(chunk)), IMAGES_PER_THREAD * self.config.threads, strict=False):
                    yield completed_count / total_count
                    features.numeric[start : start + len(indices)] = extractor(chunk.take(np.array(indices)))
                    start += len(indices)
                    completed_count += len(indices)
        scaler = _get_scaler(self.network)
        variance = IMAGE_VARIANCE / scaler.shape[0] if self.network.input_spec.columns else 1.0
        self.trainer.network.load_matching_weights(scaler.compute_statistics(self._train.numeric, variance))


def build_fine_tuning_trainer(
    config: MemberConfig, network: Network, train: Dataset, validation: Dataset | None
) -> Trainer:
    """Return a trainer whose first epoch fits only the layers after the backbone.

    Large gradients from an untrained head would distort the pretrained features (Kumar et al., 2022). A head with a
    closed form is fitted again in the last epoch, as that is more accurate than the result of gradient descent.
    """
    is_refitted = config.epochs > 2 and config.architecture.has_closed_form_head(network.input_spec, network.targets)
    fit_head = partial(_fit_head, config, network, train)
    return _build_trainer(config, network, train, validation, fit_head, head_epochs=2 if is_refitted else 1)


def _build_trainer(
    config: MemberConfig,
    network: Network,
    train: Dataset,
    validation: Dataset | None,
    fit_head: HeadFit,
    head_epochs: int = 1,
) -> Trainer:
    """Return a trainer that runs `fit_head` in `head_epochs` epochs, and the optimizer of `config` in the others."""
    method_epochs = max(config.epochs - head_epochs, 1)
    trainer = replace(config, epochs=method_epochs).build_trainer(network, train, validation)
    trainer.method = HeadEpochMethod(fit_head, trainer.method, method_epochs)
    trainer.max_epochs = config.epochs
    return trainer


def _fit_head(config: MemberConfig, network: Network, train: Dataset) -> Generator[float, None, float]:
    head = HeadTrainer(configure_head_fit(config, network, len(train)), network, train, None)
    fraction = loss = 0.0
    for fraction in head.iter_extraction():
        yield fraction
    for event in head.trainer.run_epochs():
        if isinstance(event, EpochEnd):
            loss = event.row["train_loss"] or 0.0
        yield fraction
    network.load_matching_weights(head.trainer.get_best_weights())
    return loss


def _fit_output_layer(config: MemberConfig, network: Network, train: ArrayDataset) -> Generator[float, None, float]:
    """Fit the output layer of the head `network` to the features in `train`, and return the training loss."""
    from nntrain.training.linear_probe import fit_linear_probe  # prediction does not need SciPy

    yield from ()
    trim_heap()  # the buffers of the backbone are free by now
    loss = config.build_loss(network, train)
    weights = loss.get_sample_weights(train)
    link = network.head.canonical_link
    assert link
    assert train.targets is not None
    features = _get_scaler(network).scale_features(network.storage, train.numeric)
    [fixed_scale] = network.named_parameters[PROBE_SCALE_NAME].view(network.storage).tolist()
    row_weights = np.ones(len(train)) if weights is None else weights
    weight, bias, scale = fit_linear_probe(
        features, train.targets, row_weights, link, fixed_scale, train.groups, overwrite_features=True
    )
    network.load_matching_weights({"output.weight": weight, "output.bias": bias, PROBE_SCALE_NAME: np.array([scale])})
    return Validator(network, train, loss, (), config.threads).compute_loss() or 0.0


def _get_scaler(network: Network) -> FeatureScaler:
    scaler = network.blocks[0].children[-1]
    assert isinstance(scaler, FeatureScaler)
    return scaler


def _drop_pixels(dataset: ArrayDataset) -> ArrayDataset:
    """Return a copy of the rows of `dataset`, with no columns in `numeric`."""
    return concatenate_chunks([replace(dataset, numeric=dataset.numeric[:, :0])])


def _allocate_features(images: Dataset, network: Network) -> ArrayDataset:
    """Return the rows of `images` with zeros for the features of `network`, instead of the pixels."""
    shape = (len(images), *network.blocks[0].shape)
    subject = f"caching the backbone's features of {len(images):,} images"
    hint = "reduce model.intermediate_features, or the image count"
    check_memory(shape[0] * shape[1] * network.dtype.itemsize, subject, hint)
    rows = concatenate_chunks([_drop_pixels(chunk) for chunk in images.iter_chunks()])
    return replace(rows, numeric=np.zeros(shape, network.dtype))
