"""A topic's attributes: which can be set, to what, and how they read back."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from queue_runtime._protocols.sqs import text
from queue_runtime._protocols.sqs.limits import MESSAGE_BYTES
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.aws.sns_data import topic_data, with_topic_data
from queue_runtime_broker.frontends.aws.errors import echo
from queue_runtime_broker.frontends.aws.policies import MAX_DEPTH, parsed_policy
from queue_runtime_broker.frontends.sns import errors

DEFAULT_MESSAGE_BYTES = 256 * 1024
POLICY_ACTIONS = (
    "GetTopicAttributes",
    "SetTopicAttributes",
    "AddPermission",
    "RemovePermission",
    "DeleteTopic",
    "Subscribe",
    "ListSubscriptionsByTopic",
    "Publish",
)

_SMALLEST_LIMIT = 1024
_MAX_VALUE_BYTES = 30 * 1024
_FEEDBACK = re.compile(
    "(HTTP|SQS|Lambda|Firehose|Application)"
    "(SuccessFeedbackRoleArn|SuccessFeedbackSampleRate|FailureFeedbackRoleArn)"
)
_CHOICES = {
    "SignatureVersion": ("1", "2"),
    "TracingConfig": ("PassThrough", "Active"),
    "FifoThroughputScope": ("Topic", "MessageGroup"),
}
_DOCUMENTS = ("Policy", "DeliveryPolicy", "ArchivePolicy")
FIFO_ONLY = ("ContentBasedDeduplication", "FifoThroughputScope", "ArchivePolicy")
_NAMES = {
    *_CHOICES,
    *_DOCUMENTS,
    *FIFO_ONLY,
    "DisplayName",
    "KmsMasterKeyId",
    "MaximumMessageSize",
}
_DEFAULT_DELIVERY: dict[str, Any] = {
    "defaultHealthyRetryPolicy": {
        "minDelayTarget": 20,
        "maxDelayTarget": 20,
        "numRetries": 3,
        "numMaxDelayRetries": 0,
        "numNoDelayRetries": 0,
        "numMinDelayRetries": 0,
        "backoffFunction": "linear",
    },
    "disableSubscriptionOverrides": False,
    "defaultRequestPolicy": {"headerContentType": "text/plain; charset=UTF-8"},
}


def new_settings() -> Settings:
    return Settings(max_message_bytes=DEFAULT_MESSAGE_BYTES)


def checked(name: str, value: str, fifo: bool) -> str:
    """The value as it reads back. An empty one restores the default."""
    if not (name in _NAMES or _FEEDBACK.fullmatch(name)) or (name in FIFO_ONLY and not fifo):
        raise errors.invalid("AttributeName")
    if not value:
        return value
    check_text(name, value)
    if name == "ContentBasedDeduplication":
        return boolean(name, value)
    if name in _DOCUMENTS:
        document(name, value)
    elif name in _CHOICES and value not in _CHOICES[name]:
        choices = " or ".join(_CHOICES[name])
        raise errors.invalid(f"{name}: Invalid value [{echo(value)}]. Must be {choices}.")
    elif name == "MaximumMessageSize":
        _check_range(name, value, _SMALLEST_LIMIT, MESSAGE_BYTES)
    elif name.endswith("SampleRate"):
        _check_range(name, value, 0, 100)
    return value


def check_text(name: str, value: str) -> None:
    if not text.is_legal(value):
        raise errors.invalid(f"{name}: Valid unicode characters are {text.ALLOWED}")
    # The filter's parser has a limit of its own.
    if name != "FilterPolicy" and len(value.encode()) > _MAX_VALUE_BYTES:
        raise errors.invalid(f"{name}: Must be at most {_MAX_VALUE_BYTES} bytes long.")


def boolean(name: str, value: str) -> str:
    if value.lower() not in ("true", "false"):
        raise errors.invalid(f"{name}: Invalid value [{echo(value)}]. Must be true or false.")
    return value.lower()


def document(name: str, value: str) -> dict[str, Any]:
    if (policy := parsed_policy(value)) is None:
        reason = f"It must be an object, at most {MAX_DEPTH} levels deep."
        raise errors.invalid(f"{name}: failed to parse JSON. {reason}")
    return policy


def _check_range(name: str, value: str, least: int, most: int) -> None:
    if not (re.fullmatch("[0-9]{1,9}", value) and least <= int(value) <= most):
        raise errors.invalid(f"{name}: Must be an integer from {least} to {most}.")


def applied(settings: Settings, given: Mapping[str, str]) -> Settings:
    if (limit := given.get("MaximumMessageSize")) is not None:
        settings = replace(settings, max_message_bytes=int(limit or DEFAULT_MESSAGE_BYTES))
    merged = {**topic_data(settings).attributes, **given}
    return with_topic_data(settings, attributes={k: v for k, v in merged.items() if v})


def max_message_size(settings: Settings) -> int:
    return min(settings.max_message_bytes, MESSAGE_BYTES)


def configured(settings: Settings, arn: str, fifo: bool) -> dict[str, str]:
    """Every attribute but the counts."""
    owner, stored = arn.split(":")[4], topic_data(settings).attributes
    shown = {"TopicArn": arn, "Owner": owner, "DisplayName": ""}
    shown["Policy"] = _default_policy(arn, owner)
    shown["EffectiveDeliveryPolicy"] = _effective_delivery(stored.get("DeliveryPolicy", "{}"))
    if fifo:
        shown |= {"FifoTopic": "true", "ContentBasedDeduplication": "false"}
    shown |= stored
    # Another protocol can change the limit too.
    if "MaximumMessageSize" in stored or max_message_size(settings) != DEFAULT_MESSAGE_BYTES:
        shown["MaximumMessageSize"] = str(max_message_size(settings))
    return shown


def _default_policy(arn: str, owner: str) -> str:
    statement = {
        "Sid": "__default_statement_ID",
        "Effect": "Allow",
        "Principal": {"AWS": "*"},
        "Action": [f"SNS:{action}" for action in POLICY_ACTIONS],
        "Resource": arn,
        "Condition": {"StringEquals": {"AWS:SourceOwner": owner}},
    }
    policy = {"Version": "2008-10-17", "Id": "__default_policy_ID", "Statement": [statement]}
    return msgspec.json.encode(policy).decode()


def _effective_delivery(policy: str) -> str:
    merged = _merged({"http": _DEFAULT_DELIVERY}, document("DeliveryPolicy", policy))
    return msgspec.json.encode(merged).decode()


def _merged(default: object, given: object) -> object:
    if not (isinstance(default, dict) and isinstance(given, dict)):
        return given
    return default | {name: _merged(default.get(name), value) for name, value in given.items()}
