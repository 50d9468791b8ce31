"""The `tally` plugin's work, for the benchmark."""

from fairing_sdk import Message

cents = 0


def handle(message: Message) -> None:
    global cents
    cents += message.json()["cents"]
