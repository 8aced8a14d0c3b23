"""The automatic defaults for tabular data, and the accuracy that they achieve."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nntrain.config.config import Config
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.defaults.tables import choose_table_defaults
from nntrain.dataset import InputSpec
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.fit import fit_model
from nntrain.runs.plan import plan_fit
from tests.commands import PENGUINS


def build_table(inputs, targets):
    return {f"x{index}": values for index, values in enumerate(inputs.T)} | {"y": targets}


def make_linear_table(row_count, input_count=3, seed=0):
    """Return a table whose target is the sum of the first three inputs, plus noise with a standard deviation of 0.5."""
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((row_count, input_count))
    return build_table(inputs, inputs[:, :3].sum(1) + 0.5 * rng.standard_normal(row_count))


def plan_table_fit(table, data=(), **blocks):
    config = Config.model_validate({"data": {"train": Path("-"), "target": "y", **dict(data)}, **blocks})
    return plan_fit(config, table)


def resolve_settings(**blocks):
    """Return the resolved settings for a small table, after checking that a trainer can be built from them."""
    plan = plan_table_fit(make_linear_table(200), **blocks)
    return EnsembleTrainer(plan.config, plan.splits).config.settings


def fit_in_memory(table, **blocks):
    plan = plan_table_fit(table, **blocks)
    return fit_model(plan.config, plan.splits)


def test_table_defaults_are_bagged_calibrated_ensemble_with_embeddings():
    settings = resolve_settings()
    assert settings.model.ensemble > 1
    assert settings.model.bagging
    assert settings.model.calibrate
    assert settings.model.layers[0].type == "embedding"
    assert settings.data.scaling == "asinh"
    assert settings.data.validation == 0


def test_resolving_table_defaults_is_idempotent():
    plan = plan_table_fit(make_linear_table(200))
    reloaded = Config.model_validate(plan.config.settings.model_dump())
    assert resolve_config(reloaded, plan.splits) == plan.config


def test_explicit_layers_disable_table_defaults():
    settings = resolve_settings(model={"layers": [{"type": "dense", "units": 5}]})
    assert settings.model.ensemble == 1
    assert settings.model.calibrate is False
    assert len(settings.model.layers) == 1
    assert settings.data.scaling == "standard"
    assert settings.regularizer.weight_decay == 0
    assert settings.optimizer.type == "adam"


def test_explicit_optimizer_type_disables_default_weight_decay_and_schedule():
    settings = resolve_settings(optimizer="sgd")
    assert settings.regularizer.weight_decay == 0
    assert settings.optimizer.rate_factors == {}
    assert settings.optimizer.schedule is None


@pytest.mark.parametrize("blocks", [{"model": {"ensemble": 1}}, {"optimizer": "lbfgs"}])
def test_single_network_uses_validation_split_instead_of_bagging(blocks):
    settings = resolve_settings(**blocks)
    assert settings.model.ensemble == 1
    assert settings.model.bagging is False
    assert settings.data.validation == 0.2


def test_default_patience_is_half_of_explicit_epochs():
    assert resolve_settings(training={"epochs": 1000}).early_stopping.patience == 500


@given(
    row_count=st.integers(1, 10**9),
    numeric_count=st.integers(0, 10**5),
    cardinalities=st.lists(st.integers(1, 10**4), min_size=1, max_size=5),
)
def test_table_defaults_are_valid_for_any_table_size(row_count, numeric_count, cardinalities):
    input_spec = InputSpec((numeric_count,), tuple(cardinalities))
    defaults = choose_table_defaults(input_spec, row_count, has_optimizer_type=False, use_ensemble=True)
    config = Config.model_validate({"data": {"train": Path("-")}} | defaults)
    assert config.model.ensemble % 2 == 0
    assert config.training.epochs >= 8


@pytest.mark.parametrize("row_count", [3, 4, 5, 9])
def test_predictions_are_finite_with_fewer_than_ten_training_rows(row_count):
    model = fit_in_memory(make_linear_table(row_count), training={"epochs": 2})
    assert np.isfinite(model.predict(make_linear_table(3, seed=1))["prediction"]).all()


def test_defaults_achieve_low_rmse_and_calibrated_intervals_on_100_rows():
    """The coverage is averaged over several tables, because its sampling error on 100 rows is about 6%."""
    test_table = make_linear_table(2000, seed=99)
    results = [fit_in_memory(make_linear_table(100, seed=seed)).evaluate(test_table) for seed in range(5)]
    assert max(metrics["rmse"] for metrics in results) < 0.7
    assert 0.85 < np.mean([metrics["coverage_90"] for metrics in results]) < 0.95


def test_defaults_fit_three_informative_features_among_400():
    model = fit_in_memory(make_linear_table(200, input_count=400), model={"ensemble": 2})
    assert model.evaluate(make_linear_table(500, input_count=400, seed=1))["r2"] > 0.8


def test_defaults_fit_discontinuous_numeric_feature_and_high_cardinality_category():
    def make_discontinuous_table(seed):
        rng = np.random.default_rng(seed)
        amounts = rng.integers(0, 24, 1500)
        codes = rng.integers(0, 80, 1500)
        return {"amount": amounts, "city": [f"p{code}" for code in codes], "y": amounts % 2 + codes % 3 / 2 + 0.25}

    model = fit_in_memory(
        make_discontinuous_table(0), data={"task": "regression"}, model={"ensemble": 1}, training={"epochs": 20}
    )
    assert model.evaluate(make_discontinuous_table(1))["r2"] > 0.95


@pytest.mark.parametrize("row_count", [100, 3000, 100_000])
def test_linear_model_converges_to_least_squares_solution_on_correlated_features(row_count):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((row_count, 6))
    inputs = (factors[:, :1] + 0.05 * factors) * 10.0 ** np.arange(6)
    targets = factors.sum(1) + rng.standard_normal(row_count)
    design_matrix = np.column_stack([inputs, np.ones(row_count)])
    _, squared_errors, _, _ = np.linalg.lstsq(design_matrix, targets)
    optimal_rmse = np.sqrt(squared_errors.item() / row_count)
    table = build_table(inputs, targets)
    model = fit_in_memory(table, model={"layers": []}, data={"validation": 0})
    assert model.evaluate(table)["rmse"] == pytest.approx(optimal_rmse, rel=1e-3)


def test_defaults_achieve_low_log_loss_on_separable_classes():
    model = fit_in_memory(None, data={"train": PENGUINS, "target": "species"})
    assert model.evaluate(PENGUINS)["log_loss"] < 0.04
