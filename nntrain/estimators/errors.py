"""nntrain's exceptions as subclasses of `ValueError`, which scikit-learn expects for invalid parameters and data."""

from collections.abc import Iterator
from contextlib import contextmanager

from nntrain.config.document import LocatedConfigError
from nntrain.errors import ConfigError, DataError


class ConfigValueError(LocatedConfigError, ValueError):
    """A parameter of an estimator, or a setting in its `config`, is invalid."""


class DataValueError(DataError, ValueError):
    """`X`, `y` or `sample_weight` is invalid."""


@contextmanager
def raise_as_value_errors() -> Iterator[None]:
    """Raise each `ConfigError` or `DataError` of the `with` block as the subclass that is also a `ValueError`."""
    try:
        yield
    except ConfigError as error:
        raise ConfigValueError(error.format_cause(), error.key, hint=error.hint) from None
    except DataError as error:
        raise DataValueError(error.format_cause(), hint=error.hint) from None
