"""The host's functions. Outside the sandbox each raises, so that a plugin can still be imported and unit-tested."""

import sys
from collections.abc import Callable
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, get_args

from .errors import Failure, FailureKind

__all__ = ["ask", "http", "metrics", "millis", "publish", "redis", "sql", "to_bytes"]


class _Absent:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("this needs the sandbox; run it with `fairing test`, or replace it with unittest.mock.patch")


if TYPE_CHECKING or sys.platform == "wasi":
    from componentize_py_types import Err

    # An allocator's world has none of these.
    if TYPE_CHECKING or find_spec("wit_world.imports.sql"):
        from wit_world.imports import http, metrics, publish, redis, sql
if not TYPE_CHECKING and "sql" not in globals():
    http = metrics = publish = redis = sql = _Absent()


def ask[**P, T](function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    """Calls the host, and raises its failure as a `Failure`."""
    try:
        return function(*arguments, **named)
    except Err as error:
        failure = error.value
    raise Failure(get_args(FailureKind)[failure.kind.value], failure.text)


def to_bytes(value: bytes | str) -> bytes:
    # The bindings stop the instance on a wrong type, with no traceback.
    return value.encode() if isinstance(value, str) else bytes(memoryview(value))


def millis(delay: timedelta | None) -> int | None:
    return None if delay is None else max(0, -(-delay // timedelta(milliseconds=1)))
