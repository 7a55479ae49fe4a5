"""Converts between a `QueueDefinition` and the description of a queue, topic or subscription."""

import contextlib
import math
from dataclasses import replace
from datetime import timedelta
from typing import Any

import msgspec
from azure.servicebus.management import SubscriptionProperties, TopicProperties

from queue_runtime._model import limits as general
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.definitions import QueueDefinition, differences_from
from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.capabilities import PREMIUM
from queue_runtime._providers.servicebus.entities import Kind
from queue_runtime.errors import Unsupported

_GIB = 2**30
_NEVER = "P10675199DT2H48M5.4775807S"

_NOT_HELD: dict[Kind, tuple[str, ...]] = {
    "queue": (),
    "topic": (
        "lock_duration",
        "max_delivery_count",
        "dead_lettering_on_message_expiration",
        "requires_session",
    ),
    "subscription": (
        "user_metadata",
        "max_size_in_megabytes",
        "max_message_size_in_kilobytes",
        "requires_duplicate_detection",
    ),
}
"""The settings that each kind of entity lacks. A subscription needs no metadata."""


class _Metadata(msgspec.Struct, omit_defaults=True):
    """Settings that the description has no field for, stored as JSON in its `UserMetadata`."""

    version: int = msgspec.field(name="queue-runtime")
    name: str | None = None
    """The name with its original case, since Service Bus lists names in lower case."""
    max_message_bytes: int | None = None
    max_bytes: int | None = None


def _parse_metadata(metadata: str | None) -> _Metadata | None:
    with contextlib.suppress(msgspec.DecodeError):
        if (extra := msgspec.json.decode(metadata or "", type=_Metadata)).version == 1:
            return extra
    return None


def definition_of(description: Any, name: str | None = None) -> QueueDefinition:
    extra = _parse_metadata(description.user_metadata) or _Metadata(1)
    spelled = extra.name if (extra.name or "").lower() == description.name.lower() else None
    ttl = description.default_message_time_to_live.total_seconds()
    settings: dict[str, Any] = {"ttl": None if ttl > general.MAX_DURATION_SECONDS else ttl}
    if not isinstance(description, TopicProperties):
        count = description.max_delivery_count
        settings |= {
            "sessions": bool(description.requires_session),
            "lock_duration": description.lock_duration,
            "max_delivery_count": None if count == general.MAX_DELIVERY_COUNT else count,
            "dead_letter_on_expiry": bool(description.dead_lettering_on_message_expiration),
        }
    if not isinstance(description, SubscriptionProperties):
        window = description.duplicate_detection_history_time_window
        size = service_message_bytes(description)
        settings |= {
            "duplicate_window": window if description.requires_duplicate_detection else None,
            "max_message_bytes": min(size, extra.max_message_bytes or size),
            "max_bytes": extra.max_bytes and _megabytes(description) * general.MIB,
        }
    return QueueDefinition(name or spelled or description.name, **settings)


def _megabytes(description: Any) -> int:
    """On Standard, a partitioned entity reports the sum of its partitions' sizes."""
    size: int = description.max_size_in_megabytes
    is_sum = description.enable_partitioning and size % (limits.PARTITIONS * 1024) == 0
    is_standard = service_message_bytes(description) == limits.STANDARD_MESSAGE_BYTES
    return size // limits.PARTITIONS if is_sum and is_standard else size


def service_message_bytes(description: Any) -> int:
    kilobytes = getattr(description, "max_message_size_in_kilobytes", None)
    return kilobytes * 1024 if kilobytes else limits.STANDARD_MESSAGE_BYTES


def differences(
    wanted: QueueDefinition, found: QueueDefinition, description: Any, tier: Capabilities
) -> str:
    """How an entity differs from what creating it would give, in words; empty if not at all."""
    ceiling = int(min(service_message_bytes(description), tier.limits["max_message_bytes"]))
    if wanted.ttl is None and found.ttl == tier.limits.get("max_ttl_seconds"):
        wanted = replace(wanted, ttl=found.ttl)
    if isinstance(description, SubscriptionProperties) and wanted.max_message_bytes >= ceiling:
        wanted = replace(wanted, max_message_bytes=found.max_message_bytes)
    lowered = with_service_limit(wanted, ceiling)
    return differences_from(wanted, found) and differences_from(lowered, found)


def with_service_limit(definition: QueueDefinition, message_bytes: int) -> QueueDefinition:
    """Lower `max_message_bytes` to the service's limit, if the user left it at the default."""
    if definition.max_message_bytes != general.DEFAULT_MESSAGE_BYTES:
        return definition
    return replace(definition, max_message_bytes=min(definition.max_message_bytes, message_bytes))


def check(definition: QueueDefinition, tier: Capabilities, message_bytes: int) -> None:
    """Raise `Unsupported` for a setting that Service Bus cannot honour."""
    sizes = limits.PREMIUM_QUEUE_GIGABYTES if tier is PREMIUM else limits.STANDARD_QUEUE_GIGABYTES
    is_azure_size = definition.max_bytes is None or definition.max_bytes / _GIB in sizes
    if definition.max_messages != general.DEFAULT_QUEUE_MESSAGES or not is_azure_size:
        tier.require("queue_limits")
    if definition.sessions:
        tier.require("sessions")
    if definition.duplicate_window is not None:
        tier.require("duplicate_detection")
    if (definition.ttl or 0) > (longest := tier.limits.get("max_ttl_seconds", math.inf)):
        raise Unsupported(
            f"ttl is at most {longest / 86400:g} days on Service Bus's Basic tier: use Standard"
        )
    if definition.halt_sessions:
        tier.require("halt_sessions")
    if definition.lock_duration > limits.LONGEST_LOCK_SECONDS:
        raise Unsupported(
            f"lock_duration is at most {limits.LONGEST_LOCK_SECONDS} seconds on Service Bus: "
            "renew the lock instead, as Worker does"
        )
    if definition.lock_duration < limits.SHORTEST_LOCK_SECONDS:
        raise Unsupported(
            f"lock_duration is at least {limits.SHORTEST_LOCK_SECONDS} second on Service Bus"
        )
    shortest = limits.SHORTEST_DUPLICATE_WINDOW_SECONDS
    if (definition.duplicate_window or shortest) < shortest:
        raise Unsupported(f"duplicate_window is at least {shortest} seconds on Service Bus")
    if definition.max_message_bytes > message_bytes:
        raise Unsupported(
            f"max_message_bytes is at most {message_bytes:,} in this Service Bus namespace; "
            "larger messages need the Premium tier"
        )


def check_subscription(definition: QueueDefinition, message_bytes: int) -> None:
    limits_size = definition.max_bytes or definition.max_message_bytes < min(
        message_bytes, general.DEFAULT_MESSAGE_BYTES
    )
    if limits_size or definition.duplicate_window is not None:
        raise Unsupported(
            "a Service Bus subscription has no duplicate_window, max_bytes or max_message_bytes: "
            "set them on its topic"
        )


def settings_for(
    definition: QueueDefinition, kind: Kind, tier: Capabilities, existing: Any = None
) -> dict[str, Any]:
    """The arguments of the administration client's call that creates or updates the entity."""
    extra = _Metadata(1, definition.name, definition.max_message_bytes, definition.max_bytes)
    settings: dict[str, Any] = {
        "lock_duration": timedelta(seconds=definition.lock_duration),
        "max_delivery_count": definition.max_delivery_count or general.MAX_DELIVERY_COUNT,
        "dead_lettering_on_message_expiration": definition.dead_letter_on_expiry,
        "user_metadata": msgspec.json.encode(extra).decode(),
    }
    if definition.ttl or existing is not None:
        seconds = definition.ttl or tier.limits.get("max_ttl_seconds")
        ttl = timedelta(seconds=seconds) if seconds else _NEVER
        settings["default_message_time_to_live"] = ttl
    if definition.duplicate_window is not None:
        window = timedelta(seconds=definition.duplicate_window)
        settings["duplicate_detection_history_time_window"] = window
    if tier is PREMIUM:
        kilobytes = -(-definition.max_message_bytes // 1024)
        settings["max_message_size_in_kilobytes"] = max(1024, kilobytes)
    had_size = existing is not None and definition_of(existing).max_bytes is not None
    if definition.max_bytes or existing is None or had_size:
        size = definition.max_bytes or limits.STANDARD_QUEUE_GIGABYTES[-1] * _GIB
        settings["max_size_in_megabytes"] = size // general.MIB
    if existing is None:
        settings["requires_session"] = definition.sessions
        settings["requires_duplicate_detection"] = definition.duplicate_window is not None
    elif kind != "subscription" and _parse_metadata(existing.user_metadata) is None:
        _protect_foreign_metadata(settings, definition, existing)
    return {name: value for name, value in settings.items() if name not in _NOT_HELD[kind]}


def _protect_foreign_metadata(
    settings: dict[str, Any], definition: QueueDefinition, existing: Any
) -> None:
    """Write `UserMetadata` on a queue that another tool created only if a setting needs it."""
    kilobytes = settings.get("max_message_size_in_kilobytes")
    enforced = kilobytes * 1024 if kilobytes else service_message_bytes(existing)
    if definition.max_message_bytes == enforced and not definition.max_bytes:
        del settings["user_metadata"]
    elif existing.user_metadata:
        raise Unsupported(
            "max_message_bytes and max_bytes are noted in the queue's UserMetadata, "
            "which something else is using: clear it, or leave them as they are"
        )
