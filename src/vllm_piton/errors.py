class StartupError(Exception):
    """The engine cannot start. The message names the cause and the way out."""
