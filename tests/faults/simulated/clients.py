"""Simulated clients. They retry as the network client does, and note all that they see."""

import asyncio
import itertools
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._middleware.session_order import SessionReceives
from queue_runtime._model.arguments import Action, Request, Settlement, Source
from queue_runtime._model.messages import Message
from queue_runtime.errors import (
    LockLost,
    OutcomeUnknown,
    QueueError,
    SessionLocked,
    TransientError,
)
from tests.faults import history as seen
from tests.faults.history import REFUSED, UNKNOWN
from tests.faults.simulated.cluster import EPOCH, Cancelled, Unanswered, true_time

LOCK_SECONDS = 2
COLOURS = ("red", "green", "blue")
_PADDING = "x" * 3_000
"""Enough that a topic and its subscriptions share one stored body."""
_ATTEMPTS = 4
_ACTIONS = [Action.COMPLETE] * 6 + [Action.ABANDON] * 2 + [Action.RELEASE, Action.DEAD_LETTER, None]


class Failed(Exception):
    pass


class LockWasLost(Failed):
    pass


class Client:
    def __init__(self, name, cluster, history):
        self._name = name
        self._cluster = cluster
        self._weather = cluster.weather
        self._history = history
        self._numbers = itertools.count(1)
        self._slot = name
        self.doubts = 0
        """How many attempts of the latest call went unanswered."""
        # Slot names reach the log, so random ones would keep a seed from replaying.
        slots = RequestPool(lambda: f"{name}/{next(self._numbers)}")
        self._in_sessions = SessionReceives(self._receive_once, self._settle_once, slots)

    async def call(self, call, work, *, wait=0, expected=(), remembered=True):
        """Runs `work(provider, request)` on some node."""

        def once(request):
            return self._cluster.call(lambda provider: work(provider, request), wait)

        return await self._retry(call, once, expected, remembered=remembered)

    async def _retry(self, call, once, expected=(), unheard_in=None, remembered=True):
        """Runs `once(request)` with retries, and records its outcome in `call`.

        `remembered` says that the broker knows a retry by its request.
        """
        request = Request(self._slot, next(self._numbers))
        self.doubts = 0
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt * self._weather.moment())
            try:
                reply = await once(request)
            except LockLost:
                # Had an earlier attempt of a remembered request worked, this would have said so.
                self._history.finish(call, REFUSED if remembered or not self.doubts else UNKNOWN)
                raise LockWasLost from None
            except asyncio.CancelledError:
                if unheard_in is not None:
                    self._history.unheard[unheard_in].append(seen.Call(call.start))
                raise
            except expected:
                break
            except (Unanswered, TransientError) as error:
                if unheard_in is not None:
                    self._history.unheard[unheard_in].append(seen.Call(call.start))
                self.doubts += isinstance(error, Unanswered | OutcomeUnknown)
                if isinstance(error, Cancelled):
                    self._slot = f"{self._name}.{request.number}"
                    break
            except QueueError as error:
                self._history.surprises.append(f"{self._name} was told {error!r}")
                break
            else:
                self._history.finish(call)
                return reply
        self._history.finish(call, UNKNOWN if self.doubts else REFUSED)
        raise Failed

    async def repeat(self, step, going, pause):
        while going():
            with suppress(Failed):
                await step(self)
            await asyncio.sleep(self._weather.uniform(0, pause))

    # Sending

    async def send(self, queue, *, sessions, timed):
        call = self._history.begin()
        messages, sends = self._compose(call, queue, sessions=sessions, timed=timed)
        results = await self.call(call, lambda p, request: p.send(queue, messages, request))
        for send, result in zip(sends, results, strict=True):
            send.duplicate = result.duplicate

    def _compose(self, call, queue, *, sessions, timed, counts=(1, 1, 3)):
        """New messages, and their records in the history."""
        weather, messages, sends = self._weather, [], []
        for _ in range(weather.choice(counts)):
            body = f"m{len(self._history.sends)}"
            reused = self._history.rules[queue].detects_duplicates and weather.random() < 0.3
            message_id = f"id{weather.randrange(4)}" if reused else body
            session = f"s{weather.randrange(3)}" if sessions else None
            message = Message(body, message_id=message_id, session_id=session)
            send = seen.Send(call, queue, body, message_id, session)
            if self._history.rules[queue].is_topic:
                send.colour = weather.choice(COLOURS)
                message.properties = {"colour": send.colour, "pad": weather.choice(("", _PADDING))}
            if timed and weather.random() < 0.2:
                message.ttl, send.expires = weather.choice((0.05, 1, 3)), True
            later = timed and weather.random() < 0.2
            if later and self._cluster.clock_steps:
                # A time of day would mean something else if the clock stepped during the call.
                message.delay = weather.randrange(1, 4)
                send.scheduled_for = EPOCH + call.start + message.delay - 0.001
            elif later:
                send.scheduled_for = EPOCH + int(call.start) + weather.randrange(1, 4)
                message.scheduled_for = datetime.fromtimestamp(send.scheduled_for, UTC)
            messages.append(message)
            sends.append(send)
            self._history.sends.append(send)
        return messages, sends

    async def redrive(self, queue):
        # It has no request, so an unanswered attempt may take effect after the answered one.
        self._history.redrives[queue].append(effect := self._history.begin())
        await self.call(self._history.begin(), lambda provider, _: provider.redrive(queue, None))
        if not self.doubts:
            self._history.finish(effect)

    # Receiving

    async def consume(self, source, wait):
        for message, delivery in await self._receive(source, wait):
            with suppress(Failed):
                await self._work_on(source, message, delivery)

    async def _receive(self, source, wait, holder=None, most=None):
        call, most = self._history.begin(), most or self._weather.choice((1, 2, 5))
        receive = self._in_sessions.receive if holder else self._receive_once
        once = partial(receive, source, most, wait)
        messages = await self._retry(call, once, unheard_in=source.queue)
        # A repeated receive restarts its locks, which then do not show when they began.
        exact = not (self.doubts or holder or source.dead_letters)
        exact = exact and not any(
            c.start == call.start for c in self._history.unheard[source.queue]
        )
        deliveries = [self._delivery(call, source, m, holder, **lock_times(m)) for m in messages]
        for message, delivery in zip(messages, deliveries, strict=True):
            if exact and message.ttl:
                expiry = true_time(message.enqueued_at.timestamp()) + message.ttl
                delivery.expired = delivery.granted_by > expiry
        self._history.deliveries += deliveries
        return list(zip(messages, deliveries, strict=True))

    def _receive_once(self, source, most, wait, request):
        return self._cluster.call(lambda p: p.receive(source, most, wait, request), wait)

    def _settle_once(self, source, messages, settlement, request):
        return self._cluster.call(lambda p: p.settle(source, messages, settlement, request), 0)

    async def _work_on(self, source, message, delivery):
        weather, action = self._weather, Action.COMPLETE
        if not weather.calm:
            action = weather.choice(_ACTIONS)
            await asyncio.sleep(weather.choice((0, 0, 0, 0.05, 0.3, weather.delay())))
            if weather.random() < 0.1:
                renewal = self.call(self._history.begin(), lambda p, _: p.renew(source, message))
                delivery.until = true_time((await renewal).timestamp())
        if action is None or (action is Action.DEAD_LETTER and source.dead_letters):
            return
        delay = weather.choice((0, 0, 0.5)) if action is Action.ABANDON else 0
        await self._settle(source, message, delivery, Settlement(action, delay, "a reason"))

    async def _settle(self, source, message, delivery, settlement):
        call = self._history.begin()
        delivery.endings.append((settlement.action.value, call))
        await self.call(call, lambda p, request: p.settle(source, [message], settlement, request))

    # Sessions

    async def _accept(self, queue, wait):
        weather, call = self._weather, self._history.begin()
        wanted = None if weather.calm else weather.choice((None, None, "s0"))
        held = await self.call(
            call,
            lambda provider, request: provider.accept_session(queue, wanted, wait, request),
            wait=wait,
            expected=SessionLocked,
        )
        if held is None:
            return None
        lock = seen.Lock(call=call, queue=queue, subject=held.session_id, **lock_times(held))
        self._history.session_locks.append(lock)
        return Source(queue, session=held), lock

    async def consume_session(self, queue, wait):
        if not (accepted := await self._accept(queue, wait)):
            return
        weather, (source, lock), deliveries = self._weather, accepted, []
        with suppress(Failed):
            await self._use_state(source)
            await self._work_through(source, lock, deliveries)
        if weather.calm or weather.random() < 0.9:
            await self._close(source, lock, deliveries)

    async def _work_through(self, source, lock, deliveries):
        for _ in range(3):
            try:
                received = await self._receive(source, self._weather.choice((0, 0.3)), lock)
            except Failed:
                continue
            deliveries += [delivery for _, delivery in received]
            for message, delivery in received:
                await self._work_on(source, message, delivery)

    async def _use_state(self, source):
        history, where = self._history, (source.queue, source.session.session_id)
        if self._weather.random() < 0.5:
            call = history.begin()
            state = await self.call(call, lambda provider, _: provider.get_session_state(source))
            history.state_reads.append(seen.StateAccess(call, *where, state and state.decode()))
        if self._weather.random() < 0.3:
            call, value = history.begin(), f"v{len(history.state_writes)}"
            history.state_writes.append(seen.StateAccess(call, *where, value))
            await self.call(call, lambda p, r: p.set_session_state(source, value.encode(), r))

    async def _close(self, source, lock, deliveries):
        failed = self._weather.random() < 0.3
        # Closing reports success even if the lock is lost, so its outcome stays unknown.
        ending = seen.ABANDON if failed else seen.RELEASE, self._history.begin()
        for held in (lock, *deliveries):
            if not held.successes(seen.COMPLETE, seen.ABANDON, seen.RELEASE, seen.DEAD_LETTER):
                held.endings.append(ending)
        await self.call(self._history.begin(), lambda p, r: p.close_session(source, failed, r))

    def _delivery(self, call, source, message, holder, **times):
        return seen.Delivery(
            call=call,
            queue=source.queue,
            subject=self._history.subject(message.text, source.queue),
            count=message.delivery_count,
            session=message.session_id,
            sequence=message.sequence_number,
            holder=holder,
            dead=source.dead_letters,
            reason=message.dead_letter_reason if source.dead_letters else None,
            **times,
        )


def lock_times(locked, length=LOCK_SECONDS):
    until = true_time(locked.locked_until.timestamp())
    return {"granted_by": until - length, "until": until}
