"""How a handler says what should happen to a message, and how the world outside fails."""

from datetime import timedelta
from typing import Literal

FailureKind = Literal["denied", "invalid", "violation", "conflict", "unavailable", "too-large"]


class Retry(Exception):
    """Deliver the message again, after `delay` or a wait that grows. Any other exception but `Reject` does the same."""

    def __init__(self, reason: str, delay: timedelta | None = None) -> None:
        super().__init__(reason)
        self.delay = delay


class Reject(Exception):
    """The message can never succeed: send it to the dead-letter topic now."""


class Failure(Exception):
    """From a database, Redis, an HTTP server or the host."""

    def __init__(self, kind: FailureKind, text: str) -> None:
        super().__init__(text)
        self.kind = kind
