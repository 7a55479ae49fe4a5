"""Service Bus as the source or the target of a migration."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from msgspec import structs

from queue_runtime._model.arguments import Relay
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.filters import translation
from queue_runtime._model.limits import DEFAULT_MESSAGE_BYTES
from queue_runtime._model.messages import Message
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._model.topics import DEFAULT_RULE_NAME, PolicyFilter, Rule
from queue_runtime._protocols.amqp.message import decode_message
from queue_runtime._protocols.sqs.names import fifo_name
from queue_runtime._providers.migration import IGNORE_REPEATS, Caveat, CloudTraits, PlainMessage
from queue_runtime._providers.servicebus import (
    envelope,
    protocol_data,
    queue_details,
    sending,
)
from queue_runtime._providers.servicebus import rules as conversion


class ServiceBusTraits(CloudTraits):
    label = "Service Bus"
    sdk = "Azure's SDK"
    receives_to_place = True
    session_wait_seconds = 0.2

    shows_forwarded = False
    has_sns = False
    sends_to_subscriptions = False

    def allowed_subscription_name(self, name: str) -> str:
        return conversion.nearest_name(name)

    def nearest_of_kind(
        self,
        kind: Literal["topic", "subscription"],
        source: QueueDefinition,
        queue: QueueDefinition,
    ) -> QueueDefinition:
        if kind == "topic":
            return queue
        # A subscription has no limit of its own, and reads back with the default.
        size = DEFAULT_MESSAGE_BYTES
        return replace(queue, duplicate_window=None, max_bytes=None, max_message_bytes=size)

    def held_topic_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> QueueDetails:
        return queue_details.held(details)

    def held_subscription_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> QueueDetails:
        held = queue_details.held(details)
        unset = {
            "enable_partitioning": False,
            "enable_express": False,
            "max_size_in_megabytes": None,
        }
        return structs.replace(
            held,
            servicebus=structs.replace(held.servicebus, **unset),
            dead_letter_on_rule_error=details.dead_letter_on_rule_error,
        )

    def held_rules(self, rules: Sequence[Rule]) -> Sequence[Rule]:
        held = [translation.as_sql(rule) for rule in rules]
        held = [
            each
            if each.name == DEFAULT_RULE_NAME
            else replace(each, name=conversion.nearest_name(each.name))
            for each in held
        ]
        for rule in held:
            conversion.settings_for(rule)
        return held

    def rule_caveat(self, rules: Sequence[Rule]) -> Caveat | None:
        if not any(isinstance(rule.filter, PolicyFilter) for rule in rules):
            return None
        text = (
            "unlike a filter policy, SQL ignores the case of a property's name, does not look "
            "into a String.Array, and dead-letters a value of an unexpected type"
        )
        return Caveat("rules", text, "let publishers give each property one plain type")

    def allowed_name(self, name: str, sessions: bool, prefix: str) -> str:
        return name.strip("_-./") or name

    def canonical_name(self, name: str, sessions: bool, exists: bool) -> str:
        return fifo_name(name).lower()

    def held_details(self, definition: QueueDefinition, details: QueueDetails) -> QueueDetails:
        return queue_details.held(details)

    def read_back(
        self, message: Message, relay: Relay, definition: QueueDefinition, details: QueueDetails
    ) -> PlainMessage:
        sending.check([message], definition)
        packed = envelope.pack_relayed(message, relay, 0, fresh_id=False, max_deliveries=None)
        plain, data = protocol_data.plain_view(decode_message(packed.encoded()))
        return PlainMessage(plain, data, relay.dead_letter_reason, relay.dead_letter_description)

    def caveats(self, definition: QueueDefinition) -> Iterator[Caveat]:
        if window := definition.duplicate_window:
            text = f"Service Bus drops a repeat only if a run is resumed within {window:g} seconds"
            yield Caveat("repeats", text, IGNORE_REPEATS)
            text = (
                "so that duplicate detection drops no real message, moved ones get new ids on the "
                "wire; this library shows their own, and other SDKs find them in a property"
            )
            yield Caveat("ids", text, "create the target first, without a duplicate window")
        else:
            text = (
                "without a duplicate window Service Bus drops no repeats, so a crash can leave some"
            )
            yield Caveat("repeats", text, f"{IGNORE_REPEATS}, or create the target with a window")
