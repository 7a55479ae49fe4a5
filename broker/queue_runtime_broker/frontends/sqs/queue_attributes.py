"""Queue attributes: checking them, and translating them to and from a queue's settings."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from queue_runtime._protocols.sqs import limits, text
from queue_runtime_broker.core.commands import Summary
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.aws.queue_data import data_of, with_data
from queue_runtime_broker.engine.names import sqs_name
from queue_runtime_broker.frontends.aws.errors import echo
from queue_runtime_broker.frontends.aws.policies import MAX_DEPTH, parsed_policy
from queue_runtime_broker.frontends.sqs import errors, names

T = TypeVar("T")

_DEFAULT_RETENTION = 345_600
_LONGEST_TEXT = 20_480

_RANGES = {
    "DelaySeconds": (0, limits.LONGEST_DELAY_SECONDS),
    "KmsDataKeyReusePeriodSeconds": (60, 86_400),
    "MaximumMessageSize": (1_024, limits.MESSAGE_BYTES),
    "MessageRetentionPeriod": (60, limits.RETENTION_SECONDS),
    "ReceiveMessageWaitTimeSeconds": (0, limits.LONGEST_POLL_SECONDS),
    "VisibilityTimeout": (0, limits.LONGEST_LOCK_SECONDS),
}
_CHOICES = {
    "ContentBasedDeduplication": ("true", "false"),
    "DeduplicationScope": ("queue", "messageGroup"),
    "FifoQueue": ("true", "false"),
    "FifoThroughputLimit": ("perQueue", "perMessageGroupId"),
    "SqsManagedSseEnabled": ("true", "false"),
}
_REMOVABLE = ("KmsMasterKeyId", "Policy", "RedriveAllowPolicy", "RedrivePolicy")
_FIFO_DEFAULTS = {
    "FifoQueue": "true",
    "ContentBasedDeduplication": "false",
    "DeduplicationScope": "queue",
    "FifoThroughputLimit": "perQueue",
}
_READ_ONLY = (
    "ApproximateNumberOfMessages",
    "ApproximateNumberOfMessagesNotVisible",
    "ApproximateNumberOfMessagesDelayed",
    "CreatedTimestamp",
    "LastModifiedTimestamp",
)
NAMES = frozenset({*_RANGES, *_CHOICES, *_REMOVABLE, *_READ_ONLY, "QueueArn"})


class RedrivePolicy(Struct, rename="camel", forbid_unknown_fields=True):
    dead_letter_target_arn: str
    max_receive_count: Annotated[int, Meta(ge=1, le=1_000)]


class RedriveAllowPolicy(Struct, rename="camel", forbid_unknown_fields=True):
    redrive_permission: Literal["allowAll", "denyAll", "byQueue"]
    source_queue_arns: Annotated[list[str], Meta(max_length=10)] | None = None

    def __post_init__(self) -> None:
        if (self.redrive_permission == "byQueue") != bool(self.source_queue_arns):
            raise ValueError("sourceQueueArns goes with byQueue, and with nothing else")


def new_settings(fifo: bool) -> Settings:
    """A queue as AWS makes it: no limit on deliveries, and expiry deletes."""
    return Settings(
        sessions=fifo,
        max_delivery_count=None,
        ttl_ms=_DEFAULT_RETENTION * 1000,
        dead_letter_on_expiry=False,
    )


def check_name(name: str, fifo: bool) -> None:
    if name not in NAMES or (name in _FIFO_DEFAULTS and not fifo):
        raise errors.unknown_attribute(name)


def checked(attributes: Mapping[str, str], fifo: bool) -> dict[str, str]:
    """The attributes as they will read back. An empty value removes one."""
    result = {}
    for name, value in attributes.items():
        check_name(name, fifo)
        result[name] = _checked_value(name, value)
    if result.get("FifoQueue") == "false":
        raise errors.invalid_attribute("FifoQueue", "Modifying queue type is not supported.")
    if result.get("KmsMasterKeyId") and result.get("SqsManagedSseEnabled") == "true":
        reason = "You can use one type of server-side encryption (SSE) at one time."
        raise errors.invalid_attribute("SqsManagedSseEnabled", reason)
    return result


def _checked_value(name: str, value: str) -> str:
    if name in _RANGES:
        least, most = _RANGES[name]
        if not re.fullmatch("[0-9]{1,9}", value) or not least <= int(value) <= most:
            raise errors.invalid_attribute(name, f"Must be an integer from {least} to {most}.")
        return str(int(value))
    if name in _CHOICES:
        choice = value.lower() if "true" in _CHOICES[name] else value
        if choice not in _CHOICES[name]:
            raise errors.invalid_attribute(name, f"Must be {' or '.join(_CHOICES[name])}.")
        return choice
    if name not in _REMOVABLE:
        raise errors.unknown_attribute(name)
    if len(value) > _LONGEST_TEXT or not text.is_legal(value):
        raise errors.invalid_attribute(name, f"Must be at most {_LONGEST_TEXT} valid characters.")
    if value and name == "Policy":
        policy_document(value)
    elif value and name == "RedrivePolicy":
        redrive_policy(value)
    elif value and name == "RedriveAllowPolicy":
        _parsed(name, value, RedriveAllowPolicy)
    return value


def policy_document(value: str) -> dict[str, Any]:
    if (policy := parsed_policy(value)) is None:
        reason = f"Must be a JSON object. It may be {MAX_DEPTH} levels deep."
        raise errors.invalid_attribute("Policy", reason)
    return policy


def redrive_policy(value: str) -> RedrivePolicy:
    return _parsed("RedrivePolicy", value, RedrivePolicy)


def _parsed(name: str, value: str, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(value, type=shape, strict=False)
    except msgspec.DecodeError as error:
        raise errors.invalid_value(name, value, f"{echo(error)}.") from None


def accepts_dead_letters(target: Settings, source: str) -> bool:
    stored = data_of(target).attributes.get("RedriveAllowPolicy")
    if stored is None:
        return True
    policy = _parsed("RedriveAllowPolicy", stored, RedriveAllowPolicy)
    listed = map(names.in_arn, policy.source_queue_arns or ())
    return policy.redrive_permission == "allowAll" or source in listed


def applied(settings: Settings, attributes: Mapping[str, str], target: str | None) -> Settings:
    """`settings` with checked attributes. `target` is the other queue that `RedrivePolicy` names.

    A policy that names the queue itself would put each dead letter back where it was, so it is
    kept as text and sets no limit on deliveries.
    """
    kept = dict(data_of(settings).attributes)
    for name, value in attributes.items():
        if name == "VisibilityTimeout":
            settings = replace(settings, lock_ms=int(value) * 1000)
        elif name == "MessageRetentionPeriod":
            settings = replace(settings, ttl_ms=int(value) * 1000)
        elif name == "MaximumMessageSize":
            settings = replace(settings, max_message_bytes=int(value))
        elif name == "RedrivePolicy":
            settings = _with_redrive(settings, value, target)
            kept.pop(name, None)
            if value and target is None:
                kept[name] = msgspec.json.encode(redrive_policy(value)).decode()
        elif not value:
            kept.pop(name, None)
        elif name != "FifoQueue":
            kept[name] = value
    # Each kind of encryption turns the other off.
    if attributes.get("KmsMasterKeyId"):
        kept["SqsManagedSseEnabled"] = "false"
    elif attributes.get("SqsManagedSseEnabled") == "true":
        kept.pop("KmsMasterKeyId", None)
    if "FifoThroughputLimit" in attributes or "DeduplicationScope" in attributes:
        _check_throughput(kept)
    return with_data(settings, attributes=kept)


def _check_throughput(attributes: Mapping[str, str]) -> None:
    per_group = attributes.get("FifoThroughputLimit") == "perMessageGroupId"
    if per_group and attributes.get("DeduplicationScope") != "messageGroup":
        reason = "perMessageGroupId needs the DeduplicationScope messageGroup."
        raise errors.invalid_attribute("FifoThroughputLimit", reason)


def is_own_dead_letter_queue(settings: Settings) -> bool:
    return not settings.forward_dead_letters_to and "RedrivePolicy" in data_of(settings).attributes


def _with_redrive(settings: Settings, policy: str, target: str | None) -> Settings:
    if not policy and settings.forward_dead_letters_to is None:
        return settings  # Any limit on deliveries was set by other means.
    return replace(
        settings,
        max_delivery_count=redrive_policy(policy).max_receive_count if target else None,
        forward_dead_letters_to=target,
        dead_letter_on_receive=bool(target),
    )


def configured(settings: Settings, arn_prefix: str) -> dict[str, str]:
    """The attributes that can be set, as they stand."""
    retention = math.ceil(settings.ttl_ms / 1000) if settings.ttl_ms else limits.RETENTION_SECONDS
    attributes = {
        "VisibilityTimeout": str(math.ceil(settings.lock_ms / 1000)),
        "MaximumMessageSize": str(max_message_size(settings)),
        "MessageRetentionPeriod": str(retention),
        "DelaySeconds": "0",
        "ReceiveMessageWaitTimeSeconds": "0",
        "SqsManagedSseEnabled": "true",
        **(_FIFO_DEFAULTS if settings.sessions else {}),
        **data_of(settings).attributes,
    }
    if "KmsMasterKeyId" in attributes:
        attributes.setdefault("KmsDataKeyReusePeriodSeconds", "300")
    if settings.forward_dead_letters_to and settings.max_delivery_count:
        arn = arn_prefix + sqs_name(settings.forward_dead_letters_to, settings.sessions)
        policy = {"deadLetterTargetArn": arn, "maxReceiveCount": settings.max_delivery_count}
        attributes["RedrivePolicy"] = msgspec.json.encode(policy).decode()
    return attributes


def max_message_size(settings: Settings) -> int:
    return min(settings.max_message_bytes, limits.MESSAGE_BYTES)


def statistics(summary: Summary) -> dict[str, str]:
    values = (
        summary.active,
        summary.locked + summary.deferred,
        summary.scheduled,
        summary.created_at // 1000,
        summary.updated_at // 1000,
    )
    return dict(zip(_READ_ONLY, map(str, values), strict=True))
