"""A message as rules read it, and as their actions change it."""

from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from queue_runtime._crypto.envelope import BoundIds, is_encrypted
from queue_runtime_broker.core.filters.router import Copy, Facts
from queue_runtime_broker.engine.aws.sns_data import as_filtered
from queue_runtime_broker.engine.content import Content
from queue_runtime_broker.times import ms_of, time_of

_FIELDS = {
    "MessageId": "message_id",
    "CorrelationId": "correlation_id",
    "ReplyTo": "reply_to",
    "Label": "subject",
    "SessionId": "session_id",
    "ContentType": "content_type",
}
_MILLISECOND = timedelta(milliseconds=1)
_LATEST_MS = ms_of(datetime.max.replace(tzinfo=UTC))


def facts_of(content: Content, size: int, sequence: int, now: int) -> Facts:
    """`sequence` is the number that the topic has given the message, or is about to."""
    system: dict[str, object] = {
        name: value
        for name, field in _FIELDS.items()
        if (value := getattr(content, field)) is not None
    }
    system |= content.system_properties
    system["Size"], system["EnqueuedTimeUtc"] = size, _time(now)
    system["SequenceNumber"] = system["EnqueuedSequenceNumber"] = sequence
    if content.ttl_ms is not None:
        system["TimeToLive"] = min(content.ttl_ms, _LATEST_MS) * _MILLISECOND
        system["ExpiresAtUtc"] = _time(now + content.ttl_ms)
    if content.scheduled_for:
        system["ScheduledEnqueueTimeUtc"] = _time(content.scheduled_for)
    body, attribute_types = as_filtered(content)
    return Facts(content.properties, body, system, attribute_types)


def changed_by(copy: Copy, content: Content) -> Content:
    changes: dict[str, Any] = {} if copy.properties is None else {"properties": copy.properties}
    others = dict(content.system_properties)
    for name, value in (copy.system or {}).items():
        if name in _FIELDS:
            # A change to an id that the body is bound to would make the copy fail to decrypt.
            if not (_FIELDS[name] in BoundIds._fields and is_encrypted(content.body)):
                changes[_FIELDS[name]] = value
        elif isinstance(value, timedelta):
            changes["ttl_ms"] = max(1, value // _MILLISECOND)
        elif isinstance(value, datetime):
            changes["scheduled_for"] = max(0, ms_of(value))
        else:
            others[name] = str(value)
    return replace(content, system_properties=others, rule=copy.rules[0], **changes)


def _time(ms: int) -> datetime:
    return time_of(min(ms, _LATEST_MS))
