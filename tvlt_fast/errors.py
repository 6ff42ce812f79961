"""Errors from bad input, which the user can fix. The command line prints these without a traceback."""


class TvltError(Exception):
    pass


class MediaError(TvltError):
    """A file cannot give the frames or sound that were asked for."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class DataError(TvltError):
    """A folder, manifest or set of shards cannot be used."""


class StorageError(TvltError):
    """Object storage cannot be reached, or refuses a request."""


class WeightsError(TvltError):
    """Weights cannot be found, read or fitted to the model."""


class SettingError(TvltError, ValueError):
    """A recipe field or a model setting has a value that it cannot have."""


class RunError(TvltError):
    """A training run cannot start or go on."""


class OutOfMemory(RunError):
    """A micro-batch does not fit on the GPU."""
