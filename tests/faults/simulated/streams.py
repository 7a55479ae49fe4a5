"""Consumers that run the client's own streams, unawaited completions and `receive(complete=…)`.

Only the connection beneath them is simulated. It notes each call in the history.
"""

import asyncio
import itertools
from contextlib import aclosing, contextmanager, suppress

from queue_runtime._client.receivers import Receiver, Session
from queue_runtime._client.unawaited import Unawaited
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._model.arguments import Action, Source
from queue_runtime._model.broker_capabilities import BROKER_CAPABILITIES
from queue_runtime.errors import ConnectionFailed, LockLost, QueueError
from tests.faults.simulated.clients import Client, Failed, LockWasLost
from tests.faults.simulated.cluster import SteppingClock, true_time


@contextmanager
def _as_queue_errors():
    try:
        yield
    except LockWasLost:
        raise LockLost("the lock is lost") from None
    except Failed:
        raise ConnectionFailed("no attempt succeeded") from None


class _Connection:
    """A connection and its provider in one."""

    capabilities, on_broker, crypto, closed = BROKER_CAPABILITIES, True, None, False

    def __init__(self, client, lock=None):
        self.clock = SteppingClock()
        self.requests, self.prefetched = RequestPool(), set()
        self.unawaited = Unawaited(self.settle, self.clock)
        self.deliveries = {}
        """By receipt."""
        self._client, self._lock = client, lock
        self._name, self._numbers = f"{client._name}-{next(client._numbers)}", itertools.count()

    def _caller(self):
        """Calls overlap here, and a `Client` makes one at a time."""
        client = self._client
        caller = Client(f"{self._name}-{next(self._numbers)}", client._cluster, client._history)
        caller._in_sessions = client._in_sessions
        return caller

    async def provider(self):
        return self

    async def receive(self, source, most, wait, _):
        with _as_queue_errors():
            received = await self._caller()._receive(source, wait, self._lock, most)
        self.deliveries |= {message.receipt: delivery for message, delivery in received}
        return [message for message, _ in received]

    async def settle(self, source, messages, settlement):
        call = self._client._history.begin()
        for message in messages:
            self.deliveries[message.receipt].endings.append((settlement.action.value, call))
        with _as_queue_errors():
            await self._caller().call(call, lambda p, r: p.settle(source, messages, settlement, r))

    async def renew(self, source, message):
        return await self._renew(self.deliveries[message.receipt], "renew", source, message)

    async def renew_session(self, source):
        return await self._renew(self._lock, "renew_session", source)

    async def _renew(self, lock, operation, *arguments):
        call = self._client._history.begin()
        with _as_queue_errors():
            until = await self._caller().call(call, lambda p, _: getattr(p, operation)(*arguments))
        lock.until = true_time(until.timestamp())
        return until

    async def close_session(self, source, *_):
        with _as_queue_errors():
            await self._client._close(source, self._lock, list(self.deliveries.values()))


async def consume(client, queue, sessions):
    if not sessions:
        connection = _Connection(client)
        await _work(client, connection, Receiver(connection, Source(queue)))
        await connection.unawaited.flush_before_exit()
    elif accepted := await client._accept(queue, 1):
        source, lock = accepted
        connection = _Connection(client, lock)
        session = Session(connection, queue, source.session)
        await _work(client, connection, session)
        with suppress(QueueError):
            await session.close()


async def _work(client, connection, receiver):
    way = client._weather.choice((_stream, _stream, _carry_completions))
    with suppress(QueueError):
        await way(client, connection, receiver)


async def _carry_completions(client, connection, receiver):
    weather, messages = client._weather, []
    for _ in range(4):
        weather.struck["receives that carried completions"] += bool(messages)
        messages = await receiver.receive(weather.choice((1, 2)), 0.3, complete=messages)
    await receiver.complete_batch(messages)


async def _stream(client, connection, receiver):
    weather, left = client._weather, client._weather.choice((2, 8))
    async with aclosing(receiver.stream(weather.choice((1, 5)), wait=0.3)) as stream:
        async for message in stream:
            weather.struck["messages streamed"] += 1
            if isinstance(receiver, Session):
                _check_order(client._history, connection, message)
            await asyncio.sleep(weather.choice((0, 0, 0, 0.05, 0.8)))
            action = weather.choice([Action.COMPLETE] * 4 + [Action.ABANDON, Action.DEAD_LETTER])
            connection.deliveries[message.receipt].handled = action
            if action is Action.COMPLETE:
                await receiver.complete(message, wait=False)
            elif action is Action.ABANDON:
                await receiver.abandon(message)
            else:
                await receiver.dead_letter(message, "a reason")
            if not (left := left - 1):
                break


def _check_order(history, connection, message):
    """The checker sees what was received. This sees what the application was handed."""
    known = list(connection.deliveries.values())
    own = connection.deliveries[message.receipt]
    for other in known[known.index(own) + 1 :]:
        if hasattr(other, "handled"):
            history.surprises.append(f"a stream gave {own.subject} after {other.subject}")
    for other in known[: known.index(own)]:
        gone_back = getattr(other, "handled", Action.COMPLETE) is not Action.COMPLETE
        if gone_back and other.call is own.call:
            history.surprises.append(f"a stream gave {own.subject} though {other.subject} failed")
