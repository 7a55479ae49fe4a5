"""Which queue at the target each message goes to, in what form, and what programs there see."""

import contextlib
import hashlib
from dataclasses import replace
from typing import NamedTuple

from queue_runtime._model import limits
from queue_runtime._model.arguments import Relay
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX
from queue_runtime._providers.migration import MigrationTraits, PlainMessage
from queue_runtime.errors import QueueError
from queue_runtime.migration import adapt_definition, differences
from queue_runtime.migration.differences import Part
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Item, Kind, reason_properties
from queue_runtime.migration.results import QueuePlan

_SUFFIXES = {
    Kind.DEAD_LETTER: "-moved-dead-letters",
    Kind.DEFERRED: "-moved-deferred",
    Kind.WAITING: "-moved-backlog",
}


class Outgoing(NamedTuple):
    side_queue: QueueDefinition | None
    """None if it goes to the target queue itself."""
    message: Message
    relay: Relay


class Placement:
    """`origin` describes the source, and is None for a file."""

    def __init__(
        self, plan: QueuePlan, target: MigrationEndpoint, origin: MigrationTraits | None = None
    ) -> None:
        self.plan = plan
        self.target = target
        self.reader = target.traits.sdk or f"a cloud's SDK on {target.name}"
        """Whose view the differences describe."""
        self._origin = origin
        names = {Kind.DEAD_LETTER: plan.dead_letters_go_to, Kind.DEFERRED: plan.deferred_go_to}
        self._side_queues = {kind: self._side_queue(name) for kind, name in names.items() if name}
        if (name := plan._backlog_goes_to) is not None:
            # Consumers will work through this one, so it keeps the subscription's settings.
            backlog = adapt_definition.nearest_definition(plan.source, name, target)
            backlog = replace(backlog, duplicate_window=None)
            self._side_queues |= dict.fromkeys((Kind.WAITING, Kind.SCHEDULED), backlog)

    def _side_queue(self, name: str) -> QueueDefinition:
        """Nothing in it expires or becomes a dead letter, and it takes the largest messages."""
        needs_sessions = self.target.traits.has_sessions_only_on_session_queues
        wanted = QueueDefinition(
            name,
            sessions=needs_sessions and self.plan.source.sessions,
            max_delivery_count=None,
            max_message_bytes=max(self.plan.target.max_message_bytes, limits.DEFAULT_MESSAGE_BYTES),
        )
        return adapt_definition.nearest_definition(wanted, name, self.target)

    def outgoing(self, item: Item) -> Outgoing:
        """Raises `InvalidArgument` for a field that the target does not take."""
        plan, traits = self.plan, self.target.traits
        message, relay = item.outgoing(plan.source, any_fields=traits.accepts_any_fields)
        if (side_queue := self._side_queues.get(item.kind)) is None:
            # A queue that applies this limit itself need not have it on every message.
            applies_own = traits.sdk is None or plan._details.sqs.message_retention_period
            if applies_own and message.ttl == plan.target.ttl:
                message.ttl = None
            return Outgoing(None, message, relay)
        if item.kind is Kind.DEAD_LETTER:
            message.ttl = None
            message.properties |= reason_properties(item.message)
        waiting = replace(
            relay, deferred=False, dead_letter_reason=None, dead_letter_description=None
        )
        return Outgoing(side_queue, message, waiting)

    def differences(self, outgoing: Outgoing) -> list[Part]:
        """What the target's own SDK will not see as it was. Raises if the target refuses it.

        What the source's own SDK did not see either is left out.
        """
        side_queue, message, relay = outgoing
        plan, traits = self.plan, self.target.traits
        if traits.sdk is None and self.target.keeps_details:
            return []
        reasons = relay.dead_letter_reason, relay.dead_letter_description
        whole = PlainMessage(message, relay.protocol_data or {}, *reasons)
        if not self.target.keeps_details:
            relay = replace(relay, protocol_data=None)
        details: QueueDetails = NO_DETAILS if side_queue else plan._details
        there = traits.read_back(message, relay, side_queue or plan.target, details)
        parts = differences.missing(whole, there)
        if relay.dead_letter_reason is not None:
            parts = [part for part in parts if part.kind != "time to live"]
        if parts and self._origin is not None and self._origin.sdk:
            with contextlib.suppress(QueueError):
                here = self._origin.read_back(
                    message, outgoing.relay, plan.source, plan._source_details
                )
                unseen = differences.missing(whole, here)
                parts = [part for part in parts if part not in unseen]
        return parts


def side_queue_name(queue: str, kind: Kind, sessions: bool, target: MigrationEndpoint) -> str:
    """If the name must be shortened, a digest keeps it apart from those of other queues."""
    stem = queue.removesuffix(FIFO_SUFFIX).replace("/subscriptions/", "-")
    prefix, mark = target.connection.prefix, ""
    while True:
        name = stem + mark + _SUFFIXES[kind]
        fits = len(prefix + name) <= limits.MAX_QUEUE_NAME_LENGTH
        if not stem or (fits and target.traits.allowed_name(name, sessions, prefix) == name):
            return name
        stem, mark = stem[:-1], "-" + hashlib.sha256(queue.encode()).hexdigest()[:6]
