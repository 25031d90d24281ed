"""The exceptions that Piton raises for a user to read."""


class StartupError(Exception):
    """The engine cannot start. The message names the cause and the way out."""


class UnsupportedError(StartupError):
    """The hardware has no operator for what the model or the configuration needs."""


class TransferError(Exception):
    """A request's KV cache cannot be transferred between servers in P/D disaggregation.

    The message is a lower-case clause that says why, for use inside a longer sentence.
    """
