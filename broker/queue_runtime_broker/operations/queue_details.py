"""Converts between `QueueDetails` and the settings that the SQS and Service Bus front ends read."""

import msgspec
from msgspec.structs import replace

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.limits import MIB
from queue_runtime._model.queue_details import (
    OWN_METADATA_PREFIX,
    OWN_TAG_PREFIX,
    QueueDetails,
    ServiceBusSettings,
    SqsAttributes,
)
from queue_runtime._protocols.sqs import limits, queue_attributes, text
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.settings import Settings, milliseconds
from queue_runtime_broker.engine import azure_settings
from queue_runtime_broker.engine.aws import queue_data

_STATUSES = {
    (True, True): "Active",
    (False, False): "Disabled",
    (False, True): "SendDisabled",
    (True, False): "ReceiveDisabled",
}
_LEAST_RETENTION_SECONDS = 60


def details_of(settings: Settings) -> QueueDetails:
    data = queue_data.data_of(settings)
    attributes = dict(data.attributes)
    retention = (settings.ttl_ms or 0) // 1000
    if (
        queue_data.PROTOCOL in settings.protocol_data
        and OWN_TAG_PREFIX not in data.tags
        and not settings.dead_letter_on_expiry
        and _LEAST_RETENTION_SECONDS <= retention <= limits.RETENTION_SECONDS
    ):
        attributes["MessageRetentionPeriod"] = str(retention)
    if not settings.lock_ms:
        attributes["VisibilityTimeout"] = "0"
    return QueueDetails(
        settings.forward_dead_letters_to,
        settings.forward_to,
        max(1, settings.auto_delete_ms / 1000) if settings.auto_delete_ms else None,
        data.tags,
        queue_attributes.from_text(attributes),
        _service_bus_settings(settings),
    )


def _service_bus_settings(settings: Settings) -> ServiceBusSettings:
    kept = azure_settings.azure_settings_of(settings)
    made_by_sdk = azure_settings.PROTOCOL in settings.protocol_data and (
        not kept.metadata.startswith(OWN_METADATA_PREFIX)
    )
    megabytes, rest = divmod(settings.max_bytes or 0, MIB)
    return ServiceBusSettings(
        user_metadata=kept.metadata,
        enable_batched_operations=kept.batched,
        enable_partitioning=kept.partitioned,
        enable_express=kept.express,
        max_size_in_megabytes=megabytes
        if made_by_sdk and 0 < megabytes < 2**31 and not rest
        else None,
        status=_STATUSES[settings.send_enabled, settings.receive_enabled],
        authorization_rules=azure_settings.rule_names(settings),
    )


def settings_with(
    definition: QueueDefinition,
    details: QueueDetails,
    dead_letter_queue: str | None,
    forward_to: str | None,
) -> Settings:
    """The last two are the queues' own names for those in `details`."""
    settings = replace(
        Settings().with_definition(definition),
        forward_dead_letters_to=dead_letter_queue,
        forward_to=forward_to,
        auto_delete_ms=milliseconds(details.auto_delete_on_idle or 0) or None,
    )
    if details.tags or details.sqs != SqsAttributes():
        settings = _with_sqs(settings, details)
    if (given := details.servicebus) != ServiceBusSettings():
        kept = azure_settings.AzureSettings(
            version=1,
            batched=given.enable_batched_operations,
            partitioned=given.enable_partitioning,
            express=given.enable_express,
            metadata=legal("user_metadata", given.user_metadata),
        )
        stored = settings.protocol_data | {azure_settings.PROTOCOL: msgspec.json.encode(kept)}
        size = settings.max_bytes or (given.max_size_in_megabytes or 0) * MIB or None
        settings = replace(settings, protocol_data=stored, max_bytes=size)
    return settings


def _with_sqs(settings: Settings, details: QueueDetails) -> Settings:
    attributes = queue_attributes.to_text(details.sqs, settings.sessions)
    for name, value in (*attributes.items(), *details.tags.items()):
        legal(name, name + value)
    # The definition holds these two.
    attributes.pop("VisibilityTimeout", None)
    if attributes.pop("MessageRetentionPeriod", None) and settings.forward_dead_letters_to:
        settings = replace(settings, dead_letter_on_receive=True)
    return queue_data.with_data(settings, attributes=attributes, tags=details.tags)


def legal(name: str, value: str) -> str:
    """Both clouds' SDKs get these texts in XML."""
    if not text.is_legal(value):
        raise InvalidArgument(f"{name[:100]!r} has a character that XML does not allow")
    return value
