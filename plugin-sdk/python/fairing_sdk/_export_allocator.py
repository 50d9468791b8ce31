"""Joins the project's `allocator.py` to the WIT."""

import importlib

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports import allocator

from . import _runtime
from .group import Group, Member, Queue

_plugin = importlib.import_module("allocator")
if not hasattr(_plugin, "allocate"):
    raise TypeError("allocator.py needs a function allocate(group)")
_runtime.prepare()


class Allocator(exports.Allocator):
    def init(self, settings: str) -> None:
        _runtime.start(_plugin, settings)

    def allocate(self, group: str, queues: list[allocator.Queue], members: list[allocator.Member]) -> list[list[int]]:
        places = {Queue(queue.topic, queue.broker, queue.id): index for index, queue in enumerate(queues)}
        view = Group(group, list(places), [Member(member.id, dict(member.labels)) for member in members])
        try:
            return [[places[queue] for queue in share] for share in _plugin.allocate(view)]
        except Exception as error:
            raise Err(_runtime.describe(error)) from None
