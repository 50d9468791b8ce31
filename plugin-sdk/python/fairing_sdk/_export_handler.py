"""Joins the project's `handler.py` to the WIT."""

import importlib
import inspect
import struct

from wit_world import exports
from wit_world.exports.handler import Style
from wit_world.imports import verdicts

from . import _host, _runtime
from .errors import Reject, Retry
from .message import Message

_BODY_SPANS = struct.Struct("<32xII32x")

_plugin = importlib.import_module("handler")
_functions = [getattr(_plugin, name) for name in ("handle", "handle_batch") if hasattr(_plugin, name)]
if len(_functions) != 1:
    raise TypeError("handler.py needs one function: handle(message) or handle_batch(messages)")
_function = _functions[0]
if inspect.iscoroutinefunction(_function) or inspect.isgeneratorfunction(_function):
    raise TypeError("a handler is a plain function, with no async or yield; the host runs many instances at once")
_is_batch = hasattr(_plugin, "handle_batch")
_runtime.prepare()


class Handler(exports.Handler):
    def init(self, settings: str) -> Style:
        _runtime.start(_plugin, settings)
        return Style.WHOLE_BATCH if _is_batch else Style.ONE_BY_ONE

    def handle(self, buffer: bytes, table: bytes) -> None:
        spans = enumerate(_BODY_SPANS.iter_unpack(table))
        if _is_batch:
            return _handle_batch([Message(buffer[at : at + size], buffer, table, index) for index, (at, size) in spans])
        handle, done = _function, verdicts.done
        for index, (at, size) in spans:
            try:
                result = handle(Message(buffer[at : at + size], buffer, table, index))
                if result is not None:
                    raise TypeError("handle() returned a value; return nothing to acknowledge, or raise to retry")
            except Exception as error:
                if not _fail(index, error):
                    return None
            else:
                if not done(index):
                    return None
        return None


def _handle_batch(messages: list[Message]) -> None:
    try:
        failures = dict(_function(list(messages)) or {})
        if failures.keys() - messages or not all(isinstance(error, Exception) for error in failures.values()):
            raise TypeError("handle_batch() must return nothing, or a dict from its messages to their exceptions")
    except Exception as error:
        failures = dict.fromkeys(messages, error)
    for index, message in enumerate(messages):
        if message in failures:
            _fail(index, failures[message])
        else:
            verdicts.done(index)


def _fail(index: int, error: Exception) -> bool:
    if isinstance(error, Reject):
        return verdicts.reject(index, _runtime.describe(error))
    return verdicts.retry(
        index, _runtime.describe(error), _host.millis(error.delay if isinstance(error, Retry) else None)
    )
