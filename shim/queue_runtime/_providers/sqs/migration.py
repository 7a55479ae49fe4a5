"""SQS as the source or the target of a migration."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import Literal

from msgspec import structs

from queue_runtime._model.arguments import Relay, Request
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._model.topics import PolicyFilter, Rule
from queue_runtime._protocols.sqs import envelope, limits, protocol_data
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX, MAX_QUEUE_NAME_LENGTH, fifo_name
from queue_runtime._providers.migration import (
    IGNORE_REPEATS,
    USE_STATE,
    Caveat,
    CloudTraits,
    NoSurvey,
    PlainMessage,
    QueueReader,
)
from queue_runtime._providers.sqs import (
    capabilities,
    layout,
    queue_details,
    rule_tags,
    sending,
    topic_catalog,
    topic_details,
)
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.arrivals import Arrival
from queue_runtime._providers.sqs.catalog import Catalog
from queue_runtime._providers.sqs.polling import Poller
from queue_runtime._providers.sqs.queue_reader import SqsQueueReader


def _specimen() -> ReceivedMessage:
    """The names of its attributes are what a plan quotes."""
    attributes = {
        "of-type-String": {"DataType": "String", "StringValue": "text"},
        "of-type-Number": {"DataType": "Number", "StringValue": "1.5"},
        "of-type-Binary": {"DataType": "Binary", "BinaryValue": b"\0"},
        "with-a-type-label": {"DataType": "String.label", "StringValue": "text"},
        "a-Number-like-19.90": {"DataType": "Number", "StringValue": "19.90"},
    }
    system = {
        "SentTimestamp": "0",
        "ApproximateReceiveCount": "1",
        "MessageGroupId": "group",
        "AWSTraceHeader": "Root=1",
    }
    raw = {"MessageId": "id", "ReceiptHandle": "", "Body": "text", "Attributes": system}
    arrival = Arrival(raw | {"MessageAttributes": attributes}, 0, 0)
    return arrival.whole(QueueDefinition("specimen"), dead=False)


class _SqsTraits(CloudTraits):
    credential_selects_account = True
    has_sessions_only_on_session_queues = True
    # Even with `state`, a peek takes messages out of SQS.
    no_survey = NoSurvey(
        "SQS cannot show a message without receiving it",
        "SQS hides each for up to 15 minutes at a time: use --follow, or --wait 15m",
        _specimen,
    )
    has_actions = False
    schedules_publishes = False
    sessions_need_fifo_topic = True

    def allowed_topic_name(self, name: str, prefix: str) -> str:
        stem = re.sub(r"[./]", "-", name.removesuffix(FIFO_SUFFIX))
        stem = stem[: topic_catalog.MAX_NAME_LENGTH - len(prefix + FIFO_SUFFIX)]
        return fifo_name(stem) if name.endswith(FIFO_SUFFIX) else stem

    def nearest_of_kind(
        self,
        kind: Literal["topic", "subscription"],
        source: QueueDefinition,
        queue: QueueDefinition,
    ) -> QueueDefinition:
        if kind == "topic" and source.duplicate_window:
            return replace(queue, duplicate_window=limits.DUPLICATE_WINDOW_SECONDS)
        return replace(queue, duplicate_window=None)

    def held_topic_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> QueueDetails:
        return topic_details.held(definition, details)

    def held_subscription_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> QueueDetails:
        return QueueDetails()

    def held_rules(self, rules: Sequence[Rule]) -> Sequence[Rule]:
        rule_tags.tags_for(rules, rule_tags.policy_for(rules))
        return rules

    def rules_shown(self, rules: Sequence[Rule]) -> Sequence[Rule]:
        return rule_tags.rules_in({}, rule_tags.policy_for(rules))

    def rule_caveat(self, rules: Sequence[Rule]) -> Caveat | None:
        if all(isinstance(rule.filter, bool | PolicyFilter) for rule in rules):
            return None
        text = (
            "its rules become an SNS filter policy, where the case of a property's name counts, "
            "and a value of an unexpected type makes no dead letter"
        )
        return Caveat("rules", text, "let publishers spell each property as the rule does")

    def allowed_name(self, name: str, sessions: bool, prefix: str) -> str:
        suffix = FIFO_SUFFIX if sessions else ""
        room = MAX_QUEUE_NAME_LENGTH - len(layout.dead_letter_name(prefix + suffix))
        stem = re.sub(r"[./]", "-", name.removesuffix(suffix))[:room]
        return stem + (suffix if name.endswith(suffix) else "")

    def canonical_name(self, name: str, sessions: bool, exists: bool) -> str:
        return fifo_name(name)

    def held_details(self, definition: QueueDefinition, details: QueueDetails) -> QueueDetails:
        return queue_details.held(definition, details)


class DirectTraits(_SqsTraits):
    label = capabilities.DIRECT.provider
    sdk = "boto3"
    keeps_order = False
    longest_delay_seconds = limits.LONGEST_DELAY_SECONDS

    def __init__(self, api: Api, catalog: Catalog, poller: Poller) -> None:
        self._api = api
        self._catalog = catalog
        self._poller = poller

    async def open_reader(self, queue: str) -> QueueReader:
        return await SqsQueueReader.open(self._api, self._catalog, self._poller, queue)

    async def has_dead_letters(
        self, definition: QueueDefinition, details: QueueDetails, existing: str | None
    ) -> bool:
        if existing is None:
            is_plain = queue_details.is_plain(definition, details)
            return not is_plain or details.dead_letter_queue is not None
        queue = await self._catalog.get(existing)
        return queue.dead_letter_url not in (None, queue.url)

    def read_back_definition(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> QueueDefinition:
        if details.sns.plain:
            return definition
        count = definition.max_delivery_count
        count = count if count and count <= limits.MAX_RECEIVE_COUNT else None
        attributes = layout.lock_attributes(definition, "", count)
        attributes |= queue_details.attributes_for(definition, details)
        plain = layout.definition_of(definition.name, definition.sessions, attributes, None)
        retention = details.sqs.message_retention_period
        return replace(plain, ttl=retention, dead_letter_on_expiry=False)

    def read_back(
        self, message: Message, relay: Relay, definition: QueueDefinition, details: QueueDetails
    ) -> PlainMessage:
        # A delay is no reason to refuse: a migration waits until it can send the message.
        message = copy.copy(message)
        message.scheduled_for = None
        queue = layout.Queue(definition, url="", dead_letter_url="")
        if retention := details.sqs.message_retention_period:
            queue = replace(queue, wire_bytes=definition.max_message_bytes)
        entry = sending.prepare(queue, message, (Request("", 0), 0), relay, now=0).entry
        attributes = entry["MessageAttributes"]
        plain = envelope.unpack_plain(entry["MessageBody"], attributes)
        plain.session_id = entry.get("MessageGroupId")
        plain.ttl = retention if retention and retention <= (message.ttl or inf) else None
        trace = entry.get("MessageSystemAttributes", {}).get("AWSTraceHeader", {})
        data = protocol_data.MessageData(
            version=1,
            attributes=protocol_data.attributes_from(attributes),
            trace_header=trace.get("StringValue"),
        )
        return PlainMessage(plain, {protocol_data.PROTOCOL: protocol_data.packed(data)})

    def caveats(self, definition: QueueDefinition) -> Iterator[Caveat]:
        if definition.sessions:
            text = "SQS drops a repeat only if an interrupted run is resumed within 5 minutes"
        else:
            text = "a standard SQS queue drops no repeats, so a crash can leave second copies"
        yield Caveat("repeats", text, f"{IGNORE_REPEATS}, or {USE_STATE}")
        text = (
            "SQS gives each message a new MessageId, MessageDeduplicationId and SenderId; "
            "this library shows the old id, and boto3 finds it in the attribute `queue-runtime`"
        )
        yield Caveat("ids", text, "let programs tell messages apart by their content")


class BrokerBackedTraits(_SqsTraits):
    label = capabilities.BROKER_BACKED.provider
    why_limit_is_fixed = "with `state`, that would take away the queue's redrive policy"
    hides_messages = Caveat(
        "state broker",
        "moved messages go into the state broker, where boto3 will not see any of them",
        "give every consumer this library and the same `state`, or leave out --to-state",
    )

    def held_details(self, definition: QueueDefinition, details: QueueDetails) -> QueueDetails:
        """The state broker keeps the dead letters, and reads the definition from the tag."""
        sqs = structs.replace(details.sqs, message_retention_period=None)
        return super().held_details(definition, QueueDetails(tags=details.tags, sqs=sqs))

    def state_queue(self, queue: str) -> str:
        return layout.state_name(queue)
