import unittest

from fairing_sdk import Message, Reject
from handler import handle


class HandlerTest(unittest.TestCase):
    def test_a_negative_amount_is_rejected(self) -> None:
        with self.assertRaises(Reject):
            handle(Message.of('{"id": 1, "cents": -5}'))
