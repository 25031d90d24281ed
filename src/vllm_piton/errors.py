class StartupError(Exception):
    """The engine cannot start. The message names the cause and the way out."""


class UnsupportedError(StartupError):
    """The hardware has no way to do it."""
