import pickle

import pytest

from nntrain.errors import ConfigError, DataError, DivergedError, WriteError


@pytest.mark.parametrize("error_type", [ConfigError, DataError, DivergedError, WriteError])
def test_hint_follows_message_and_is_excluded_from_cause(error_type):
    error = error_type("first; second", hint="remove it")
    assert str(error) == "first; second; remove it"
    assert error.format_cause() == "first; second"
    assert str(error_type("first")) == "first"


@pytest.mark.parametrize(
    "error", [DataError("cause"), WriteError("cause", hint="fix"), ConfigError("cause", ("data", 0), hint="fix")]
)
def test_pickle_round_trip_preserves_type_and_attributes(error):
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is type(error)
    assert vars(restored) == vars(error)
    assert str(restored) == str(error)


def test_prefix_key_preserves_message_and_hint():
    error = ConfigError("cause", ("units",), hint="fix").prefix_key("layers", 0)
    assert str(error) == "layers.0.units: cause; fix"
    assert error.format_cause() == "layers.0.units: cause"
