"""The databases under `allow.sql`. Placeholders are the database's own: `$1` on PostgreSQL, `?` on the others."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

from ._host import ask, sql
from ._json import dump_json, parse_json
from .errors import Failure

_Scalar = bool | int | float | str | bytes | Decimal | datetime | date | time | UUID
Parameter = _Scalar | dict[str, Any] | list[Any] | tuple[Any, ...] | None
"""A `dict` is JSON. A `list` or a `tuple` is JSON too, or a list for PostgreSQL's `= any($1)`.

A `datetime` with no zone is in UTC.
"""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Database:
    """One database, by its name in the configuration. The host has its connections."""

    def __init__(self, name: str, *, decimals: bool = False) -> None:
        """With `decimals`, the fractions inside a JSON column are read as `Decimal`, as a decimal column always is."""
        self._name = str(name)
        self._decimals = decimals

    def execute(self, statement: str, parameters: Sequence[Parameter] = ()) -> int:
        """Gives the number of rows changed."""
        return self.execute_many(statement, [parameters])

    def execute_many(self, statement: str, rows: Iterable[Sequence[Parameter]]) -> int:
        """Runs the statement for each row, all or none, in far less time than one by one."""
        rows = list(rows)
        if any(len(row) != len(rows[0]) for row in rows):
            raise Failure("invalid", "each row needs the same number of parameters")
        return ask(sql.execute, self._name, str(statement), len(rows), [_bind(value) for row in rows for value in row])

    def query(self, statement: str, parameters: Sequence[Parameter] = ()) -> list[dict[str, Any]]:
        """Gives each row by the names of its columns."""
        found = ask(sql.query, self._name, str(statement), [_bind(value) for value in parameters])
        values, width = [_read(value, self._decimals) for value in found.values], len(found.columns) or 1
        return [dict(zip(found.columns, values[at : at + width], strict=True)) for at in range(0, len(values), width)]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits at the end of the `with` block, or rolls back on an exception. Transactions nest."""
        ask(sql.begin, self._name)
        try:
            yield
        except BaseException:
            with suppress(Failure):
                ask(sql.rollback, self._name)
            raise
        ask(sql.commit, self._name)


def _bind(value: Parameter) -> sql.Value:
    match value:
        case None:
            return sql.Value_Null()
        case bool():
            return sql.Value_Boolean(value)
        case int() if -(2**63) <= value < 2**63:
            return sql.Value_Integer(value)
        case float():
            return sql.Value_Real(value)
        case str():
            return sql.Value_Text(value)
        case bytes():
            return sql.Value_Bytes(value)
        case int() | Decimal():
            return sql.Value_Decimal(f"{Decimal(value):f}")
        case datetime() if value.utcoffset() is None:
            # A wall-clock time, which must not be converted to the session's zone.
            return sql.Value_Text(value.isoformat(" "))
        case datetime():
            return sql.Value_Timestamp((value - _EPOCH) // _MICROSECOND)
        case date() | time():
            return sql.Value_Text(value.isoformat())
        case UUID():
            return sql.Value_Uuid(str(value))
        case dict():
            return sql.Value_Json(dump_json(value))
        case list() | tuple():
            return sql.Value_Json(dump_json([_to_list_item(item) for item in value]))
    raise TypeError(f"a {type(value).__name__} cannot be a parameter")


def _to_list_item(item: Any) -> Any:
    """Spells out the items that JSON has no form for."""
    if isinstance(item, bytes):
        return f"\\x{item.hex()}"
    if isinstance(item, float) and not math.isfinite(item):
        return str(item)
    return item


def _to_datetime(micros: int) -> datetime:
    """In UTC, unless its year there is outside 1 to 9999, as the last second of 9999 in New York is."""
    since_epoch = micros * _MICROSECOND
    try:
        return _EPOCH + since_epoch
    except OverflowError:
        offset = timedelta(hours=-23 if micros > 0 else 23)
    return _EPOCH.replace(tzinfo=timezone(offset)) + (since_epoch + offset)


def _read(value: sql.Value, decimals: bool) -> Any:
    match value:
        case sql.Value_Null():
            return None
        case sql.Value_Decimal(digits):
            return Decimal(digits)
        case sql.Value_Timestamp(micros):
            return _to_datetime(micros)
        case sql.Value_Uuid(text):
            return UUID(text)
        case sql.Value_Json(text):
            return parse_json(text, decimals=decimals)
        case _:
            return value.value
