"""A view of one message in the buffer that the host passed."""

import json
import struct
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from . import _host
from ._json import parse_json

# One row of a batch's table, as the WIT describes it.
ROW = struct.Struct("<12IQqq")
_scan: Callable[[str, int], tuple[Any, int]] = vars(json.JSONDecoder())["scan_once"]


class Message:
    """One message. Nothing but the body is copied, and nothing is parsed until it is asked for."""

    __slots__ = ("_buffer", "_index", "_table", "body")

    def __init__(self, body: bytes, buffer: bytes, table: bytes, index: int) -> None:
        self.body = body
        """The body, already decompressed."""
        self._buffer = buffer
        self._table = table
        self._index = index

    @classmethod
    def of(
        cls,
        body: bytes | str,
        *,
        topic: str = "test-topic",
        id: str = "test-id",
        tag: str | None = None,
        keys: Iterable[str] = (),
        properties: Mapping[str, str] | None = None,
        attempt: int = 1,
    ) -> Message:
        """A message for a unit test."""
        named = {**(properties or {}), "TAGS": tag, "KEYS": " ".join(keys)}
        pairs = "".join(f"{name}\x01{value}\x02" for name, value in named.items() if value)
        buffer, spans = b"", []
        for text in (topic, "test-broker", id, pairs, ""):
            spans += [len(buffer), len(text.encode())]
            buffer += text.encode()
        return cls(_host.to_bytes(body), buffer, ROW.pack(*spans, 0, attempt, 0, 0, 0), 0)

    @property
    def text(self) -> str:
        """The body as UTF-8."""
        return self.body.decode()

    def json(self, decimals: bool = False) -> Any:
        """The body parsed as JSON. With `decimals`, a number with a fraction or an exponent is an exact `Decimal`."""
        text = self.body.decode()
        if decimals:
            return parse_json(text, decimals=True)
        # For a body with no space around it, this takes two thirds of the time of `json.loads`.
        try:
            value, end = _scan(text, 0)
            if end == len(text):
                return value
        except StopIteration:
            pass
        return json.loads(text)

    @property
    def topic(self) -> str:
        """The topic that the producer sent to, on a retry too."""
        return self._text(0)

    @property
    def broker(self) -> str:
        """The name of the broker that stores the message."""
        return self._text(2)

    @property
    def id(self) -> str:
        """The same on every attempt."""
        return self._text(4)

    @property
    def properties(self) -> dict[str, str]:
        """All of them, with those that RocketMQ adds for retries and delays."""
        pairs = (pair.partition("\x01") for pair in self._text(6).split("\x02"))
        return {name: value for name, _, value in pairs if name and value}

    @property
    def tag(self) -> str | None:
        """The tag, if the producer gave one."""
        return self.properties.get("TAGS")

    @property
    def keys(self) -> list[str]:
        """The keys that the producer gave, in order."""
        return [key for key in self.properties.get("KEYS", "").split(" ") if key]

    @property
    def queue(self) -> int:
        """The id of the queue that this delivery was read from."""
        return self._row()[10]

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._row()[11]

    @property
    def offset(self) -> int:
        """The position in the queue."""
        return self._row()[12]

    @property
    def born_at(self) -> int:
        """When the producer made it, in milliseconds since 1970."""
        return self._row()[13]

    @property
    def stored_at(self) -> int:
        """When the broker stored it, in milliseconds since 1970."""
        return self._row()[14]

    def publish(
        self,
        topic: str,
        body: bytes | str,
        *,
        tag: str | None = None,
        keys: Iterable[str] = (),
        properties: Mapping[str, str] | None = None,
        delay: timedelta | None = None,
        sharding_key: str | None = None,
    ) -> None:
        """Publishes if this message succeeds. This one is acknowledged only once the broker has stored the new one."""
        outgoing = _host.publish.Outgoing(
            topic=str(topic),
            body=_host.to_bytes(body),
            tag=None if tag is None else str(tag),
            keys=[keys] if isinstance(keys, str) else [str(key) for key in keys],
            properties=[(str(name), str(value)) for name, value in (properties or {}).items()],
            delay_millis=_host.millis(delay),
            sharding_key=None if sharding_key is None else str(sharding_key),
        )
        _host.ask(_host.publish.send, self._index, outgoing)

    def __repr__(self) -> str:
        return f"Message(id={self.id!r}, topic={self.topic!r}, attempt={self.attempt})"

    def _row(self) -> tuple[int, ...]:
        return ROW.unpack_from(self._table, self._index * ROW.size)

    def _text(self, field: int) -> str:
        start, length = self._row()[field : field + 2]
        return self._buffer[start : start + length].decode()
