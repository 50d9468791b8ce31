"""What an allocator is given."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Queue:
    """One queue of a topic."""

    topic: str
    broker: str
    id: int

    @property
    def is_retry(self) -> bool:
        """Whether it belongs to the group's retry topic, whose queues are mostly idle."""
        return self.topic.startswith("%RETRY%")


@dataclass(frozen=True)
class Member:
    """One consumer in the group, with the labels of its own configuration."""

    id: str
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Group:
    """A consumer group, as every member sees it. Both lists are sorted, and there is at least one member."""

    name: str
    queues: list[Queue]
    members: list[Member]
