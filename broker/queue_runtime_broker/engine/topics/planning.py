"""Works out where a topic's messages go, before the commit that sends them there."""

from collections.abc import Sequence
from uuid import UUID

from msgspec.structs import replace

from queue_runtime._model import limits, properties
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import CopyRoute, FanOut, NewMessage, PlannedCopy
from queue_runtime_broker.core.filters.router import Copy
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.subscriptions import MAX_COPIES, Subscription
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.aws import sns_data
from queue_runtime_broker.engine.aws.notifications import FormatInput, Formatted
from queue_runtime_broker.engine.catalog import info_of
from queue_runtime_broker.engine.content import (
    Content,
    decode_content,
    encode_amendment,
    encode_content,
)
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.engine.topics.facts import changed_by, facts_of
from queue_runtime_broker.engine.topics.formats import FORMATS

_SHARED_PAYLOAD_BYTES = 2 * 1024
_MAX_ERROR_LENGTH = 200
_UNDELIVERABLE = "Undeliverable"


class Planner:
    """Plans against one version of a topic's rules. The commit is refused if they have changed."""

    def __init__(self, runtime: Runtime, stream_name: str, state: QueueState) -> None:
        self._runtime = runtime
        self._topic = names.without_topic_prefix(stream_name)
        self._settings = state.settings
        self._router = state.router()
        self._subscriptions = state.subscriptions.values
        self._next_sequence = state.totals.next_sequence
        self._targets: dict[str, Settings | None] = {}

    def shared(self, message: NewMessage) -> NewMessage:
        """The message, marked so that the topic and its copies store a large payload once."""
        if len(message.payload) <= _SHARED_PAYLOAD_BYTES:
            return message
        return replace(message, payload_id=self._runtime.random_id())

    async def plan(self, messages: Sequence[NewMessage], sequences: Sequence[int] = ()) -> FanOut:
        """A message that is scheduled is left out, and is planned when it falls due."""
        now = self._runtime.store.now()
        plan = FanOut(self._router, [], [])
        for index, message in enumerate(messages):
            if message.delay_ms or message.scheduled_for > now:
                continue
            plan.routed.append(index)
            content, copies = None, self._router.fixed
            if copies is None:
                content = decode_content(message.payload)
                sequence = sequences[index] if sequences else self._next_sequence + index
                facts = facts_of(content, message.size, sequence, now)
                copies = self._router.route(facts, self._new_id)
            plain = self._as_copy(message)
            for copy in copies:
                # Planning may wait for the store, and the topic may change meanwhile.
                if (subscription := self._subscriptions.get(copy.subscription)) is None:
                    continue
                changed = copy.properties is not None or copy.system or copy.error
                if subscription.owns_queue and not changed:
                    route = CopyRoute(subscription.name, subscription.queue, copy.rules)
                    plan.copies.append(PlannedCopy(index, route, plain))
                else:
                    content = content or decode_content(message.payload)
                    planned = await self._special_copy(subscription, copy, plain, content)
                    plan.copies.append(PlannedCopy(index, *planned))
            if len(plan.copies) > MAX_COPIES:
                raise InvalidArgument(
                    f"one call can make at most {MAX_COPIES:,} copies; send a smaller batch"
                )
        return plan

    def _as_copy(self, message: NewMessage) -> NewMessage:
        """The topic has applied the message's schedule and duplicate keys."""
        ttls = [ttl for ttl in (message.ttl_ms, self._settings.ttl_ms) if ttl is not None]
        return NewMessage(
            message.payload,
            message.size,
            message.message_id,
            message.session_id,
            min(ttls, default=None),
            enqueued_at=message.enqueued_at,
            payload_id=message.payload_id,
        )

    async def _special_copy(
        self, subscription: Subscription, copy: Copy, plain: NewMessage, content: Content
    ) -> tuple[CopyRoute, NewMessage | None]:
        """A copy that a rule changed or failed on, or that goes to a queue of somebody else's."""
        route = CopyRoute(subscription.name, subscription.queue, copy.rules)
        message, error = plain, copy.error
        if copy.properties is not None or copy.system:
            try:
                content, message = self._changed(copy, plain, content)
            except InvalidArgument as refusal:
                error = error or ("RuleActionException", str(refusal))
        if error is not None:
            route = route._replace(error=error[1][:_MAX_ERROR_LENGTH])
            if not subscription.dead_letter_on_rule_error:
                return route._replace(queue=""), None
            note = encode_amendment(error[0], error[1][: limits.MAX_REASON_LENGTH])
            message = replace(message, dead_letter=note)

        if subscription.owns_queue and not subscription.format:
            return route, message
        return await self._delivered(subscription, route, message, content)

    async def _delivered(
        self, subscription: Subscription, route: CopyRoute, message: NewMessage, content: Content
    ) -> tuple[CopyRoute, NewMessage | None]:
        """A copy that its queue cannot take goes to the fallback queue, or else becomes a dead
        letter. It is dropped only if neither queue exists."""
        refused = None
        problem: str | None = f"there is no queue named {subscription.queue!r}"
        if found := await self._target(subscription, subscription.queue):
            route, target = route._replace(queue=found[0]), found[1]
            refused, problem = await self._formatted(subscription, message, content, target)
            if (problem := problem or _why_refused(refused, target)) is None:
                return route, refused
        route = route._replace(error=str(problem)[:_MAX_ERROR_LENGTH])
        fallback = subscription.fallback_queue
        if fallback is not None and (found := await self._target(subscription, fallback)):
            copy, _ = await self._formatted(subscription, message, content, found[1])
            return route._replace(queue=found[0]), copy
        if refused is None:
            return route._replace(queue=""), None
        note = refused.dead_letter or encode_amendment(_UNDELIVERABLE, route.error)
        return route, replace(refused, dead_letter=note, delay_ms=0)

    async def _formatted(
        self, subscription: Subscription, message: NewMessage, content: Content, target: Settings
    ) -> Formatted:
        if not subscription.format:
            return Formatted(message)
        given = FormatInput(
            self._runtime.signer,
            self._topic,
            self._settings,
            subscription,
            target,
            content,
            message.size,
            self._runtime.store.now(),
            self._runtime.log_clock.now(),
        )
        copy, problem = await FORMATS[subscription.format](given)
        copy = replace(copy, ttl_ms=message.ttl_ms, dead_letter=message.dead_letter)
        return Formatted(replace(copy, delay_ms=0) if copy.dead_letter else copy, problem)

    def _changed(
        self, copy: Copy, plain: NewMessage, content: Content
    ) -> tuple[Content, NewMessage]:
        changed = changed_by(copy, content)
        growth = properties.size_of(changed.properties) - properties.size_of(content.properties)
        encoded = encode_content(changed, size=max(0, plain.size + growth))
        return changed, self._as_copy(replace(encoded, enqueued_at=plain.enqueued_at))

    async def _target(self, subscription: Subscription, name: str) -> tuple[str, Settings] | None:
        """The own name and the settings of a queue that the subscription names."""
        if (settings := await self._settings_of(name)) is not None:
            return name, settings
        # A FIFO queue that was created since may have its ARN's name with or without the suffix.
        if names.has_suffix(in_arn := sns_data.name_in_arn(subscription, name)):
            for other in (in_arn, names.without_suffix(in_arn)):
                if (settings := await self._settings_of(other)) is not None and settings.sessions:
                    return other, settings
        return None

    async def _settings_of(self, name: str) -> Settings | None:
        """None if there is no such queue."""
        if name not in self._targets:
            stream = self._runtime.streams.get(name)
            if stream is not None and stream.replica is not None:
                self._targets[name] = stream.replica.state.settings
            else:
                row = await self._runtime.store.find_queue(name)
                self._targets[name] = None if row is None else info_of(row).settings
        return self._targets[name]

    def _new_id(self) -> UUID:
        return UUID(bytes=self._runtime.random(16), version=4)


def _why_refused(message: NewMessage, queue: Settings) -> str | None:
    if message.size > queue.largest_message:
        return f"the copy is {message.size:,} bytes, and the queue takes {queue.largest_message:,}"
    if queue.sessions and message.session_id is None:
        return "the queue has sessions, and the message has no session id"
    return None
