"""Auto-forwarding: the route to the queues that a queue's settings name."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import NewMessage
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import DEAD_SUBQUEUE, READY
from queue_runtime_broker.engine.background.forwarding import BATCH, Forwarder, move_what_fits
from queue_runtime_broker.engine.content import Delivery, Origin, encode_amendment, encode_content
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.runtime import Runtime

_MAX_HOPS = 4
_MAX_DEAD_LETTER_HOPS = 16


class AutoForwarding:
    def __init__(
        self, runtime: Runtime, forwarder: Forwarder, queue: Callable[[str], QueueHandle]
    ) -> None:
        self._runtime = runtime
        self._forwarder = forwarder
        self._queue = queue

    def applies_to(self, settings: Settings) -> bool:
        return settings.forwards

    def has_work(self, state: QueueState) -> bool:
        return _backlog(state) is not None

    async def move_batch(self, source: str) -> bool:
        replica = self._runtime.streams[source].replica
        if replica is None or (backlog := _backlog(replica.state)) is None:
            return True
        target, dead = backlog
        queue, settings = self._queue(source), await self._queue(target).settings()
        front = await queue.peek(cmd.PeekNext(min(BATCH, settings.max_messages), dead))
        moves = []
        for delivery in front:
            if dead:
                if _hops(delivery) < _MAX_DEAD_LETTER_HOPS:
                    moves.append((delivery.entry, _onward(source, delivery, settings)))
            elif refusal := _refusal(delivery, settings):
                with suppress(cmd.Superseded):
                    await queue.run(cmd.MoveOut([delivery.entry], note=encode_amendment(*refusal)))
            else:
                moves.append((delivery.entry, _onward(source, delivery, settings)))
        if moves:
            await move_what_fits(moves, partial(self._forwarder.move, source, target))
        # Dead letters that have used up their hops stay, and so do those behind them.
        return bool(moves) or not (front and dead)


def _backlog(state: QueueState) -> tuple[str, bool] | None:
    """The queue to forward to now, if any, and whether it is dead letters that go there."""
    settings = state.settings
    ready = state.session_queue.count if settings.sessions else state.totals.statuses[READY]
    if settings.forward_to and ready:
        return settings.forward_to, False
    if settings.forward_dead_letters_to and state.ready_index.first(DEAD_SUBQUEUE):
        return settings.forward_dead_letters_to, True
    return None


def _hops(delivery: Delivery) -> int:
    return delivery.content.origin.hops if delivery.content.origin else 0


def _refusal(delivery: Delivery, target: Settings) -> tuple[str, str] | None:
    if _hops(delivery) >= _MAX_HOPS:
        return "MaxTransferHopCountExceeded", f"Already forwarded {_MAX_HOPS} times."
    if target.sessions and delivery.content.session_id is None:
        return "SessionIdMissing", "The queue it is forwarded to needs a session id."
    if delivery.entry.size > target.largest_message:
        return "MessageTooLarge", "Too large for the queue it is forwarded to."
    return None


def _onward(source: str, delivery: Delivery, target: Settings) -> NewMessage:
    entry, content = delivery.entry, delivery.content
    reason = delivery.dead_letter_reason, delivery.dead_letter_description
    origin = Origin(source, entry.sequence, _hops(delivery) + 1, *reason)
    content = replace(content, origin=origin, scheduled_for=0)
    if not entry.dead:
        return encode_content(content, size=entry.size)
    # A dead letter has nowhere else to go, so none of the target's rules may drop or refuse it.
    content.ttl_ms = None
    if target.sessions and content.session_id is None:
        content.session_id = ""
    size = min(entry.size, target.largest_message)
    new_message = encode_content(content, size=size, detect_duplicates=False)
    new_message.deliveries = entry.deliveries if target.max_delivery_count is None else 0
    return new_message
