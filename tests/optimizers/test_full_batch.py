"""L-BFGS, conjugate gradients and scaled conjugate gradients on analytic objectives."""

import numpy as np
import pytest
from scipy.optimize import minimize, rosen, rosen_der

from nntrain.optimizers.conjugate_gradient import ConjugateGradients, ScaledConjugateGradients
from nntrain.optimizers.full_batch import FullBatchOptimizer, StopReason
from nntrain.optimizers.lbfgs import LBFGS

parametrize_optimizers = pytest.mark.parametrize(
    "optimizer_class", [LBFGS, ConjugateGradients, ScaledConjugateGradients]
)


def run_optimizer(optimizer: FullBatchOptimizer, objective, weights, max_iterations):
    """Return the stop reason, or None if `optimizer` has not stopped after `max_iterations`."""
    optimizer.initialize_state(objective, weights)
    for _ in range(max_iterations):
        if stop_reason := optimizer.step(objective):
            return stop_reason
    return None


def evaluate_rosenbrock(weights):
    return rosen(weights), rosen_der(weights)


def make_least_squares_problem(seed, dtype):
    """Return an ill-conditioned least-squares objective that is computed in `dtype`, and its minimizer."""
    rng = np.random.default_rng(seed)
    inputs = (rng.normal(size=(200, 12)) * np.geomspace(1, 30, 12)).astype(dtype)
    targets = (inputs @ rng.normal(size=12) / 30 + rng.normal(size=200)).astype(dtype)

    def evaluate_objective(weights):
        residuals = inputs @ weights.astype(dtype) - targets
        return float(np.mean(residuals**2) / 2), (residuals @ inputs / len(targets)).astype(float)

    return evaluate_objective, np.linalg.lstsq(inputs.astype(float), targets.astype(float))[0]


@parametrize_optimizers
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 1e-4)])
@pytest.mark.parametrize("seed", range(5))
def test_converges_to_least_squares_solution_and_terminates(optimizer_class, dtype, tolerance, seed):
    objective, solution = make_least_squares_problem(seed, dtype)
    optimizer = optimizer_class(precision=float(np.finfo(dtype).eps))
    assert run_optimizer(optimizer, objective, np.zeros(12), 2000) is not None
    np.testing.assert_allclose(optimizer.point.weights, solution, atol=tolerance)


@parametrize_optimizers
def test_minimizes_rosenbrock_with_monotonically_decreasing_loss(optimizer_class):
    optimizer: FullBatchOptimizer = optimizer_class()
    optimizer.initialize_state(evaluate_rosenbrock, np.full(6, -0.5))
    losses = []
    while not optimizer.step(evaluate_rosenbrock):
        losses.append(optimizer.point.loss)
    assert np.diff(losses).max() <= 1e-14
    np.testing.assert_allclose(optimizer.point.weights, 1, atol=1e-6)


@pytest.mark.parametrize(("optimizer_class", "scipy_method"), [(LBFGS, "L-BFGS-B"), (ConjugateGradients, "CG")])
def test_gradient_evaluation_count_is_within_20_percent_of_scipy(optimizer_class, scipy_method):
    evaluation_count = scipy_evaluation_count = 0
    for initial_weights in np.random.default_rng(0).uniform(0, 2, (10, 20)):
        scipy_result = minimize(evaluate_rosenbrock, initial_weights, jac=True, method=scipy_method)
        optimizer: FullBatchOptimizer = optimizer_class()
        optimizer.initialize_state(evaluate_rosenbrock, initial_weights)
        while optimizer.point.loss > scipy_result.fun:
            if optimizer.step(evaluate_rosenbrock):
                break
        evaluation_count += optimizer.evaluation_count
        scipy_evaluation_count += scipy_result.nfev
    assert evaluation_count <= 1.2 * scipy_evaluation_count


@parametrize_optimizers
def test_escapes_saddle_point(optimizer_class):
    def evaluate_objective(weights):
        x, y = weights
        return x**2 + y**4 + x * y, np.array([2 * x + y, 4 * y**3 + x])

    optimizer: FullBatchOptimizer = optimizer_class()
    assert run_optimizer(optimizer, evaluate_objective, np.array([1e-3, 1e-3]), 200) == StopReason.STATIONARY
    assert optimizer.point.loss == pytest.approx(-1 / 64)


@parametrize_optimizers
def test_backtracks_from_non_finite_loss(optimizer_class):
    def evaluate_log_barrier(weights):
        return np.sum(100 * weights - np.log(weights)), 100 - 1 / weights

    optimizer = optimizer_class()
    run_optimizer(optimizer, evaluate_log_barrier, np.array([0.5, 3.0]), 500)
    np.testing.assert_allclose(optimizer.point.weights, 0.01, rtol=1e-6)


@parametrize_optimizers
@pytest.mark.parametrize(
    ("objective", "expected_reason"),
    [
        (lambda weights: (1.0, np.zeros_like(weights)), StopReason.STATIONARY),
        (lambda weights: (np.nan, weights), StopReason.NOT_FINITE),
        (lambda weights: (1e6 * np.abs(weights - 1).sum(), np.ones(2)), StopReason.NO_DESCENT_STEP),
    ],
)
def test_returns_stop_reason_and_keeps_weights_when_no_step_is_possible(optimizer_class, objective, expected_reason):
    optimizer = optimizer_class()
    assert run_optimizer(optimizer, objective, np.ones(2), 5) == expected_reason
    assert list(optimizer.point.weights) == [1, 1]


@parametrize_optimizers
@pytest.mark.parametrize("checkpoint_iteration", [0, 3, 33])
def test_resuming_from_state_dict_is_bit_identical(optimizer_class, checkpoint_iteration):
    uninterrupted = optimizer_class()
    run_optimizer(uninterrupted, evaluate_rosenbrock, np.zeros(10), 50)
    interrupted = optimizer_class()
    run_optimizer(interrupted, evaluate_rosenbrock, np.zeros(10), checkpoint_iteration)
    resumed = optimizer_class()
    resumed.load_state_dict(interrupted.state_dict())
    for _ in range(50 - checkpoint_iteration):
        resumed.step(evaluate_rosenbrock)
    np.testing.assert_equal(resumed.state_dict(), uninterrupted.state_dict())
