class StartupError(Exception):
    """The engine cannot start. The message names the cause and the way out."""


class UnsupportedError(StartupError):
    """The hardware has no way to do it."""


class TransferError(Exception):
    """A request's cache cannot come from another server. The message is a clause that says why."""
