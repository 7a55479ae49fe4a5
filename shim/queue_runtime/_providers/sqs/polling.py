"""Taking messages from SQS.

A call to SQS cannot be cancelled, and whatever it takes has used up a delivery. So a poll whose
caller has left goes to the next caller, and messages are given back only if there is none.
"""

import asyncio
import contextlib
import math
import secrets
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from queue_runtime._protocols.sqs import limits
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX
from queue_runtime._providers.sqs.api import Api, Reply
from queue_runtime._providers.sqs.arrivals import Arrival
from queue_runtime.errors import ConnectionFailed, QueueError

UNCLAIMED_SECONDS = 0.25
SHORT_POLL_GAP_SECONDS = 0.2
CLOSE_WAIT_SECONDS = 3


@dataclass(slots=True, eq=False)
class _Poll:
    task: asyncio.Task[list[Arrival]]
    overdue_at: float


@dataclass(slots=True)
class _PollState:
    """What the callers that poll one queue share."""

    busy_at: float
    wakeup: asyncio.Future[None]
    unclaimed: deque[Arrival] = field(default_factory=deque)
    orphans: list[_Poll] = field(default_factory=list)
    unanswered: deque[tuple[str, int]] = field(default_factory=lambda: deque(maxlen=1000))
    """The attempt id and size of each FIFO receive whose reply was lost."""


class Poller:
    def __init__(self, api: Api, uptime: Callable[[], float]) -> None:
        self._api = api
        self._uptime = uptime
        self._loop = asyncio.get_running_loop()
        self._states: dict[str, _PollState] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False

    async def poll(self, url: str, most: int, wait: float, lock: float) -> list[Arrival]:
        """Up to `most` messages, hidden for `lock` seconds, as soon as there are any."""
        state = self._state_of(url)
        end = self._loop.time() + wait
        arrivals = self._claim(state, most)
        while not arrivals:
            if self._closed:
                raise ConnectionFailed("the connection to SQS is closed")
            started = self._loop.time()
            await self._poll_once(url, state, most, end - started, math.ceil(lock))
            if arrivals := self._claim(state, most):
                break
            now = self._loop.time()
            if now >= end:
                return []
            await asyncio.sleep(min(end, started + SHORT_POLL_GAP_SECONDS) - now)
            arrivals = self._claim(state, most)
        state.busy_at = self._loop.time()
        return arrivals

    def put_back(self, url: str, arrivals: Sequence[Arrival]) -> None:
        """Keep messages for the next caller, or soon give them back to SQS."""
        if not arrivals:
            return
        state = self._state_of(url)
        state.unclaimed += arrivals
        state.wakeup.set_result(None)
        state.wakeup = self._loop.create_future()
        self._spawn(self._give_back_unclaimed(url, state, arrivals))

    async def give_back(self, url: str, arrivals: Sequence[Arrival]) -> None:
        """Make messages visible, last first, so that a group unlocks only when all of it is back.

        If this fails, a message comes back when its lock expires.
        """
        entries = [a.hide_for(0) for a in reversed(arrivals) if self._uptime() < a.deadline]
        for start in range(0, len(entries), limits.BATCH_ENTRIES):
            batch = entries[start : start + limits.BATCH_ENTRIES]
            await self._api.each("change_message_visibility", url, batch)

    def forget(self, url: str) -> None:
        self._state_of(url).unclaimed.clear()

    async def close(self) -> None:
        self._closed = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_WAIT_SECONDS):
                while self._tasks:
                    await asyncio.wait(self._tasks)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _state_of(self, url: str) -> _PollState:
        if url not in self._states:
            self._states[url] = _PollState(self._loop.time(), self._loop.create_future())
        return self._states[url]

    def _claim(self, state: _PollState, most: int) -> list[Arrival]:
        """Take unclaimed messages that came in one reply.

        Adding some from the next reply could split a group between two callers, and its later
        messages could then be committed first.
        """
        if not (unclaimed := state.unclaimed):
            return []
        taken = [unclaimed.popleft()]
        while unclaimed and len(taken) < most and unclaimed[0].batch is taken[0].batch:
            taken.append(unclaimed.popleft())
        now = self._uptime()
        return [arrival for arrival in taken if now < arrival.deadline]

    async def _poll_once(
        self, url: str, state: _PollState, most: int, wait: float, lock: int
    ) -> None:
        now = self._loop.time()
        poll = next((poll for poll in state.orphans if now < poll.overdue_at), None)
        if poll is None:
            patience = None
            # Long polls cost less but delay closing, so they lengthen as the queue stays idle.
            longest = min(limits.LONGEST_POLL_SECONDS, 1 + (now - state.busy_at) / 4)
            seconds = max(0, int(min(wait + 0.1, longest)))
            task = self._spawn(self._receive(url, state, most, seconds, lock))
            poll = _Poll(task, overdue_at=now + seconds + 1)
            task.add_done_callback(lambda _: self._collect_orphan(url, state, poll))
        else:
            patience = min(max(wait, SHORT_POLL_GAP_SECONDS), poll.overdue_at - now)
            state.orphans.remove(poll)
        try:
            waited: list[asyncio.Future[Any]] = [poll.task, state.wakeup]
            await asyncio.wait(waited, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            state.orphans.append(poll)
            self._collect_orphan(url, state, poll)
            raise
        if not poll.task.done():
            state.orphans.append(poll)
        elif not poll.task.cancelled():
            arrivals = poll.task.result()
            self.put_back(url, arrivals[most:])
            state.unclaimed.extendleft(reversed(arrivals[:most]))

    def _collect_orphan(self, url: str, state: _PollState, poll: _Poll) -> None:
        if poll.task.done() and poll in state.orphans:
            state.orphans.remove(poll)
            if not poll.task.cancelled() and poll.task.exception() is None:
                self.put_back(url, poll.task.result())

    async def _receive(
        self, url: str, state: _PollState, most: int, seconds: int, lock: int
    ) -> list[Arrival]:
        attempt = {}
        if url.endswith(FIFO_SUFFIX):
            # Repeating an attempt id fetches the same messages, at no cost in deliveries.
            name, most = state.unanswered.pop() if state.unanswered else (secrets.token_hex(), most)
            attempt = {"ReceiveRequestAttemptId": name}
        started = self._uptime()
        call = self._api.start(
            "receive_message",
            QueueUrl=url,
            MaxNumberOfMessages=min(most, limits.BATCH_ENTRIES),
            WaitTimeSeconds=seconds,
            VisibilityTimeout=lock,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
            **attempt,
        )
        try:
            reply = await self._api.reply(call, url, seconds)
        except asyncio.CancelledError:
            call.add_done_callback(lambda _: self._give_back_blocking(url, call))
            raise
        except QueueError:
            state.unanswered += [(name, most) for name in attempt.values()]
            raise
        batch = object()
        arrivals = [Arrival(m, started, started + lock, batch) for m in reply.get("Messages", ())]
        if arrivals and self._uptime() - started > lock / 10:
            await self._restart_locks(url, arrivals, lock)
        return arrivals

    async def _restart_locks(self, url: str, arrivals: list[Arrival], lock: float) -> None:
        """The lock began at an unknown time during the long poll, so start it again."""
        started = self._uptime()
        entries = [arrival.hide_for(arrival.longest_hide(lock, started)) for arrival in arrivals]
        outcomes = await self._api.each("change_message_visibility", url, entries)
        for arrival, entry, outcome in zip(arrivals, entries, outcomes, strict=True):
            if not isinstance(outcome, QueueError):
                arrival.deadline = started + entry["VisibilityTimeout"]
        if url.endswith(FIFO_SUFFIX):
            # A group's later messages must not be handed over without its earlier ones.
            earliest = min(arrival.deadline for arrival in arrivals)
            for arrival in arrivals:
                arrival.deadline = earliest

    async def _give_back_unclaimed(
        self, url: str, state: _PollState, mine: Sequence[Arrival]
    ) -> None:
        await asyncio.sleep(0 if self._closed else UNCLAIMED_SECONDS)
        left = [arrival for arrival in mine if arrival in state.unclaimed]
        for arrival in left:
            state.unclaimed.remove(arrival)
        await self.give_back(url, left)

    def _give_back_blocking(self, url: str, call: Future[Reply]) -> None:
        """For a poll that outlived the client, and perhaps its event loop."""
        if call.cancelled():
            return
        with contextlib.suppress(QueueError):
            for raw in reversed(call.result().get("Messages", ())):
                self._api.call_blocking(
                    "change_message_visibility",
                    QueueUrl=url,
                    ReceiptHandle=raw["ReceiptHandle"],
                    VisibilityTimeout=0,
                )

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
