"""Moving dead letters back to their queue: copy first, complete second.

Dead letters are received in the order in which they were dead-lettered. A peek first finds which
to move and the order in which they were sent. A message stays locked until the earlier messages
of its session have been moved.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from queue_runtime._model.clock import Clock
from queue_runtime._providers.servicebus import limits, retries, sending
from queue_runtime._providers.servicebus.envelope import wire_id
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.receiving import Delivery, EntityReceiver
from queue_runtime._providers.servicebus.renewal import renewal_interval
from queue_runtime.errors import LockLost, OutcomeUnknown, Unsupported

_RECEIVE_MESSAGES = 100
_WAIT_SECONDS = 1


class ServiceBusRedrive:
    """One run. `fresh_ids` keeps a queue that detects duplicates from dropping the copies."""

    def __init__(self, links: LinkPool, queue: str, clock: Clock, *, fresh_ids: bool) -> None:
        self._links = links
        self._dead = EntityReceiver(links, queue, dead=True)
        self._clock = clock
        self._fresh_ids = fresh_ids
        self._wanted: set[int] = set()
        self._session_order: dict[str, deque[int]] = {}
        self._held: dict[int, Delivery] = {}
        self._renew_at: float | None = None
        self._moved = 0
        self._has_sent = False

    async def run(self, message_ids: Sequence[str] | None) -> int:
        try:
            await self._plan(None if message_ids is None else set(message_ids))
            await self._move_all()
        except retries.INTERRUPTIONS as error:
            if not self._has_sent:
                raise
            raise OutcomeUnknown(
                f"the redrive stopped after {self._moved:,} messages; run it again: {error}"
            ) from error
        finally:
            await self._dead.release(list(self._held.values()))
        return self._moved

    async def _plan(self, message_ids: set[str] | None) -> None:
        async for page in retries.pages(self._dead):
            for stored in page:
                if message_ids is None or stored.message_id in message_ids:
                    self._wanted.add(stored.sequence_number)
                    if stored.session_id is not None:
                        numbers = self._session_order.setdefault(stored.session_id, deque())
                        numbers.append(stored.sequence_number)

    async def _move_all(self) -> None:
        while self._wanted and (taken := await self._dead.take(_RECEIVE_MESSAGES, _WAIT_SECONDS)):
            self._held |= {delivery.stored.sequence_number: delivery for delivery in taken}
            await self._move(self._ready_to_move(taken))
            if self._wanted and len(self._held) > limits.MAX_SKIPPED_MESSAGES:
                raise Unsupported(
                    f"redrive moved {self._moved:,} and stopped: it can pass over at most "
                    f"{limits.MAX_SKIPPED_MESSAGES:,} dead letters; remove or redrive those first"
                )
            await self._renew_locks_if_due()
        for numbers in self._session_order.values():
            await self._move(await self._ready_despite_gaps(numbers))

    async def _ready_despite_gaps(self, numbers: deque[int]) -> list[Delivery]:
        """Return a session's held messages, up to the first that another receiver has locked."""
        ready = []
        for number in numbers if any(number in self._held for number in numbers) else ():
            if number in self._held:
                ready.append(self._held[number])
            elif await retries.with_retries(partial(self._dead.state_of, number)) is not None:
                break
        return ready

    def _ready_to_move(self, taken: Sequence[Delivery]) -> list[Delivery]:
        ready = []
        for delivery in taken:
            stored = delivery.stored
            if stored.session_id is None and stored.sequence_number in self._wanted:
                ready.append(delivery)
            numbers = (
                None if stored.session_id is None else self._session_order.get(stored.session_id)
            )
            while numbers and numbers[0] in self._held:
                ready.append(self._held[numbers.popleft()])
        return sorted(ready, key=lambda delivery: delivery.stored.session_id or "")

    async def _move(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        queue, now_ms = self._dead.queue, round(self._clock.now() * 1000)
        copies = [d.stored.redriven(self._fresh_id(d), now_ms) for d in deliveries]
        async for numbers in sending.send_in_batches(self._links, queue, copies, self._attempt):
            count = len(numbers)
            originals, deliveries = deliveries[:count], deliveries[count:]
            await retries.complete(self._dead, originals)
            for original in originals:
                self._wanted.discard(original.stored.sequence_number)
                self._held.pop(original.stored.sequence_number, None)
            self._moved += count
            await self._renew_locks_if_due()

    async def _attempt(self, send: Callable[[], Awaitable[sending.Numbers]]) -> sending.Numbers:
        self._has_sent = True
        return await retries.with_retries(send)

    def _fresh_id(self, delivery: Delivery) -> str | None:
        """Each attempt at a dead letter gets the same id, so a repeated run adds no second copy."""
        stored = delivery.stored
        identity = stored.message_id, stored.sequence_number, stored.accepted_at.isoformat()
        return wire_id("redrive", *identity) if self._fresh_ids else None

    async def _renew_locks_if_due(self) -> None:
        if not (held := list(self._held.values())):
            self._renew_at = None
            return
        if self._renew_at is not None and self._clock.now() < self._renew_at:
            return
        if self._renew_at is not None:
            for start in range(0, len(held), _RECEIVE_MESSAGES):
                with suppress(LockLost):  # It will be delivered to this run again.
                    await retries.with_retries(
                        partial(self._dead.renew, held[start : start + _RECEIVE_MESSAGES])
                    )
        self._renew_at = self._clock.now() + renewal_interval(self._clock, held[0].locked_until)
