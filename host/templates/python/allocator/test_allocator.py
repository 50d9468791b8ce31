import unittest

from allocator import allocate
from fairing_sdk import Group, Member, Queue


class AllocatorTest(unittest.TestCase):
    def test_queues_are_dealt_in_turn(self) -> None:
        a, b, c = (Queue("topic", "broker", id) for id in range(3))
        self.assertEqual(allocate(Group("group", [a, b, c], [Member("x"), Member("y")])), [[a, c], [b]])
