"""The Redis servers under `allow.redis`."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from ._host import ask, redis, to_bytes
from .errors import Failure

Argument = bytes | str | int | float | Decimal


class Redis:
    """One server, by its name in the configuration. A reply is `None`, an `int`, `bytes` or a `list` of replies."""

    def __init__(self, name: str) -> None:
        self._name = str(name)

    def run(self, *command: Argument) -> Any:
        """Runs one command, as in `run("INCRBY", "total", 250)`."""
        return self.pipeline([command])[0]

    def script(self, source: str, keys: Sequence[str] = (), arguments: Sequence[Argument] = ()) -> Any:
        """Runs Lua with these `KEYS` and `ARGV`."""
        return self.run("EVAL", source, len(keys), *keys, *arguments)

    def pipeline(self, commands: Iterable[Sequence[Argument]]) -> list[Any]:
        """Sends the commands together. It fails if the server refuses any, though the others have run."""
        encoded = [[_encode(part) for part in each] for each in commands]
        parts = iter(ask(redis.pipeline, self._name, encoded))
        return [self._reply(parts) for _ in encoded]

    def _reply(self, parts: Iterator[redis.Part]) -> Any:
        match next(parts):
            case redis.Part_Nil():
                return None
            case redis.Part_Array(length):
                return [self._reply(parts) for _ in range(length)]
            case redis.Part_Error(text):
                raise Failure("invalid", f"Redis `{self._name}`: {text}")
            case part:
                return part.value


def _encode(part: Argument) -> bytes:
    if isinstance(part, Decimal):
        return f"{part:f}".encode()
    return to_bytes(str(part) if isinstance(part, int | float) else part)
