"""The states that `/health` tells apart."""

from enum import Enum


class Status(Enum):
    """Whether a server takes work, and if not, why."""

    READY = "ready"
    DRAINING = "draining"
    FROZEN = "frozen"
    DEAD = "dead"
