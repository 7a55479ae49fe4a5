"""Moving messages from SQS into the state broker: commit there, then delete here.

A FIFO queue hands out no more of a group until that delete, so any number of clients keep each
session's order. The broker drops a second copy by its SQS id.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._model.arguments import Relay
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message
from queue_runtime._protocols.sqs import envelope, limits
from queue_runtime._providers.protocol import Provider
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.arrivals import Arrival, transfer_lock_seconds
from queue_runtime._providers.sqs.polling import Poller
from queue_runtime.errors import InvalidArgument, LockLost, MessageTooLarge, QueueError

REMEMBER_SECONDS = 3600
"""How long the broker remembers an SQS id. A client that dies between its commit and its delete
causes a repeat only if no other runs in this time."""

PAUSE_AFTER_FAILURE_SECONDS = 1


@dataclass(frozen=True, slots=True)
class TransferContext:
    api: Api
    poller: Poller
    state: Provider
    requests: RequestPool
    now: Callable[[], float]
    uptime: Callable[[], float]


class StateTransfer:
    """Moves the messages of one SQS queue, or its dead letters."""

    def __init__(
        self, context: TransferContext, url: str, target: QueueDefinition, *, dead: bool
    ) -> None:
        self.target = target
        self._context = context
        self.url = url
        self._dead = dead
        self._commits: set[asyncio.Task[QueueError | None]] = set()
        self._failed_batches: list[list[Arrival]] = []
        self._follower: asyncio.Task[None] | None = None
        self._followers = 0
        self._failure: QueueError | None = None

    async def move(self, wait: float = 0) -> list[Arrival] | None:
        """Move one batch and return it. Return None if SQS had none and none is being moved."""
        arrivals = self._take_failed_batch() or await self._context.poller.poll(
            self.url,
            limits.BATCH_ENTRIES,
            wait,
            transfer_lock_seconds(self.target.lock_duration),
        )
        if arrivals:
            commit = asyncio.create_task(self._commit_and_delete(arrivals))
            self._commits.add(commit)
            commit.add_done_callback(self._commits.discard)
            if error := await asyncio.shield(commit):
                raise error
            return arrivals
        if not self._commits:
            return None
        await asyncio.wait(self._commits)
        return []

    async def catch_up(self, wait: float) -> None:
        """Move what SQS had accepted when this was called."""
        started = self._context.now()
        while (moved := await self.move(wait)) is not None:
            if moved and all(arrival.sent_at > started for arrival in moved):
                return

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Move messages as they come. All who wait on a queue share one long poll."""
        self._followers += 1
        if self._follower is None:
            self._failure = None
            self._follower = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            self._followers -= 1
            if not self._followers:
                self._stop_following()

    def raise_if_failing(self) -> None:
        if self._failure is not None:
            raise self._failure

    async def forget(self) -> None:
        """Finish or drop the batches in progress, so that none arrives after a purge."""
        if self._commits:
            await asyncio.wait(self._commits)
        self._failed_batches.clear()

    async def close(self) -> None:
        self._stop_following()
        if self._commits:
            await asyncio.wait(self._commits)
        for arrivals in self._failed_batches:
            self._context.poller.put_back(self.url, arrivals)

    def _stop_following(self) -> None:
        if self._follower is not None:
            self._follower.cancel()
            self._follower = None

    async def _follow(self) -> None:
        while True:
            try:
                await self.move(1 if self._failure else limits.LONGEST_POLL_SECONDS)
                self._failure = None
            except QueueError as error:
                self._failure = error
                await asyncio.sleep(PAUSE_AFTER_FAILURE_SECONDS)

    def _take_failed_batch(self) -> list[Arrival]:
        """A batch that failed is tried again before any other: receiving it anew would count
        towards SQS's redrive policy. But not once the broker may have forgotten its ids.
        """
        while self._failed_batches:
            arrivals = self._failed_batches.pop(0)
            if self._context.uptime() < arrivals[0].taken_at + REMEMBER_SECONDS / 2:
                return arrivals
        return []

    async def _commit_and_delete(self, arrivals: list[Arrival]) -> QueueError | None:
        try:
            await self._commit(arrivals)
            handles = [arrival.handle for arrival in arrivals]
            for reply in await self._context.api.each("delete_message", self.url, handles):
                if isinstance(reply, QueueError) and not isinstance(reply, LockLost):
                    raise reply
        except QueueError as error:
            self._failed_batches.append(arrivals)
            return error
        return None

    async def _commit(self, arrivals: list[Arrival]) -> None:
        """A message that the broker refuses becomes a dead letter, or it would block the queue."""
        try:
            await self._send(arrivals)
        except (InvalidArgument, MessageTooLarge) as refusal:
            if len(arrivals) == 1:
                await self._send([arrivals[0].as_unreadable(refusal)])
                return
            for arrival in arrivals:
                await self._commit([arrival])

    async def _send(self, arrivals: list[Arrival]) -> None:
        messages, relays = zip(*map(self._placement, arrivals), strict=True)
        with self._context.requests.borrow() as request:
            await self._context.state.send(self.target.name, messages, request, relays)

    def _placement(self, arrival: Arrival) -> tuple[Message, Relay]:
        dead = self._dead or not arrival.readable
        if not dead:
            arrival.reset_if_redriven()
        # A later migration needs the attributes of a plain producer as they were sent.
        is_plain = arrival.readable and envelope.ATTRIBUTE not in arrival.packed.attributes
        message = (arrival.whole if is_plain else arrival.received)(self.target, dead=dead)
        is_copy = arrival.fields.enqueued_at is not None or arrival.fields.redrive is not None
        # The broker counts a TTL from this time, so it runs while a message waits in SQS.
        since = arrival.enqueued_at if dead else arrival.available_at
        return message, Relay(
            # SQS keeps the id of a message that its redrive policy moves.
            key=f"sqs {'dead' if self._dead else 'live'} {arrival.sqs_id}",
            window=REMEMBER_SECONDS,
            detect_duplicates=not dead and not is_copy,
            enqueued_at=datetime.fromtimestamp(since, UTC),
            deliveries_used=message.delivery_count - (0 if dead else arrival.receive_count),
            dead_letter_reason=message.dead_letter_reason,
            dead_letter_description=message.dead_letter_description,
            protocol_data=message._protocol_data,
        )
