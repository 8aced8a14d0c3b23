"""The example head of docs/contributing.md, which every command must support without changes to other modules."""

import runpy
from copy import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from scipy import integrate, stats

from nntrain.config import heads as head_specs
from nntrain.config.config import Config
from nntrain.config.data_splits import load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.errors import ConfigError
from nntrain.export.model import to_onnx
from nntrain.inspection.gradient_check import check_gradients
from nntrain.model.fit import fit_model

CONTRIBUTING = Path(__file__).parents[2] / "docs" / "contributing.md"
LEVELS = (0.05, 0.5, 0.95)


def read_example(first_line):
    return CONTRIBUTING.read_text().partition(f"```python\n{first_line}\n")[2].partition("```")[0]


def draw_rows(row_count, seed):
    """Return `row_count` rows of y = 3 x + 10 plus logistic noise of scale 0.2 for x < 0 and 1 for x > 0."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, row_count)
    return {"x": x, "y": rng.logistic(3 * x + 10, np.where(x < 0, 0.2, 1.0))}


@pytest.fixture(scope="module")
def head_spec(tmp_path_factory):
    module_path = tmp_path_factory.mktemp("head") / "logistic.py"
    module_path.write_text(read_example("# nntrain/heads/logistic.py"))
    namespace = vars(head_specs) | {"LogisticHead": runpy.run_path(str(module_path))["LogisticHead"]}
    exec(read_example("# in nntrain/config/heads.py"), namespace)
    return namespace["LogisticSpec"](type="logistic")


def resolve_with_head(head_spec, rows, **data_settings):
    settings = {
        "data": {"train": "-", "target": "y", **data_settings},
        "model": {"layers": [{"type": "dense", "units": 16, "activation": "tanh"}], "ensemble": 2, "calibrate": True},
        "optimizer": {"learning_rate": 0.02},
        "training": {"epochs": 60, "dtype": "float64", "threads": 1},
    }
    user_config = Config.model_validate(settings)
    splits = load_splits(user_config, rows)
    config = resolve_config(user_config, splits)
    architecture = replace(config.members[0].architecture, output=head_spec)
    return replace(
        config, members=tuple(replace(member, architecture=architecture) for member in config.members)
    ), splits


@pytest.fixture(scope="module")
def model(head_spec):
    return fit_model(*resolve_with_head(head_spec, draw_rows(2000, seed=0)))


def test_gradient_matches_finite_differences(head_spec):
    config, splits = resolve_with_head(head_spec, draw_rows(100, seed=0))
    member = config.members[0]
    network = member.build_network(splits.encoder.input_spec, splits.encoder.targets, splits.train)
    checks = check_gradients(network, splits.train, member.build_loss(network, splits.train))
    assert max(check.error for check in checks) < 1e-6


def test_ensemble_learns_the_noise_scale_and_covers_new_rows(model):
    stds = model.predict({"x": [-1.0, 1.0]})["std"]
    assert stds == pytest.approx(np.array([0.2, 1.0]) * np.pi / np.sqrt(3), rel=0.2)
    assert model.evaluate(draw_rows(2000, seed=1))["coverage_90"] == pytest.approx(0.9, abs=0.03)


def test_generic_quantiles_samples_and_crps_match_scipy(model):
    targets = model.targets
    distribution = model.head.predict_distribution(np.array([[0.3, -1.0]]))
    reference = stats.logistic(0.3 * targets.scale[0] + targets.shift[0], np.exp(-1.0) * targets.scale[0])
    quantiles = [distribution.compute_quantile(level).item() for level in LEVELS]
    assert quantiles == pytest.approx(reference.ppf(LEVELS), rel=1e-9)
    assert stats.kstest(distribution.sample(300, seed=0).ravel(), reference.cdf).pvalue > 0.01
    encoded = np.array([[0.5]])
    value = targets.decode(encoded).item()
    assert distribution.compute_log_likelihood(encoded).item() == pytest.approx(reference.logpdf(value))
    crps = integrate.quad(lambda y: (reference.cdf(y) - (y >= value)) ** 2, -50, 70, points=[value])[0]
    assert distribution.compute_crps(encoded).item() == pytest.approx(crps, rel=0.01)


def test_onnx_export_matches_predict(model):
    x = np.linspace(-2, 2, 7)
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    expected = model.predict({"x": x})
    actual = session.run(["prediction", "std"], {"x": x[:, None]})
    np.testing.assert_allclose(actual, [expected["prediction"], expected["std"]], rtol=1e-6)


def test_log_transform_is_rejected_without_support_in_the_spec(head_spec):
    rows = {"x": np.arange(50.0) % 7, "y": np.linspace(1, 2, 50) ** 3}
    with pytest.raises(ConfigError, match="'logistic' does not support the transform 'log'"):
        fit_model(*resolve_with_head(head_spec, rows, target_transform="log"))
