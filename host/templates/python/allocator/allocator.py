from fairing_sdk import Group, Queue


def allocate(group: Group) -> list[list[Queue]]:
    """Gives each member's queues. Every member works this out for itself, so it must depend on the group alone."""
    count = len(group.members)
    return [group.queues[first::count] for first in range(count)]
