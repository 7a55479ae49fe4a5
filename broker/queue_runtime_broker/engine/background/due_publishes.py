"""The route by which a topic's scheduled messages reach its subscriptions once they are due."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from queue_runtime.errors import DataDamaged
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import READY, SCHEDULED
from queue_runtime_broker.engine.background.forwarding import BATCH, Forwarder, move_what_fits
from queue_runtime_broker.engine.content import Delivery, encode_amendment, encode_content
from queue_runtime_broker.engine.handle import DAMAGED_REASON, QueueHandle
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.engine.topics.planning import Planner
from queue_runtime_broker.engine.topics.publisher import Publisher


class DuePublishes:
    def __init__(
        self,
        runtime: Runtime,
        forwarder: Forwarder,
        publisher: Publisher,
        queue: Callable[[str], QueueHandle],
    ) -> None:
        self._runtime = runtime
        self._forwarder = forwarder
        self._publisher = publisher
        self._queue = queue

    def applies_to(self, settings: Settings) -> bool:
        return bool(settings.is_topic)

    def has_work(self, state: QueueState) -> bool:
        return state.totals.statuses[READY] > 0

    async def move_batch(self, source: str) -> bool:
        topic = self._queue(source)
        # The planner comes first, so that the commit is refused if the topic is replaced after the
        # peek. Its sequence numbers would then be those of other messages.
        planner = await self._publisher.planner(source)
        try:
            due = await topic.peek(cmd.PeekNext(BATCH))
        except DataDamaged:
            # None of these bodies can be read. As dead letters they hold up no later message.
            refs = await topic.run(cmd.PeekNext(1))
            note = encode_amendment(DAMAGED_REASON)
            await topic.run(cmd.MoveOut([ref.entry for ref in refs], note=note))
            return True
        if due:
            with suppress(cmd.RulesChanged):
                await move_what_fits(due, partial(self._publish, source, planner))
        return True

    async def _publish(self, topic: str, planner: Planner, due: list[Delivery]) -> None:
        # `PeekNext` gives log time, and a new message holds wall time.
        skew = self._runtime.log_clock.skew(await self._queue(topic).stream_id())
        # The copies date from when the message fell due, however late a process finds it.
        messages = {
            each.entry.sequence: replace(
                encode_content(each.content, size=each.entry.size),
                scheduled_for=0,
                enqueued_at=each.entry.enqueued_at - skew,
            )
            for each in due
        }
        await self._publisher.publish_due(topic, planner, messages)

    async def catch_up(self, topic: str) -> None:
        """Wait, for up to a second, until what is due in the topic has been published.

        A publish and a subscription's receive both start with this. So a scheduled message is not
        overtaken, and it arrives even if no other process has the topic loaded.
        """
        state = await self._publisher.state_of(topic)
        if state.totals.statuses[SCHEDULED]:
            stream = self._runtime.streams[topic]
            deadline = stream.replica and self._runtime.next_deadline(stream.replica)
            if deadline and deadline <= self._runtime.now():
                await self._queue(topic).run(cmd.Describe())
        if publishing := self._forwarder.under_way([self], topic):
            await publishing
