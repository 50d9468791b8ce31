"""JSON whose numbers keep their digits."""

import json
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID


def parse_json(text: str | bytes, *, decimals: bool) -> Any:
    return json.loads(text, parse_float=Decimal if decimals else None)


def dump_json(value: Any) -> str:
    """As `json.dumps`, but a `Decimal` is a number with all of its digits, and a `UUID`, date or time is a string."""
    try:
        return json.dumps(value)
    except TypeError:
        pass
    return _encode_value(value)


def _encode_value(value: Any) -> str:
    match value:
        case Decimal():
            return f"{value:f}" if value.is_finite() else json.dumps(str(value))
        case dict():
            return "{" + ", ".join(f"{_encode_key(key)}: {_encode_value(item)}" for key, item in value.items()) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(_encode_value, value)) + "]"
        case datetime():
            return json.dumps(value.isoformat())
        case date() | time() | UUID():
            return json.dumps(str(value))
    return json.dumps(value)


def _encode_key(key: Any) -> str:
    """Converts it to a string by the rules of `json.dumps`."""
    return json.dumps({key: 0}).removeprefix("{").removesuffix(": 0}")
