"""Train neural networks from a YAML file. `nntrain.fit(config)` and `nntrain.load(run)` both return a `Model`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nntrain.api import Model, fit, load

__version__ = "0.1.0"
__all__ = ["Model", "fit", "load"]


def __getattr__(name: str) -> Any:
    """Import the public attribute `name` lazily, so that `nntrain --help` does not import NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'nntrain' has no attribute {name!r}")
    from nntrain import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
