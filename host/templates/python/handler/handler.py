import logging
from typing import Any

from fairing_sdk import Message, Reject

# Globals belong to one of several instances, which can vanish at any time: they are for caches, not for results.
currency = ""


def init(settings: dict[str, Any]) -> None:
    global currency
    currency = settings.get("currency", "")


def handle(message: Message) -> None:
    """Returning acknowledges the message, `Reject` dead-letters it, and any other exception retries it."""
    order = message.json()
    if order["cents"] < 0:
        raise Reject("the amount is negative")
    logging.info("order %s: %s cents %s", order["id"], order["cents"], currency)
