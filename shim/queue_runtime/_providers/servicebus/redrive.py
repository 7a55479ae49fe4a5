"""Moving dead letters back to their queue: copy first, complete second.

Dead letters come in the order in which they died. A peek first finds the order in which they were
sent, and where the run ends; a message whose turn has not come stays locked until it has.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from queue_runtime._model.clock import Clock
from queue_runtime._providers.servicebus import limits, sending, steps
from queue_runtime._providers.servicebus.envelope import wire_id
from queue_runtime._providers.servicebus.inbox import Delivery, Inbox
from queue_runtime._providers.servicebus.links import Links
from queue_runtime._providers.servicebus.renewal import renewal_interval
from queue_runtime.errors import LockLost, OutcomeUnknown, Unsupported

_TAKE = 100
_WAIT_SECONDS = 1


class Redrive:
    """One run. `fresh_ids` keeps a queue that detects duplicates from dropping the copies."""

    def __init__(self, links: Links, queue: str, clock: Clock, *, fresh_ids: bool) -> None:
        self._links = links
        self._dead = Inbox(links, queue, dead=True)
        self._clock = clock
        self._fresh_ids = fresh_ids
        self._wanted: set[int] = set()
        self._turns: dict[str, deque[int]] = {}
        self._held: dict[int, Delivery] = {}
        self._renew_at: float | None = None
        self._moved = 0
        self._has_sent = False

    async def run(self, message_ids: Sequence[str] | None) -> int:
        try:
            await self._plan(None if message_ids is None else set(message_ids))
            await self._move_all()
        except steps.INTERRUPTIONS as error:
            if not self._has_sent:
                raise
            raise OutcomeUnknown(
                f"the redrive stopped after {self._moved:,} messages; run it again: {error}"
            ) from error
        finally:
            self._dead.release(list(self._held.values()))
        return self._moved

    async def _plan(self, message_ids: set[str] | None) -> None:
        async for page in steps.pages(self._dead):
            for stored in page:
                if message_ids is None or stored.message_id in message_ids:
                    self._wanted.add(stored.sequence_number)
                    if stored.session_id is not None:
                        turns = self._turns.setdefault(stored.session_id, deque())
                        turns.append(stored.sequence_number)

    async def _move_all(self) -> None:
        while self._wanted and (taken := await self._dead.take(_TAKE, _WAIT_SECONDS)):
            self._held |= {delivery.stored.sequence_number: delivery for delivery in taken}
            await self._move(self._whose_turn(taken))
            if self._wanted and len(self._held) > limits.PASSED_OVER:
                raise Unsupported(
                    f"redrive moved {self._moved:,} and stopped: it can pass over at most "
                    f"{limits.PASSED_OVER:,} dead letters; remove or redrive those first"
                )
            await self._keep_locks()
        for turns in self._turns.values():
            await self._move(await self._past_gaps(turns))

    async def _past_gaps(self, turns: deque[int]) -> list[Delivery]:
        """One that is gone holds up nothing. One that another receiver has locked does."""
        ready = []
        for number in turns if any(number in self._held for number in turns) else ():
            if number in self._held:
                ready.append(self._held[number])
            elif await steps.patiently(partial(self._dead.state_of, number)) is not None:
                break
        return ready

    def _whose_turn(self, taken: Sequence[Delivery]) -> list[Delivery]:
        ready = []
        for delivery in taken:
            stored = delivery.stored
            if stored.session_id is None and stored.sequence_number in self._wanted:
                ready.append(delivery)
            turns = None if stored.session_id is None else self._turns.get(stored.session_id)
            while turns and turns[0] in self._held:
                ready.append(self._held[turns.popleft()])
        return sorted(ready, key=lambda delivery: delivery.stored.session_id or "")

    async def _move(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        queue, now_ms = self._dead.queue, round(self._clock.now() * 1000)
        copies = [d.stored.redriven(self._fresh_id(d), now_ms) for d in deliveries]
        for parcel in sending.in_parcels(copies, await self._links.sender(queue)):
            count = len(parcel.messages)
            originals, deliveries = deliveries[:count], deliveries[count:]
            self._has_sent = True
            await steps.patiently(partial(parcel.send, self._links, queue))
            await steps.complete(self._dead, originals)
            for original in originals:
                self._wanted.discard(original.stored.sequence_number)
                self._held.pop(original.stored.sequence_number, None)
            self._moved += count
            await self._keep_locks()

    def _fresh_id(self, delivery: Delivery) -> str | None:
        """The same for every try at one dead letter, so a run that is repeated adds no copy."""
        stored = delivery.stored
        place = stored.message_id, stored.sequence_number, stored.accepted_at.isoformat()
        return wire_id("redrive", *place) if self._fresh_ids else None

    async def _keep_locks(self) -> None:
        if not (held := list(self._held.values())):
            self._renew_at = None
            return
        if self._renew_at is not None and self._clock.now() < self._renew_at:
            return
        if self._renew_at is not None:
            for start in range(0, len(held), _TAKE):
                with suppress(LockLost):  # It will be delivered to this run again.
                    await steps.patiently(partial(self._dead.renew, held[start : start + _TAKE]))
        self._renew_at = self._clock.now() + renewal_interval(self._clock, held[0].locked_until)
