"""scikit-learn's estimator checks at the default settings, which train an ensemble in each of about 100 fits."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from nntrain.estimators import NetworkClassifier, NetworkRegressor
from tests.estimators.test_scikit_learn import WEIGHT_EQUIVALENCE_CHECKS


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator_type", [NetworkClassifier, NetworkRegressor])
def test_estimator_checks_pass_at_default_settings(estimator_type):
    check_estimator(estimator_type(), expected_failed_checks=WEIGHT_EQUIVALENCE_CHECKS)
