"""Converts between `QueueDetails` and Service Bus's queue description."""

from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from queue_runtime._model.limits import MAX_DURATION_SECONDS
from queue_runtime._model.queue_details import OWN_METADATA_PREFIX, QueueDetails, ServiceBusSettings
from queue_runtime._providers.servicebus import limits

_SHORTEST_IDLE_SECONDS = 300
_ON_RULE_ERROR = "dead_lettering_on_filter_evaluation_exceptions"


def details_of(description: Any) -> QueueDetails:
    metadata = description.user_metadata or ""
    is_own = metadata.startswith(OWN_METADATA_PREFIX)
    idle = description.auto_delete_on_idle and description.auto_delete_on_idle.total_seconds()
    settings = ServiceBusSettings(
        user_metadata="" if is_own else metadata,
        enable_batched_operations=description.enable_batched_operations is not False,
        enable_partitioning=bool(description.get("enable_partitioning")),
        enable_express=bool(description.get("enable_express")),
        max_size_in_megabytes=None if is_own else description.get("max_size_in_megabytes"),
        status=getattr(description.status, "value", description.status) or "Active",
        authorization_rules=tuple(
            rule.key_name for rule in description.get("authorization_rules") or ()
        ),
    )
    return QueueDetails(
        _path(description.get("forward_dead_lettered_messages_to")),
        _path(description.get("forward_to")),
        idle if idle and idle <= MAX_DURATION_SECONDS else None,
        servicebus=settings,
        dead_letter_on_rule_error=description.get(_ON_RULE_ERROR) is not False,
    )


def _path(address: str | None) -> str | None:
    return urlsplit(address or "").path.strip("/") or None


def held(details: QueueDetails) -> QueueDetails:
    given, idle = details.servicebus, details.auto_delete_on_idle
    is_usual_size = (given.max_size_in_megabytes or 0) / 1024 in limits.STANDARD_QUEUE_GIGABYTES
    is_own = given.user_metadata.startswith(OWN_METADATA_PREFIX)
    settings = replace(
        given,
        user_metadata="" if is_own else given.user_metadata,
        max_size_in_megabytes=given.max_size_in_megabytes if is_usual_size else None,
        status="Active",
        authorization_rules=(),
    )
    idle = idle and max(idle, _SHORTEST_IDLE_SECONDS)
    return QueueDetails(details.dead_letter_queue, details.forward_to, idle, servicebus=settings)


def settings_for(details: QueueDetails) -> dict[str, Any]:
    """Further arguments of the administration client's `create_queue`."""
    details = held(details)
    idle = details.auto_delete_on_idle
    settings = {
        "forward_dead_lettered_messages_to": details.dead_letter_queue,
        "forward_to": details.forward_to,
        "auto_delete_on_idle": idle and timedelta(seconds=idle),
        **details.servicebus.given(),
    }
    return {name: value for name, value in settings.items() if value is not None}


def subscription_settings_for(details: QueueDetails) -> dict[str, Any]:
    return settings_for(details) | {_ON_RULE_ERROR: details.dead_letter_on_rule_error}
