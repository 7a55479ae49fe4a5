"""A queue's settings as Azure names them, to and from the broker's own."""

from typing import Any, ClassVar, Literal

import msgspec
from msgspec.structs import replace

from queue_runtime._model import limits
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.frontends.common.context import Section
from queue_runtime_broker.frontends.servicebus import durations
from queue_runtime_broker.frontends.servicebus.addresses import path_of

PROTOCOL = "servicebus"
MAX_METADATA_LENGTH = 1_024

Status = Literal["Active", "Disabled", "SendDisabled", "ReceiveDisabled"]

_SECOND, _MINUTE, _DAY = 1_000, 60_000, 86_400_000
_UNLIMITED = 2**31 - 1
_STATUSES: dict[tuple[bool, bool], Status] = {
    (True, True): "Active",
    (False, False): "Disabled",
    (False, True): "SendDisabled",
    (True, False): "ReceiveDisabled",
}
_FIXED = ("requires_session", "requires_duplicate_detection", "enable_partitioning")
_DURATION_RANGES: dict[str, tuple[int, int | None]] = {
    "lock_duration": (_SECOND, 5 * _MINUTE),
    "default_message_time_to_live": (1, None),
    "auto_delete_on_idle": (5 * _MINUTE, None),
}
_NUMBER_RANGES = {
    "max_size_in_megabytes": _UNLIMITED,
    "max_delivery_count": _UNLIMITED,
    "max_message_size_in_kilobytes": limits.MAX_MESSAGE_BYTES // 1024,
}


class QueueDescription(Section, frozen=True, kw_only=True):
    """The defaults are Azure's. The fields are in its XML's order, which .NET depends on."""

    least_window_ms: ClassVar[int] = 20 * _SECOND

    lock_duration: str = "PT1M"
    max_size_in_megabytes: int = 1024
    requires_duplicate_detection: bool = False
    requires_session: bool = False
    default_message_time_to_live: str = durations.NEVER
    dead_lettering_on_message_expiration: bool = False
    duplicate_detection_history_time_window: str = "PT10M"
    max_delivery_count: int = 10
    enable_batched_operations: bool = True
    status: Status = "Active"
    forward_to: str = ""
    user_metadata: str = ""
    auto_delete_on_idle: str = durations.NEVER
    enable_partitioning: bool = False
    forward_dead_lettered_messages_to: str = ""
    enable_express: bool = False
    max_message_size_in_kilobytes: int | None = None
    """None leaves it as it is, or at the server's default."""


class _AzureSettings(msgspec.Struct, omit_defaults=True):
    """Settings that only this protocol reads. They are stored, so only add fields."""

    version: int
    duplicate_window_ms: int = 10 * _MINUTE
    batched: bool = True
    partitioned: bool = False
    express: bool = False
    metadata: str = ""


def azure_name(field: str) -> str:
    return field.title().replace("_", "")


def describe(settings: Settings) -> QueueDescription:
    stored = settings.protocol_data.get(PROTOCOL)
    kept = msgspec.json.decode(stored, type=_AzureSettings) if stored else _AzureSettings(1)
    window_ms = settings.duplicate_window_ms or kept.duplicate_window_ms
    megabytes = -(-settings.max_bytes // limits.MIB) if settings.max_bytes else _UNLIMITED
    return QueueDescription(
        lock_duration=durations.format_iso(settings.lock_ms),
        max_size_in_megabytes=min(megabytes, _UNLIMITED),
        requires_duplicate_detection=settings.duplicate_window_ms is not None,
        requires_session=settings.sessions,
        default_message_time_to_live=durations.format_iso(settings.ttl_ms),
        dead_lettering_on_message_expiration=settings.dead_letter_on_expiry,
        duplicate_detection_history_time_window=durations.format_iso(window_ms),
        max_delivery_count=settings.max_delivery_count or _UNLIMITED,
        enable_batched_operations=kept.batched,
        status=_STATUSES[settings.send_enabled, settings.receive_enabled],
        forward_to=settings.forward_to or "",
        user_metadata=kept.metadata,
        auto_delete_on_idle=durations.format_iso(settings.auto_delete_ms),
        enable_partitioning=kept.partitioned,
        forward_dead_lettered_messages_to=settings.forward_dead_letters_to or "",
        enable_express=kept.express,
        max_message_size_in_kilobytes=-(-settings.max_message_bytes // 1024),
    )


def new_settings(wanted: QueueDescription, default_message_kilobytes: int) -> Settings:
    blank = Settings(max_message_bytes=default_message_kilobytes * 1024)
    return _applied(blank, wanted)


def updated_settings(settings: Settings, wanted: QueueDescription) -> Settings:
    shown = describe(settings)
    for field in _FIXED:
        if getattr(shown, field) != getattr(wanted, field):
            raise InvalidArgument(f"{azure_name(field)} cannot be changed once a queue exists")
    return _applied(settings, wanted)


def _applied(settings: Settings, wanted: QueueDescription) -> Settings:
    """SDKs send back every field that they read, so an unchanged field is not applied.

    That keeps what another protocol set and Azure cannot express, such as a lock of an hour.
    """
    shown = describe(settings)
    changes: dict[str, Any] = {}
    for field, setting in (
        ("lock_duration", "lock_ms"),
        ("default_message_time_to_live", "ttl_ms"),
        ("auto_delete_on_idle", "auto_delete_ms"),
    ):
        changes[setting] = _duration(field, wanted, shown)
    for field, setting, unit in (
        ("max_size_in_megabytes", "max_bytes", limits.MIB),
        ("max_delivery_count", "max_delivery_count", 1),
        ("max_message_size_in_kilobytes", "max_message_bytes", 1024),
    ):
        if getattr(wanted, field) not in (None, getattr(shown, field)):
            changes[setting] = _number(field, wanted) * unit
    window_ms = _duration("duplicate_detection_history_time_window", wanted, shown)
    return replace(
        settings,
        **changes,
        sessions=wanted.requires_session,
        dead_letter_on_expiry=wanted.dead_lettering_on_message_expiration,
        duplicate_window_ms=window_ms if wanted.requires_duplicate_detection else None,
        send_enabled=wanted.status in ("Active", "ReceiveDisabled"),
        receive_enabled=wanted.status in ("Active", "SendDisabled"),
        forward_to=path_of(wanted.forward_to) or None,
        forward_dead_letters_to=path_of(wanted.forward_dead_lettered_messages_to) or None,
        protocol_data={**settings.protocol_data, PROTOCOL: _azure_settings(wanted, window_ms or 0)},
    )


def _azure_settings(wanted: QueueDescription, window_ms: int) -> bytes:
    if len(wanted.user_metadata) > MAX_METADATA_LENGTH:
        raise InvalidArgument(f"UserMetadata may have {MAX_METADATA_LENGTH:,} characters")
    flags = wanted.enable_batched_operations, wanted.enable_partitioning, wanted.enable_express
    return msgspec.json.encode(_AzureSettings(1, window_ms, *flags, wanted.user_metadata))


def _duration(field: str, wanted: QueueDescription, shown: QueueDescription) -> int | None:
    name = azure_name(field)
    value = durations.parse(name, getattr(wanted, field))
    if value == durations.parse(name, getattr(shown, field)):
        return value
    window = {"duplicate_detection_history_time_window": (wanted.least_window_ms, 7 * _DAY)}
    least, most = (_DURATION_RANGES | window)[field]
    if value is not None and value < least:
        raise InvalidArgument(f"{name} must be at least {durations.format_iso(least)}")
    if most is not None and (value is None or value > most):
        raise InvalidArgument(f"{name} must be at most {durations.format_iso(most)}")
    return value


def _number(field: str, wanted: QueueDescription) -> int:
    value: int = getattr(wanted, field)
    if not 1 <= value <= _NUMBER_RANGES[field]:
        raise InvalidArgument(f"{azure_name(field)} must be from 1 to {_NUMBER_RANGES[field]:,}")
    return value
