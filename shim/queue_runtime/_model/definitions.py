"""A queue's name, settings and message counts."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any

from queue_runtime._model import limits, validation
from queue_runtime._model.validation import MILLISECOND, Duration
from queue_runtime.errors import InvalidArgument

# Azure lets a later part start with a dot. A part of dots alone would be a step in a URL's path.
_QUEUE_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]*(/\.*[A-Za-z0-9_-][A-Za-z0-9_.-]*)*")

_LIMIT_OFFSET = 1_000_000_000
_HIGHEST_LIFTABLE_LIMIT = 1_000_000

TOPIC_PREFIX = "topic:"
"""Marks a topic wherever a queue's name may stand. No queue's name can hold a colon."""


def checked_destination(name: object) -> str:
    """A queue's name, or a topic's with its prefix."""
    if isinstance(name, str) and name.startswith(TOPIC_PREFIX):
        return TOPIC_PREFIX + checked_queue_name(name.removeprefix(TOPIC_PREFIX))
    return checked_queue_name(name)


def checked_queue_name(name: object) -> str:
    name = validation.text("a queue name", name, limits.MAX_QUEUE_NAME_LENGTH, empty=False)
    if not _QUEUE_NAME.fullmatch(name):
        if "://" in name:  # It may hold a secret, so it is not repeated.
            raise InvalidArgument("a URL or connection string was given in place of a queue's name")
        raise InvalidArgument(
            f"{name!r} is not a queue name: use letters, digits, '_', '-' and '.', "
            "with '/' between parts; it cannot start with '.', or have a part of dots alone"
        )
    return name


@dataclass(frozen=True, slots=True, init=False)
class QueueDefinition:
    """A queue's settings. Durations are seconds or timedeltas, and read back as seconds.

    None turns a setting off: no TTL, no duplicate detection, no limit on deliveries or bytes.
    """

    name: str
    sessions: bool
    lock_duration: float
    max_delivery_count: int | None
    ttl: float | None
    dead_letter_on_expiry: bool
    duplicate_window: float | None
    max_message_bytes: int
    max_messages: int
    max_bytes: int | None
    halt_sessions: bool

    def __init__(
        self,
        name: str,
        *,
        sessions: bool = False,
        lock_duration: Duration = 30,
        max_delivery_count: int | None = 10,
        ttl: Duration | None = None,
        dead_letter_on_expiry: bool = True,
        duplicate_window: Duration | None = None,
        max_message_bytes: int = limits.DEFAULT_MESSAGE_BYTES,
        max_messages: int = limits.DEFAULT_QUEUE_MESSAGES,
        max_bytes: int | None = None,
        halt_sessions: bool = False,
    ) -> None:
        def set_field(field: str, value: object) -> None:
            object.__setattr__(self, field, value)

        def set_duration(field: str, value: object, most: float, *, optional: bool) -> None:
            unset = optional and value is None
            set_field(
                field,
                None if unset else round(validation.seconds(field, value, MILLISECOND, most), 3),
            )

        def set_count(field: str, value: object, most: int, *, optional: bool) -> None:
            unset = optional and value is None
            set_field(field, None if unset else validation.whole_number(field, value, 1, most))

        set_field("name", checked_queue_name(name))
        set_field("sessions", validation.flag("sessions", sessions))
        set_field(
            "dead_letter_on_expiry", validation.flag("dead_letter_on_expiry", dead_letter_on_expiry)
        )
        set_duration("lock_duration", lock_duration, limits.MAX_LOCK_SECONDS, optional=False)
        set_duration("ttl", ttl, limits.MAX_DURATION_SECONDS, optional=True)
        set_duration(
            "duplicate_window", duplicate_window, limits.MAX_DUPLICATE_WINDOW_SECONDS, optional=True
        )
        set_count(
            "max_delivery_count", max_delivery_count, limits.MAX_DELIVERY_COUNT, optional=True
        )
        set_count("max_message_bytes", max_message_bytes, limits.MAX_MESSAGE_BYTES, optional=False)
        set_count("max_messages", max_messages, 2**40, optional=False)
        set_count("max_bytes", max_bytes, 2**62, optional=True)
        set_field("halt_sessions", validation.flag("halt_sessions", halt_sessions))
        if halt_sessions and not sessions:
            raise InvalidArgument("halt_sessions needs a queue with sessions")


def settings_of(definition: QueueDefinition) -> dict[str, Any]:
    """Its fields, to send or store. An earlier release refuses `halt_sessions` even when off."""
    # They are all plain values, and `asdict` would take ten times as long to copy them.
    settings = {name: getattr(definition, name) for name in definition.__dataclass_fields__}
    if not definition.halt_sessions:
        del settings["halt_sessions"]
    return settings


def lifted(definition: QueueDefinition) -> QueueDefinition:
    """With a delivery limit that no message reaches, from which `unlifted` gets the original."""
    limit = definition.max_delivery_count
    if limit is None or limit > _HIGHEST_LIFTABLE_LIMIT:
        return definition
    return replace(definition, max_delivery_count=_LIMIT_OFFSET + limit)


def unlifted(definition: QueueDefinition) -> QueueDefinition:
    limit = (definition.max_delivery_count or 0) - _LIMIT_OFFSET
    if 0 < limit <= _HIGHEST_LIFTABLE_LIMIT:
        return replace(definition, max_delivery_count=limit)
    return definition


def differences_from(wanted: Any, existing: Any) -> str:
    """How the settings of two definitions of one kind differ, in words; empty if not at all.

    A delivery limit that a migration has lifted counts as the one that the queue's owner set.
    """
    if isinstance(existing, QueueDefinition):
        wanted, existing = unlifted(wanted), unlifted(existing)
    return ", ".join(
        f"{field.name} is {theirs!r}, not {ours!r}"
        for field in fields(wanted)[1:]
        if (theirs := getattr(existing, field.name)) != (ours := getattr(wanted, field.name))
    )


@dataclass(frozen=True, slots=True)
class QueueStats:
    """How many messages are in each state, and how many sessions exist.

    A count that the provider cannot know is None.
    """

    active: int
    locked: int | None
    scheduled: int
    deferred: int | None
    dead_lettered: int
    sessions: int | None
    halted_sessions: int = 0
