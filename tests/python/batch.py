"""Rejects the messages of a batch whose body is `bad`, and fails it whole if one is `worse`."""

from fairing_sdk import Message, Reject


def handle_batch(messages: list[Message]) -> dict[Message, Exception]:
    if any(message.text == "worse" for message in messages):
        raise ValueError("all fail")
    return {message: Reject(f"one of {len(messages)}") for message in messages if message.text == "bad"}
