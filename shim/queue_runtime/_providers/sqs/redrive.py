"""Moving dead letters back to their queue, on SQS without `state`.

SQS's own move tasks cannot pick messages, and would leave the old reason and count in the
envelope. Receiving from a dead-letter queue costs nothing: it has no limit on deliveries.
"""

import secrets
from collections.abc import Sequence

from queue_runtime._protocols.sqs import limits
from queue_runtime._providers.sqs.arrivals import Arrival
from queue_runtime._providers.sqs.catalog import Catalog
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime._providers.sqs.locks import Lock
from queue_runtime._providers.sqs.polling import Poller
from queue_runtime._providers.sqs.settling import Settler
from queue_runtime.errors import OutcomeUnknown, TransientError, Unsupported

HOLD_SECONDS = 300
CLOCK_MARGIN_SECONDS = 300
MOST_PASSED_OVER = 20_000


class SqsRedrive:
    """One run. Skipped messages stay hidden, so that those behind them can be received."""

    def __init__(
        self,
        queue: Queue,
        message_ids: Sequence[str] | None,
        poller: Poller,
        settler: Settler,
        now: float,
    ) -> None:
        self._queue = queue
        self._url = queue.require_dead_letters()
        self._wanted = None if message_ids is None else set(message_ids)
        self._found: set[str] = set()
        self._poller = poller
        self._settler = settler
        self._latest = now + CLOCK_MARGIN_SECONDS
        self._mark = secrets.token_hex(8)
        self._held: dict[str, Arrival] = {}
        self._moved = 0

    async def run(self, catalog: Catalog) -> int:
        try:
            await self._move_all(catalog)
        except TransientError as error:
            if not self._moved:
                raise
            raise OutcomeUnknown(
                f"the redrive stopped after {self._moved:,} messages; run it again: {error}"
            ) from error
        finally:
            await self._release_held()
        return self._moved

    async def _move_all(self, catalog: Catalog) -> None:
        # On a FIFO queue a held message blocks its group, so release them and search again.
        while await self._sweep() and self._queue.fifo and self._held and self._missing():
            await self._release_held()
        if self._held and self._missing() and (await catalog.counts(self._url))[0]:
            raise Unsupported(
                f"{self._moved:,} messages were redriven, but {len(self._missing()):,} ids may lie "
                "out of reach behind other dead letters: redrive them all, or connect with `state=`"
            )

    def _missing(self) -> set[str]:
        return (self._wanted or set()) - self._found

    async def _sweep(self) -> bool:
        """Move the wanted messages that can be received, and return whether there were any."""
        before = self._moved
        while len(self._held) < MOST_PASSED_OVER:
            arrivals = await self._poller.poll(self._url, limits.BATCH_ENTRIES, 1, HOLD_SECONDS)
            has_new = any(arrival.sqs_id not in self._held for arrival in arrivals)
            self._held |= {arrival.sqs_id: arrival for arrival in arrivals}
            for arrival in filter(self._is_wanted, arrivals):
                await self._move(arrival)
            if not has_new:
                break
        return self._moved > before

    def _is_wanted(self, arrival: Arrival) -> bool:
        # A run must end even while new dead letters keep arriving.
        if arrival.fields.redrive == self._mark or arrival.sent_at > self._latest:
            return False
        return self._wanted is None or arrival.message_id in self._wanted

    async def _move(self, arrival: Arrival) -> None:
        fresh = dict.fromkeys(("reason", "description", "due", "enqueued_at"))
        entry = arrival.copy(**fresh, deliveries=0, redrive=self._mark)
        await self._settler.move(Lock("", self._queue, self._url, arrival), self._queue.url, entry)
        del self._held[arrival.sqs_id]
        self._found.add(arrival.message_id)
        self._moved += 1

    async def _release_held(self) -> None:
        held, self._held = list(self._held.values()), {}
        await self._poller.give_back(self._url, held)
