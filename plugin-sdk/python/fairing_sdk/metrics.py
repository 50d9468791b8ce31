"""Counters and gauges, which the host shows at `/metrics` as `fairing_plugin_NAME`."""

import operator

from ._host import ask, metrics


def add(counter: str, amount: int = 1) -> None:
    """Adds to a counter, whose name gets the ending `_total`."""
    if not 0 <= operator.index(amount) < 2**64:
        raise ValueError("a counter only grows")
    ask(metrics.add, str(counter), amount)


def set(gauge: str, value: float) -> None:
    """Sets a gauge."""
    ask(metrics.set, str(gauge), float(value))
