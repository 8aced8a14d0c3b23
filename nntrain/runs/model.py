"""The entry point of pickles in format 1, which refer to `nntrain.runs.model.Model.from_state`."""

from functools import partial

from nntrain.model.model import unpickle_model


class Model:
    from_state = staticmethod(partial(unpickle_model, format_version=1))
