"""User-facing exceptions, each with an exit code. An error message contains the location, the cause and the fix."""

Key = tuple[str | int, ...]


def format_key(key: Key) -> str:
    """Return `key` in dotted form, such as `model.layers.0.units`."""
    return ".".join(map(str, key))


class NntrainError(Exception):
    """Base class of errors that the user can fix. `message` is the cause, and `hint` is the fix, printed after "; ".

    Pickling calls the constructor with `self.args` and then restores the attributes, so a subclass passes its other
    positional constructor arguments as `args`.
    """

    exit_code: int

    def __init__(self, message: str, *args: object, hint: str | None = None) -> None:
        super().__init__(message, *args)
        self.message = message
        self.hint = hint

    def format_cause(self) -> str:
        """Return the text of the error without `hint`."""
        return self.message

    def __str__(self) -> str:
        return f"{self.format_cause()}; {self.hint}" if self.hint else self.format_cause()


class ConfigError(NntrainError):
    """An argument or setting is invalid. `key` is the setting's path, which the loader maps to a file and line."""

    exit_code = 2

    def __init__(self, message: str, key: Key = (), *, hint: str | None = None) -> None:
        super().__init__(message, key, hint=hint)
        self.key = key

    def format_cause(self) -> str:
        return f"{format_key(self.key)}: {self.message}" if self.key else self.message

    def prefix_key(self, *prefix: str | int) -> ConfigError:
        """Return an error with the same `message` and `hint`, whose `key` is nested under `prefix`."""
        return ConfigError(self.message, (*prefix, *self.key), hint=self.hint)


class DataError(NntrainError):
    """A data file or model file is invalid or unreadable."""

    exit_code = 3


class DownloadError(DataError):
    """A file is neither cached nor downloadable."""


class DivergedError(NntrainError):
    """The loss or the weights became NaN or infinite."""

    exit_code = 4


class WriteError(NntrainError):
    """A write failed because the disk is full, permission is denied, or the run directory is locked."""

    exit_code = 5
