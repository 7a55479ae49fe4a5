"""Publish and PublishBatch."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from queue_runtime._protocols.sqs.limits import BATCH_ENTRIES, DUPLICATE_WINDOW_SECONDS
from queue_runtime._protocols.sqs.names import FIFO_ID
from queue_runtime_broker.core.commands import NewMessage, Send
from queue_runtime_broker.engine.aws import sqs_messages
from queue_runtime_broker.engine.aws.sns_data import PublishData, topic_data, with_publish_data
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.frontends.aws.errors import AwsError, echo
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sns import errors, shapes
from queue_runtime_broker.frontends.sns.request import SnsRequest, Topic
from queue_runtime_broker.frontends.sns.topic_attributes import max_message_size
from queue_runtime_broker.frontends.sqs import message_attributes
from queue_runtime_broker.frontends.sqs.batches import ENTRY_ID

_SUBJECT = re.compile(r"[^\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]{1,99}")


async def publish(request: SnsRequest, params: shapes.Publish) -> Reply:
    if params.phone_number:
        raise errors.invalid("PhoneNumber Reason: This broker publishes only to topics, not by SMS")
    if not (params.topic_arn or params.target_arn):
        raise errors.invalid("TopicArn or TargetArn Reason: no value for required parameter")
    parameter = "TopicArn" if params.topic_arn else "TargetArn"
    topic = await request.topic_at(params.topic_arn or params.target_arn, Right.SEND, parameter)
    if _size(params) > max_message_size(topic.settings):
        raise errors.invalid("Message too long")
    (reply,) = await _publish(request, topic, [params])
    return reply


async def publish_batch(request: SnsRequest, params: shapes.PublishBatch) -> Reply:
    """One invalid entry fails the whole call, as on AWS."""
    topic = await request.topic_at(params.topic_arn, Right.SEND)
    entries = params.entries
    _check_ids([entry.id for entry in entries])
    if sum(map(_size, entries)) > max_message_size(topic.settings):
        raise batch_too_long()
    pairs = zip(entries, await _publish(request, topic, entries), strict=True)
    return {"Successful": [{"Id": entry.id, **reply} for entry, reply in pairs], "Failed": []}


def batch_too_long() -> AwsError:
    message = "The length of all the messages put together is more than the limit."
    return AwsError("BatchRequestTooLong", message)


def _check_ids(ids: Sequence[str]) -> None:
    if not ids:
        raise AwsError("EmptyBatchRequest", "The batch request doesn't contain any entries.")
    if len(ids) > BATCH_ENTRIES:
        message = "The batch request contains more entries than permissible."
        raise AwsError("TooManyEntriesInBatchRequest", message)
    for each in ids:
        if not ENTRY_ID.fullmatch(each):
            message = "The Id of a batch entry must be 1 to 80 letters, digits, '-' or '_'"
            raise AwsError("InvalidBatchEntryId", f"{message}: {echo(each)}")
    if len(set(ids)) < len(ids):
        message = "Two or more batch entries in the request have the same Id."
        raise AwsError("BatchEntryIdsNotDistinct", message)


def _size(entry: shapes.Entry) -> int:
    return len(entry.message.encode()) + sqs_messages.size_of(entry.message_attributes)


async def _publish(
    request: SnsRequest, topic: Topic, entries: Sequence[shapes.Entry]
) -> list[Reply]:
    messages = [_prepared(request, topic, entry) for entry in entries]
    replies = []
    for message, accepted in zip(messages, await topic.handle.run(Send(messages)), strict=True):
        reply = {"MessageId": message.message_id}
        if accepted.duplicate:
            stored = request.engine.stored_messages(await topic.handle.stream_id())
            reply["MessageId"] = await stored.message_id(accepted.sequence) or message.message_id
        if topic.fifo:
            reply["SequenceNumber"] = sqs_messages.sequence_number(accepted.sequence)
        replies.append(reply)
    return replies


def _prepared(request: SnsRequest, topic: Topic, entry: shapes.Entry) -> NewMessage:
    body, sqs_message = _bodies(entry)
    if entry.subject is not None and not _SUBJECT.fullmatch(entry.subject):
        raise errors.invalid("Subject")
    for name, attribute in entry.message_attributes.items():
        _check_attribute(name, attribute)
    if entry.message_group_id is not None:
        _check_token("MessageGroupId", entry.message_group_id)
    deduplication_id, keys = _deduplication_id(topic, entry), []
    if deduplication_id is not None:
        scope = topic_data(topic.settings).attributes.get("FifoThroughputScope")
        group = entry.message_group_id if scope == "MessageGroup" else ""
        # Neither id can hold a space.
        keys.append((f"sns {group} {deduplication_id}", DUPLICATE_WINDOW_SECONDS * 1000))
    spellings = message_attributes.spellings(entry.message_attributes)
    data = PublishData(
        1,
        message_attributes.as_stored(entry.message_attributes),
        deduplication_id,
        sqs_message,
        message_attributes.trace_header_of(
            request.http_request.headers if request.http_request is not None else {}
        ),
        spellings,
    )
    content = Content(
        body.encode(),
        request.service.ids.next(),
        request.engine.now(),
        entry.message_group_id,
        subject=entry.subject,
    )
    return encode_content(
        with_publish_data(content, data),
        size=_size(entry),
        duplicate_keys=keys,
        detect_duplicates=False,
    )


def _bodies(entry: shapes.Entry) -> tuple[str, str | None]:
    """The message, and the one for SQS queues if that differs."""
    if not entry.message:
        raise errors.invalid("Empty message")
    # Broken Unicode in a request is read as this character.
    if "\uffff" in entry.message:
        raise errors.invalid("Message Reason: It must be valid UTF-8, without U+FFFF")
    if not entry.message_structure:
        return entry.message, None
    if entry.message_structure != "json":
        raise errors.invalid("MessageStructure Reason: The only valid value is json")
    try:
        by_protocol = msgspec.json.decode(entry.message, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise errors.invalid("Message Structure - JSON message body failed to parse") from None
    default, for_sqs = by_protocol.get("default"), by_protocol.get("sqs")
    if not isinstance(default, str):
        raise errors.invalid("Message Structure - No default entry in JSON message body")
    if "" in (default, for_sqs):
        raise errors.invalid("Empty message")
    return default, for_sqs if isinstance(for_sqs, str) else None


def _check_attribute(name: str, attribute: sqs_messages.AttributeValue) -> None:
    """The rules are those of SQS, with other codes and some other words."""
    kind = attribute.data_type.partition(".")[0]
    if not attribute.data_type:
        raise AwsError(
            "ValidationError",
            f"1 validation error detected: Value null at 'messageAttributes.{echo(name)}.member."
            "dataType' failed to satisfy constraint: Member must not be null",
        )
    if not sqs_messages.value_bytes(attribute):
        raise _bad_attribute(
            f"The message attribute '{echo(name)}' must contain non-empty message attribute "
            f"value for message attribute type '{echo(kind)}'."
        )
    if kind == "Number" and not message_attributes.is_number(attribute.string_value or ""):
        raise _bad_attribute(f"Could not cast message attribute '{echo(name)}' value to number.")
    try:
        message_attributes.check({name: attribute})
    except AwsError as error:
        raise _bad_attribute(error.message) from None


def _bad_attribute(message: str) -> AwsError:
    return AwsError("ParameterValueInvalid", message)


def _check_token(parameter: str, value: str) -> None:
    if not FIFO_ID.fullmatch(value):
        reason = "can only include alphanumeric and punctuation characters. 1 to 128 in length."
        raise errors.invalid(f"{parameter} Reason: {parameter} {reason}")


def _deduplication_id(topic: Topic, entry: shapes.Entry) -> str | None:
    given = entry.message_deduplication_id
    if not topic.fifo:
        if given is not None:
            raise errors.invalid(
                "MessageDeduplicationId Reason: The request includes MessageDeduplicationId "
                "parameter that is not valid for this topic type"
            )
        return None
    if entry.message_group_id is None:
        raise errors.invalid("The MessageGroupId parameter is required for FIFO topics")
    if given is not None:
        _check_token("MessageDeduplicationId", given)
        return given
    if topic_data(topic.settings).attributes.get("ContentBasedDeduplication") != "true":
        raise errors.invalid(
            "The topic should either have ContentBasedDeduplication enabled "
            "or MessageDeduplicationId provided explicitly"
        )
    return hashlib.sha256(entry.message.encode()).hexdigest()
