"""What both kinds of plugin need: the log, tracebacks and `init`."""

import json
import linecache
import logging
import sys
import traceback
from collections.abc import Callable
from types import ModuleType

from componentize_py_types import Err
from wit_world.imports import log

from .errors import Reject, Retry

# The host keeps 2,048 bytes of a reason, from its start, and a traceback's end says most.
_REASON_BYTES = 2000
_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG, logging.NOTSET)


class _HostLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = next(number for number, lowest in enumerate(_LEVELS) if record.levelno >= lowest)
        log.write(log.Level(level), _valid(self.format(record)).decode())


def prepare() -> None:
    """Runs during the build, the only time at which files can be read and modules imported."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__file__", None) or ""
        if file.endswith(".py") and not file.startswith("/python/"):
            lines = linecache.getlines(file)
            # With no time of change, the entry is never compared with the file.
            linecache.cache[file] = (0, None, lines, file)
    # These have Python import what it needs to underline a place, and to suggest a name.
    mistakes: list[Callable[[], object]] = [lambda: vars(json)["é"], lambda: getattr(json, "load".title())]
    for mistake in mistakes:
        try:
            mistake()
        except (KeyError, AttributeError) as error:
            traceback.format_exception(error)


def start(plugin: ModuleType, settings: str) -> None:
    logging.basicConfig(level=_LEVELS[log.max_level().value], format="%(message)s", handlers=[_HostLog()], force=True)
    try:
        getattr(plugin, "init", id)(json.loads(settings))
    except Exception as error:
        raise Err(describe(error)) from None


def describe(error: BaseException) -> str:
    if isinstance(error, Retry | Reject):
        return _valid(str(error)).decode()
    # The first frame is the SDK's own.
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = _valid("".join(traceback.format_exception(type(error), error, frames)).rstrip())
    if len(text) > _REASON_BYTES:
        text = text[: _REASON_BYTES // 4] + b"\n...\n" + text[-_REASON_BYTES // 4 * 3 :]
    return text.decode(errors="ignore")


def _valid(text: str) -> bytes:
    """A lone surrogate, which JSON can hold, would stop the instance."""
    return text.encode(errors="backslashreplace")
