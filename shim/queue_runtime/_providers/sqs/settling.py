"""Settling and renewing on SQS without `state`. A moved message is copied, then deleted."""

import asyncio
import math
from collections.abc import Callable, Sequence

from queue_runtime._model.arguments import Action, Request, Settlement
from queue_runtime._model.failures import failure_of, out_of_deliveries
from queue_runtime._protocols.sqs import limits
from queue_runtime._providers.outcomes import raise_failures
from queue_runtime._providers.sqs import capabilities
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.arrivals import MAX_DELIVERIES
from queue_runtime._providers.sqs.locks import Lock
from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    LockLost,
    QueueError,
    Unauthorized,
    Unsupported,
)


class Settler:
    def __init__(self, api: Api, uptime: Callable[[], float]) -> None:
        self._api = api
        self._uptime = uptime

    async def settle(self, locks: Sequence[Lock], settlement: Settlement, request: Request) -> None:
        if settlement.action is Action.DEFER:
            capabilities.DIRECT.require("defer")
        if any(lock.busy for lock in locks) or len(set(locks)) < len(locks):
            raise LockLost("the message is already being settled")
        errors: dict[Lock, QueueError] = {}
        unsettled = [lock for lock in locks if lock.settled_by is None]
        step = limits.BATCH_ENTRIES if settlement.action is Action.COMPLETE else 1
        # In reverse, so that a group's first message becomes visible after the others.
        if settlement.action in (Action.ABANDON, Action.RELEASE):
            unsettled.reverse()
        for lock in locks:
            lock.busy = True
        try:
            for start in range(0, len(unsettled), step):
                some = unsettled[start : start + step]
                for lock, error in zip(some, await self._apply(some, settlement), strict=True):
                    if error is None:
                        lock.settled_by = request
                    else:
                        errors[lock] = error
        finally:
            for lock in locks:
                lock.busy = False
        raise_failures([errors.get(lock) for lock in locks], "settled")

    async def renew(self, lock: Lock) -> None:
        started = self._uptime()
        seconds: float = math.ceil(lock.queue.definition.lock_duration)
        if lock.settled_by is None:
            # A renewal that arrives after an abandon would hide the message again.
            if lock.busy:
                return
            seconds = lock.arrival.longest_hide(seconds, started)
            if seconds <= 0:
                raise LockLost("SQS ends a lock 12 hours after the receive, renewed or not")
            await self._hide(lock, seconds)
        lock.arrival.deadline = started + seconds

    async def _apply(self, locks: list[Lock], settlement: Settlement) -> list[QueueError | None]:
        if settlement.action is Action.COMPLETE:
            return await self._delete(locks)
        (lock,) = locks
        try:
            if settlement.action is Action.DEAD_LETTER:
                await self.dead_letter(lock, settlement.reason or "", settlement.description)
            elif settlement.action is Action.ABANDON:
                await self._abandon(lock, settlement.delay, failure_of(settlement))
            else:
                await self._release(lock)
        except QueueError as error:
            return [error]
        return [None]

    async def dead_letter(
        self, lock: Lock, reason: str, description: str | None = None, *, delivered: bool = True
    ) -> None:
        if lock.dead:
            raise InvalidArgument("the message is a dead letter already")
        deliveries = lock.arrival.delivery_count - (not delivered)
        entry = lock.arrival.copy(reason=reason, description=description, deliveries=deliveries)
        await self.move(lock, lock.queue.require_dead_letters(), entry)

    async def move(self, lock: Lock, url: str, entry: dict[str, object]) -> None:
        if not lock.copied:
            await self._api.call("send_message", QueueUrl=url, **entry)
            lock.copied = True
        await self.discard(lock)

    async def discard(self, lock: Lock) -> None:
        if error := (await self._delete([lock]))[0]:
            raise error

    async def _abandon(self, lock: Lock, delay: float, failure: str) -> None:
        most = lock.queue.definition.max_delivery_count
        is_last = most is not None and lock.arrival.delivery_count >= most
        if is_last and not lock.dead and lock.queue.dead_letter_url is not None:
            # Credentials that may not send leave the move to the redrive policy.
            why = out_of_deliveries(lock.arrival.delivery_count, failure) if failure else None
            try:
                return await self.dead_letter(lock, MAX_DELIVERIES, why)
            except Unauthorized:
                delay = 0
        if delay and lock.arrival.longest_hide(delay, self._uptime()) < delay:
            raise Unsupported(
                "SQS hides a message for at most 12 hours from its receive: "
                "abandon it with a shorter delay, or connect with `state=`"
            )
        await self._hide(lock, delay)

    async def _release(self, lock: Lock) -> None:
        """Send a copy, which keeps the delivery count. In a FIFO queue that would reorder it."""
        if lock.queue.fifo or lock.dead:
            return await self._hide(lock, 0)
        entry = lock.arrival.copy(deliveries=lock.arrival.delivery_count - 1)
        try:
            await self.move(lock, lock.url, entry | {"DelaySeconds": 0})
        except Unauthorized:
            await self._hide(lock, 0)

    async def _hide(self, lock: Lock, seconds: float) -> None:
        entry = lock.arrival.hide_for(seconds)
        lock.hiding = lock.hiding or asyncio.Lock()
        async with lock.hiding:
            await self._api.call("change_message_visibility", QueueUrl=lock.url, **entry)

    async def _delete(self, locks: list[Lock]) -> list[QueueError | None]:
        handles = [lock.arrival.handle for lock in locks]
        replies = await self._api.each("delete_message", locks[0].url, handles)
        errors: list[QueueError | None] = []
        for lock, reply in zip(locks, replies, strict=True):
            # Within the deadline, only our own unanswered delete can have used the handle.
            spent_by_us = lock.maybe_deleted and self._uptime() < lock.arrival.deadline
            failed = not (isinstance(reply, LockLost) and spent_by_us)
            errors.append(reply if isinstance(reply, QueueError) and failed else None)
            lock.maybe_deleted |= isinstance(reply, ConnectionFailed)
        return errors
