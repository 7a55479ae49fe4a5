"""How a queue's name and definition are stored on SQS.

A setting that SQS has lives in its attribute. The others live in one tag, as `v=1 name=value …`.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.topics import split_subscription_path
from queue_runtime._protocols.sqs import limits
from queue_runtime._protocols.sqs.names import (
    FIFO_SUFFIX,
    MAX_QUEUE_NAME_LENGTH,
    QUEUE_NAME,
    digest,
    fifo_name,
)
from queue_runtime.errors import InvalidArgument, Unsupported

TAG = "queue-runtime"
DEAD_LETTERS_TAG = "v=1 role=dead-letters"
WHOLE_NAME_TAG = {"queue-runtime-name": "whole"}
"""On `orders.fifo` if it was created by that name, or a standard queue `orders` was deleted."""

LIMIT_TAG = "queue-runtime-max-receive-count"
"""Holds the redrive policy's own count while a migration has lifted it."""

SUBSCRIPTION_TAG = "queue-runtime-subscription"
"""On a subscription's own queue: `TOPIC/NAME`, with the name that the topic has on SNS."""

HIGH_THROUGHPUT = {"DeduplicationScope": "messageGroup", "FifoThroughputLimit": "perMessageGroupId"}
_DEFAULT_THROUGHPUT = {"DeduplicationScope": "queue", "FifoThroughputLimit": "perQueue"}
_KEY_ATTRIBUTES = ("KmsMasterKeyId", "KmsDataKeyReusePeriodSeconds")

_DEAD_LETTERS = "-dlq"
_LONGEST_STEM = MAX_QUEUE_NAME_LENGTH - len(_DEAD_LETTERS + FIFO_SUFFIX)
_TAGGED = ("ttl", "dead_letter_on_expiry", "duplicate_window", "max_message_bytes")


@dataclass(frozen=True, slots=True)
class Queue:
    """A queue as found on SQS."""

    definition: QueueDefinition
    url: str
    dead_letter_url: str | None = None
    wire_bytes: int = limits.MESSAGE_BYTES
    tag: str | None = None
    """None for a queue that someone else made."""
    described: bool = True
    """False if the credentials may not read its attributes, so `definition` is a guess."""
    whole_name: bool = False
    """Whether it has the `WHOLE_NAME_TAG`."""
    lifted_from: int | None = None
    """The count in its `LIMIT_TAG`."""
    attributes: Mapping[str, str] = field(default_factory=dict, compare=False)
    tags: Mapping[str, str] = field(default_factory=dict, compare=False)
    may_be_subscription: bool = False
    """Whether it has the `SUBSCRIPTION_TAG`, or the credentials may not read its tags."""

    @property
    def unlifted(self) -> QueueDefinition:
        """The definition, with the delivery limit that the queue's owner set."""
        if self.lifted_from and self.definition.max_delivery_count == limits.MAX_RECEIVE_COUNT:
            return replace(self.definition, max_delivery_count=self.lifted_from)
        return self.definition

    @property
    def fifo(self) -> bool:
        return self.definition.sessions

    def require_dead_letters(self) -> str:
        if self.dead_letter_url is None:
            raise Unsupported(
                f"queue {self.definition.name!r} has no dead-letter queue that these credentials "
                "can see: give it a redrive policy, or call update_queue"
            )
        return self.dead_letter_url


def plain_name(name: str) -> str:
    """A subscription's queue is `TOPIC--NAME`. A digest is added if that is unclear or illegal."""
    if (parts := split_subscription_path(name)) is None:
        return name
    topic, own = parts[0].removesuffix(FIFO_SUFFIX), parts[1]
    stem = f"{topic}--{own}"
    is_clear = stem.find("--") == stem.rfind("--") and not stem.endswith(_DEAD_LETTERS)
    if is_clear and QUEUE_NAME.fullmatch(stem) and len(stem) <= _LONGEST_STEM:
        return stem
    return f"{re.sub('[./]', '-', stem)[: _LONGEST_STEM - 13]}-{digest(topic, own)[:12]}"


def possible_names(name: str) -> list[str]:
    """The SQS names that `name` may stand for, the exact one first."""
    name = plain_name(name)
    if not QUEUE_NAME.fullmatch(name.removesuffix(FIFO_SUFFIX)):
        raise InvalidArgument(
            f"{name!r} is not an SQS queue name: use letters, digits, '_' and '-'"
        )
    names = [name] if name.endswith(FIFO_SUFFIX) else [name, name + FIFO_SUFFIX]
    if len(name) > MAX_QUEUE_NAME_LENGTH:
        raise InvalidArgument(f"{name!r} is over SQS's {MAX_QUEUE_NAME_LENGTH} characters")
    return [each for each in names if len(each) <= MAX_QUEUE_NAME_LENGTH]


def new_name(definition: QueueDefinition) -> str:
    name = possible_names(definition.name)[0]
    if name.endswith(FIFO_SUFFIX) and not definition.sessions:
        raise InvalidArgument(
            f"on SQS, only a session queue's name may end in {FIFO_SUFFIX}: {name!r}"
        )
    return fifo_name(name) if definition.sessions else name


def dead_letter_name(sqs_name: str) -> str:
    suffix = FIFO_SUFFIX if sqs_name.endswith(FIFO_SUFFIX) else ""
    return sqs_name.removesuffix(FIFO_SUFFIX) + _DEAD_LETTERS + suffix


def state_name(queue: str) -> str:
    """The queue's name in the `state` broker."""
    return "sqs/" + plain_name(queue).removesuffix(FIFO_SUFFIX)


def name_in(url: str) -> str:
    return url.rstrip("/").rpartition("/")[2]


def base_attributes(fifo: bool) -> dict[str, str]:
    return {
        "MessageRetentionPeriod": str(limits.RETENTION_SECONDS),
        "MaximumMessageSize": str(limits.MESSAGE_BYTES),
    } | ({"FifoQueue": "true"} if fifo else {})


def throughput_attributes(definition: QueueDefinition) -> dict[str, str]:
    """High-throughput mode finds a duplicate only within its session, and the contract in any."""
    if not definition.sessions:
        return {}
    detects = definition.duplicate_window == limits.DUPLICATE_WINDOW_SECONDS
    return _DEFAULT_THROUGHPUT if detects else HIGH_THROUGHPUT


def key_attributes(attributes: Mapping[str, str]) -> dict[str, str]:
    """Those that give a dead-letter queue the KMS key of a queue with `attributes`."""
    if not attributes.get("KmsMasterKeyId"):
        return {}
    return {name: attributes[name] for name in _KEY_ATTRIBUTES if name in attributes}


def lock_attributes(
    definition: QueueDefinition, dead_letter_arn: str, receive_count: int | None
) -> dict[str, str]:
    """An empty redrive policy removes the one that is there."""
    policy = {"deadLetterTargetArn": dead_letter_arn, "maxReceiveCount": receive_count}
    return {
        "VisibilityTimeout": str(math.ceil(definition.lock_duration)),
        "RedrivePolicy": "" if receive_count is None else json.dumps(policy),
    }


def tag_for(definition: QueueDefinition, receive_count: int | None) -> str:
    names = [*_TAGGED, "lock_duration"]
    if receive_count != definition.max_delivery_count:
        names.append("max_delivery_count")
    return settings_tag(definition, names)


def settings_tag(definition: object, names: Iterable[str]) -> str:
    return " ".join(["v=1", *(f"{name}={json.dumps(getattr(definition, name))}" for name in names)])


def lifted_from(tags: Mapping[str, str]) -> int | None:
    text = tags.get(LIMIT_TAG, "")
    return int(text) if text.isdecimal() and 0 < int(text) < limits.MAX_RECEIVE_COUNT else None


def redrive_policy(attributes: Mapping[str, str]) -> dict[str, Any]:
    policy: dict[str, Any] = json.loads(attributes.get("RedrivePolicy") or "{}")
    return policy


def definition_of(
    name: str, fifo: bool, attributes: Mapping[str, str], tag: str | None
) -> QueueDefinition:
    receive_count = redrive_policy(attributes).get("maxReceiveCount")
    visibility = int(attributes.get("VisibilityTimeout", 0)) or 30
    settings: dict[str, Any] = {
        "lock_duration": visibility,
        "max_delivery_count": None if receive_count is None else int(receive_count),
        "max_message_bytes": int(attributes.get("MaximumMessageSize", limits.MESSAGE_BYTES)),
    }
    try:
        if tag is not None and tag != DEAD_LETTERS_TAG:
            settings |= read_tag(tag, (*_TAGGED, "lock_duration", "max_delivery_count"))
        # The tag only adds the fraction: someone may have changed the attribute since.
        if math.ceil(settings["lock_duration"]) != visibility:
            settings["lock_duration"] = visibility
        return QueueDefinition(name, sessions=fifo, **settings)
    except (ValueError, TypeError, OverflowError, InvalidArgument) as error:
        raise unreadable_tag(f"queue {name!r}", error) from error


def unreadable_tag(entity: str, error: Exception) -> Unsupported:
    return Unsupported(
        f"the {TAG} tag of {entity} is damaged or from a newer release ({error}): "
        "upgrade, or remove the tag"
    )


def read_tag(tag: str, known: Iterable[str]) -> dict[str, Any]:
    fields = dict(each.split("=") for each in tag.split())
    if fields.get("v") != "1":
        raise ValueError("its version is not 1")
    return {name: json.loads(fields[name]) for name in known if name in fields}
