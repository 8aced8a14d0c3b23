"""Models whose members differ in architecture and in mixture weight."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import nntrain
from nntrain.config.config import Config
from nntrain.config.data_splits import load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.errors import DataError
from nntrain.model.fit import fit_model
from nntrain.model.model import Model
from nntrain.model.out_of_fold import MemberFold, OutOfFoldPredictions

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, 90)
ROWS = {
    "x": X,
    "value": np.sin(3 * X) + RNG.normal(0, 0.1, len(X)),
    "species": np.array(["a", "b", "c"])[np.digitize(X + RNG.normal(0, 0.2, len(X)), [-0.3, 0.3])],
    "positive": np.where(X + RNG.normal(0, 0.3, len(X)) > 0, "yes", "no"),
    "large": np.where(np.abs(X) + RNG.normal(0, 0.2, len(X)) > 0.5, "yes", "no"),
}
LAYERS = [[{"type": "dense", "units": 8}], [], [{"type": "dense", "units": 3, "activation": "tanh"}] * 2]
WEIGHTS = [1.0, 5.0, 2.0]
CASES = {
    "linear": ("value", [None] * 3),
    "mixtures of different sizes": ("value", [{"components": count} for count in (1, 3, 2)]),
    "softmax": ("species", [None] * 3),
    "sigmoid": ("positive", [None] * 3),
    "sigmoid and softmax": ("positive", ["sigmoid", "softmax", "sigmoid"]),
    "multi-label": (["positive", "large"], [None] * 3),
}


def fit_different_members(target, outputs):
    """Return a bagged model with a member for each of LAYERS and `outputs`, and its splits."""
    user_configs = [
        Config.model_validate(
            {
                "data": {"train": "-", "target": target, "inputs": ["x"]},
                "model": {"layers": layers, "output": output, "ensemble": len(LAYERS)},
                "training": {"epochs": 5, "threads": 1, "dtype": "float64"},
            }
        )
        for layers, output in zip(LAYERS, outputs, strict=True)
    ]
    splits = load_splits(user_configs[0], ROWS)
    configs = [resolve_config(user_config, splits) for user_config in user_configs]
    return fit_model(replace(configs[0], members=tuple(config.members[0] for config in configs)), splits), splits


def apply_weights(model, weights):
    members = [replace(member, weight=weight) for member, weight in zip(model.members, weights, strict=True)]
    return Model(model.encoder, model.spec, members)


@pytest.fixture(scope="module", params=CASES)
def fitted(request):
    return fit_different_members(*CASES[request.param])


def test_members_keep_their_architectures_and_get_out_of_fold_metrics(fitted):
    model, _ = fitted
    assert [len(member.architecture.layers) for member in model.members] == [1, 0, 2]
    assert np.isfinite(model.validation_metrics["loss"])


def test_density_is_the_weighted_mean_of_the_member_densities(fitted):
    model, splits = fitted
    encoded = splits.train.targets[splits.train.row_indices]
    densities = [
        np.exp(member.predict_distribution(splits.train).compute_log_density(encoded)) for member in model.members
    ]
    mixture = apply_weights(model, WEIGHTS).predict_distribution(splits.train)
    np.testing.assert_allclose(
        np.exp(mixture.compute_log_density(encoded)), np.average(densities, 0, WEIGHTS), rtol=1e-9
    )


def test_out_of_fold_mixture_uses_the_member_weights(fitted):
    model, splits = fitted
    model = apply_weights(model, WEIGHTS)
    folds = [MemberFold(member, np.arange(len(splits.train))) for member in model.members]
    mixed = OutOfFoldPredictions(model, splits.train, folds).mix_members()
    expected = model.predict_distribution(splits.train).compute_log_density(mixed.encoded)
    np.testing.assert_allclose(mixed.distribution.compute_log_density(mixed.encoded), expected, rtol=1e-9)


def test_model_file_and_pickle_keep_architectures_and_weights(fitted, tmp_path):
    model = apply_weights(fitted[0], WEIGHTS)
    model.save(tmp_path / "model.h5")
    for loaded in (nntrain.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model))):
        assert loaded.primary_member is loaded.members[1]
        np.testing.assert_equal(loaded.predict({"x": X}), model.predict({"x": X}))


@pytest.mark.parametrize("weight", [0.0, -1.0, np.nan])
def test_loading_rejects_a_weight_that_is_not_positive(weight, tmp_path):
    model, _ = fit_different_members(*CASES["linear"])
    apply_weights(model, [1.0, weight, 1.0]).save(tmp_path / "model.h5")
    with pytest.raises(DataError, match="mixture weight"):
        nntrain.load(tmp_path / "model.h5")
