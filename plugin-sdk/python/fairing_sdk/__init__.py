"""Write Fairing plugins in Python.

A handler is `handler.py` with a function `handle(message)` or `handle_batch(messages)`. An allocator is `allocator.py`
with `allocate(group)`. Either may have `init(settings)`, which runs once on each instance. `logging` writes to the
host's log.
"""

from . import http, metrics, redis, sql
from ._json import dump_json
from .errors import Failure, Reject, Retry
from .group import Group, Member, Queue
from .message import Message

__all__ = [
    "Failure",
    "Group",
    "Member",
    "Message",
    "Queue",
    "Reject",
    "Retry",
    "dump_json",
    "http",
    "metrics",
    "redis",
    "sql",
]
