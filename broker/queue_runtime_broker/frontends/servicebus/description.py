"""The settings of queues, topics and subscriptions as Azure names them, and as we store them."""

from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from queue_runtime._model import limits
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.azure_settings import PROTOCOL, AzureSettings, azure_settings_of
from queue_runtime_broker.frontends.common.context import Section
from queue_runtime_broker.frontends.servicebus import durations
from queue_runtime_broker.frontends.servicebus.addresses import path_of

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
# The .NET SDK cannot list any entity if one of them has a duration that is too short.
_LEAST_SHOWN = {
    "lock_duration": _SECOND,
    "default_message_time_to_live": _SECOND,
    "auto_delete_on_idle": 5 * _MINUTE,
    "duplicate_detection_history_time_window": 20 * _SECOND,
}
_NUMBER_RANGES = {
    "max_size_in_megabytes": _UNLIMITED,
    "max_delivery_count": _UNLIMITED,
    "max_message_size_in_kilobytes": limits.MAX_MESSAGE_BYTES // 1024,
}


class Description(Section, frozen=True, kw_only=True):
    """The defaults are Azure's. The fields are in its XML's order, which .NET depends on."""

    kind: ClassVar[str]
    least_window_ms: ClassVar[int] = 20 * _SECOND
    refused_status: ClassVar[Status | None] = None


D = TypeVar("D", bound=Description)


class QueueDescription(Description, frozen=True, kw_only=True):
    kind: ClassVar[str] = "queue"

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


class TopicDescription(Description, frozen=True, kw_only=True):
    kind: ClassVar[str] = "topic"
    refused_status: ClassVar[Status | None] = "ReceiveDisabled"

    default_message_time_to_live: str = durations.NEVER
    max_size_in_megabytes: int = 1024
    requires_duplicate_detection: bool = False
    duplicate_detection_history_time_window: str = "PT10M"
    enable_batched_operations: bool = True
    status: Status = "Active"
    support_ordering: bool = True
    auto_delete_on_idle: str = durations.NEVER
    enable_partitioning: bool = False
    enable_express: bool = False
    user_metadata: str = ""
    max_message_size_in_kilobytes: int | None = None


class SubscriptionDescription(Description, frozen=True, kw_only=True):
    kind: ClassVar[str] = "subscription"
    refused_status: ClassVar[Status | None] = "SendDisabled"

    lock_duration: str = "PT1M"
    requires_session: bool = False
    default_message_time_to_live: str = durations.NEVER
    dead_lettering_on_message_expiration: bool = False
    dead_lettering_on_filter_evaluation_exceptions: bool = True
    """This one is stored with the topic, and the others with the subscription's queue."""
    max_delivery_count: int = 10
    enable_batched_operations: bool = True
    status: Status = "Active"
    forward_to: str = ""
    user_metadata: str = ""
    forward_dead_lettered_messages_to: str = ""
    auto_delete_on_idle: str = durations.NEVER


def azure_name(field: str) -> str:
    return field.title().replace("_", "")


def describe_topic(settings: Settings) -> TopicDescription:
    shared = _shared(describe(settings), TopicDescription)
    return TopicDescription(**shared, support_ordering=azure_settings_of(settings).ordered)


def describe_subscription(
    settings: Settings, dead_letter_on_rule_error: bool
) -> SubscriptionDescription:
    return SubscriptionDescription(
        **_shared(describe(settings), SubscriptionDescription),
        dead_lettering_on_filter_evaluation_exceptions=dead_letter_on_rule_error,
    )


def _shared(source: Description, kind: type[Description]) -> dict[str, Any]:
    return {name: value for name, value in asdict(source).items() if name in kind.__struct_fields__}


def describe(settings: Settings) -> QueueDescription:
    kept = azure_settings_of(settings)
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


def within_azure_ranges(exact: D) -> D:
    """Each duration as the nearest one that Azure's SDKs can read."""
    nearest = {}
    for field, least in _LEAST_SHOWN.items():
        if field in exact.__struct_fields__:
            value = durations.parse(field, getattr(exact, field))
            if value is not None and value < least:
                nearest[field] = durations.format_iso(least)
    return replace(exact, **nearest)


def with_exact_durations(sent_back: D, settings: Settings) -> D:
    """Undoes `within_azure_ranges` for the durations that a client sent back as it read them."""
    exact = describe(settings)
    shown = within_azure_ranges(exact)
    unchanged = {
        field: getattr(exact, field)
        for field in _LEAST_SHOWN
        if field in sent_back.__struct_fields__
        and durations.parse(azure_name(field), getattr(sent_back, field))
        == durations.parse(field, getattr(shown, field))
    }
    return replace(sent_back, **unchanged)


def new_settings(wanted: Description, default_message_kilobytes: int) -> Settings:
    if isinstance(wanted, SubscriptionDescription):
        # The topic decides how large a message may be, and that can be raised later.
        return _applied(Settings(max_message_bytes=limits.MAX_MESSAGE_BYTES), wanted)
    return _applied(Settings(max_message_bytes=default_message_kilobytes * 1024), wanted)


def updated_settings(settings: Settings, wanted: Description) -> Settings:
    shown = describe(settings)
    for field, value in asdict(wanted).items():
        if field in _FIXED and value != getattr(shown, field):
            raise InvalidArgument(
                f"{azure_name(field)} cannot be changed once a {wanted.kind} exists"
            )
    return _applied(settings, wanted)


def _applied(settings: Settings, given: Description) -> Settings:
    """SDKs send back every field that they read, so an unchanged field is not applied.

    That keeps what another protocol set and Azure cannot express, such as a lock of an hour.
    """
    shown = describe(settings)
    wanted = replace(shown, **_shared(given, QueueDescription))
    if wanted.status == given.refused_status != shown.status:
        raise InvalidArgument(f"a {given.kind} cannot have the Status {wanted.status}")
    changes: dict[str, Any] = {}
    for field, setting in (
        ("lock_duration", "lock_ms"),
        ("default_message_time_to_live", "ttl_ms"),
        ("auto_delete_on_idle", "auto_delete_ms"),
    ):
        changes[setting] = _duration(field, wanted, shown, *_DURATION_RANGES[field])
    for field, setting, unit in (
        ("max_size_in_megabytes", "max_bytes", limits.MIB),
        ("max_delivery_count", "max_delivery_count", 1),
        ("max_message_size_in_kilobytes", "max_message_bytes", 1024),
    ):
        if getattr(wanted, field) not in (None, getattr(shown, field)):
            changes[setting] = _number(field, wanted) * unit
    window_ms = _duration(
        "duplicate_detection_history_time_window", wanted, shown, given.least_window_ms, 7 * _DAY
    )
    ordered = not isinstance(given, TopicDescription) or given.support_ordering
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
        protocol_data={
            **settings.protocol_data,
            PROTOCOL: _azure_settings(wanted, window_ms or 0, ordered),
        },
    )


def _azure_settings(wanted: QueueDescription, window_ms: int, ordered: bool) -> bytes:
    # .NET counts UTF-16 units, and cannot list an entity that has more.
    if len(wanted.user_metadata.encode("utf-16-le", "replace")) > 2 * MAX_METADATA_LENGTH:
        raise InvalidArgument(f"UserMetadata may have {MAX_METADATA_LENGTH:,} characters")
    flags = wanted.enable_batched_operations, wanted.enable_partitioning, wanted.enable_express
    return msgspec.json.encode(AzureSettings(1, window_ms, *flags, wanted.user_metadata, ordered))


def _duration(
    field: str, wanted: QueueDescription, shown: QueueDescription, least: int, most: int | None
) -> int | None:
    name = azure_name(field)
    value = durations.parse(name, getattr(wanted, field))
    if value == durations.parse(name, getattr(shown, field)):
        return value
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
