"""The blocking form of each client class. `qr.sync` exports them."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from queue_runtime._client import client, loop_thread, receivers
from queue_runtime._client import queue as queues
from queue_runtime._client import topic as topics
from queue_runtime._client import transaction as transactions
from queue_runtime._client.stream import Stream
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._model.validation import Duration
from queue_runtime.errors import InvalidArgument
from queue_runtime.strategies import SessionStrategy

P = ParamSpec("P")
T = TypeVar("T")
Async = TypeVar("Async")

open_clients: set[client.Client] = set()


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    def call(self: _Facade[Any], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        given: Any = map(_consumed, arguments)
        named: Any = {name: _consumed(value) for name, value in keywords.items()}
        return self._wait_for(method(self._async, *given, **named))

    functools.update_wrapper(call, method)
    return call


def _consumed(argument: object) -> object:
    # A generator or a lazy query may block, or belong to the caller's thread.
    is_lazy = isinstance(argument, Iterable) and not isinstance(
        argument, list | str | bytes | bytearray | memoryview | dict
    )
    return list(argument) if is_lazy else argument  # type: ignore[call-overload]


def _buffering(method: Callable[..., object]) -> Callable[..., None]:
    """Such a method does no I/O, so it runs in the caller's thread."""

    @functools.wraps(method)
    def call(self: _Facade[Any], /, *arguments: Any, **keywords: Any) -> None:
        method(self._async, *arguments, **keywords)

    return call


def _forwarded(member: Any) -> Any:
    return property(lambda self: member.fget(self._async), doc=member.__doc__)


class _Facade(Generic[Async]):
    def __init__(self, wrapped: Async) -> None:
        self._async = wrapped

    def __repr__(self) -> str:
        return f"<sync {repr(self._async)[1:]}"

    def _wait_for(self: _Facade[Any], call: Coroutine[Any, Any, T]) -> T:
        # A plain handler's `context.client` belongs to its worker's loop, which may be any.
        return loop_thread.wait_for(call, self._async._connection.loop)


class Receiver(_Facade[Async]):
    receive = _blocking(receivers.Receiver.receive)
    receive_deferred = _blocking(receivers.Receiver.receive_deferred)
    peek = _blocking(receivers.Receiver.peek)
    complete = _blocking(receivers.Receiver.complete)
    complete_batch = _blocking(receivers.Receiver.complete_batch)
    abandon = _blocking(receivers.Receiver.abandon)
    release = _blocking(receivers.Receiver.release)
    dead_letter = _blocking(receivers.Receiver.dead_letter)
    defer = _blocking(receivers.Receiver.defer)
    renew = _blocking(receivers.Receiver.renew)

    def stream(
        self: Receiver[Any], prefetch: int = 1, wait: Duration | None = None
    ) -> Generator[ReceivedMessage, None, None]:
        """Yield messages as they come, receiving up to `prefetch` at a time. Settle each one."""
        return self._messages_of(self._async._stream(prefetch, wait))

    def _messages_of(self: Receiver[Any], stream: Stream) -> Generator[ReceivedMessage, None, None]:
        connection, process = self._async._connection, os.getpid()
        try:
            while os.getpid() == process and (message := self._wait_for(stream.next())) is not None:
                yield message
            if os.getpid() != process:
                raise InvalidArgument("a stream cannot go on in a forked child; start a new one")
        finally:
            # The garbage collector may run this on any thread, and when the loop has stopped.
            loop = connection.loop
            if os.getpid() == process and loop and not (connection.closed or sys.is_finalizing()):
                closing = asyncio.run_coroutine_threadsafe(stream.close(), loop)
                if not loop_thread.is_running(loop):
                    closing.result()


class DeadLetters(Receiver[receivers.DeadLetters]):
    redrive = _blocking(receivers.DeadLetters.redrive)
    purge = _blocking(receivers.DeadLetters.purge)


class Session(Receiver[receivers.Session]):
    session_id = _forwarded(receivers.Session.session_id)
    locked_until = _forwarded(receivers.Session.locked_until)
    renew_lock = _blocking(receivers.Session.renew_lock)
    get_state = _blocking(receivers.Session.get_state)
    set_state = _blocking(receivers.Session.set_state)
    close = _blocking(receivers.Session.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._wait_for(self._async.__aexit__(kind))


class Queue(Receiver[queues.Queue]):
    name = _forwarded(queues.Queue.name)
    send = _blocking(queues.Queue.send)
    send_batch = _blocking(queues.Queue.send_batch)
    cancel_scheduled = _blocking(queues.Queue.cancel_scheduled)
    purge = _blocking(queues.Queue.purge)
    erase = _blocking(queues.Queue.erase)
    stats = _blocking(queues.Queue.stats)
    history = _blocking(queues.Queue.history)
    log = _blocking(queues.Queue.log)
    at = _blocking(queues.Queue.at)
    replay = _blocking(queues.Queue.replay)

    @property
    def dead_letters(self) -> DeadLetters:
        return DeadLetters(self._async.dead_letters)

    def accept_session(self, session_id: str | None = None, wait: Duration = 0) -> Session | None:
        session = self._wait_for(self._async.accept_session(session_id, wait))
        return None if session is None else Session(session)


class Topic(_Facade[topics.Topic]):
    name = _forwarded(topics.Topic.name)
    send = _blocking(topics.Topic.send)
    send_batch = _blocking(topics.Topic.send_batch)
    test = _blocking(topics.Topic.test)
    cancel_scheduled = _blocking(topics.Topic.cancel_scheduled)
    peek = _blocking(topics.Topic.peek)
    erase = _blocking(topics.Topic.erase)
    stats = _blocking(topics.Topic.stats)
    history = _blocking(topics.Topic.history)
    log = _blocking(topics.Topic.log)

    def subscription(self, name: str) -> Queue:
        return Queue(self._async.subscription(name))


class Transaction(_Facade[transactions.Transaction]):
    results = _forwarded(transactions.Transaction.results)
    send = _buffering(transactions.Transaction.send)
    send_batch = _buffering(transactions.Transaction.send_batch)
    cancel_scheduled = _buffering(transactions.Transaction.cancel_scheduled)
    complete = _buffering(transactions.Transaction.complete)
    complete_batch = _buffering(transactions.Transaction.complete_batch)
    abandon = _buffering(transactions.Transaction.abandon)
    release = _buffering(transactions.Transaction.release)
    dead_letter = _buffering(transactions.Transaction.dead_letter)
    defer = _buffering(transactions.Transaction.defer)
    set_state = _buffering(transactions.Transaction.set_state)

    def __enter__(self) -> Self:
        self._async._begin()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._wait_for(self._async.__aexit__(kind))


class Client(_Facade[client.Client]):
    capabilities = _forwarded(client.Client.capabilities)
    create_queue = _blocking(client.Client.create_queue)
    update_queue = _blocking(client.Client.update_queue)
    change_queue = _blocking(client.Client.change_queue)
    delete_queue = _blocking(client.Client.delete_queue)
    get_queue = _blocking(client.Client.get_queue)
    list_queues = _blocking(client.Client.list_queues)
    create_topic = _blocking(client.Client.create_topic)
    update_topic = _blocking(client.Client.update_topic)
    change_topic = _blocking(client.Client.change_topic)
    delete_topic = _blocking(client.Client.delete_topic)
    get_topic = _blocking(client.Client.get_topic)
    list_topics = _blocking(client.Client.list_topics)
    create_subscription = _blocking(client.Client.create_subscription)
    update_subscription = _blocking(client.Client.update_subscription)
    change_subscription = _blocking(client.Client.change_subscription)
    delete_subscription = _blocking(client.Client.delete_subscription)
    get_subscription = _blocking(client.Client.get_subscription)
    list_subscriptions = _blocking(client.Client.list_subscriptions)
    create_rule = _blocking(client.Client.create_rule)
    update_rule = _blocking(client.Client.update_rule)
    set_rules = _blocking(client.Client.set_rules)
    delete_rule = _blocking(client.Client.delete_rule)
    get_rule = _blocking(client.Client.get_rule)
    list_rules = _blocking(client.Client.list_rules)
    health = _blocking(client.Client.health)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        open_clients.discard(self._async)
        self._wait_for(self._async.__aexit__(kind))

    def queue(self, name: str, *, session_strategy: SessionStrategy | None = None) -> Queue:
        return Queue(self._async.queue(name, session_strategy=session_strategy))

    def topic(self, name: str, *, session_strategy: SessionStrategy | None = None) -> Topic:
        return Topic(self._async.topic(name, session_strategy=session_strategy))

    def transaction(self) -> Transaction:
        """Use with `with`: sends and settlements on any queues, all or nothing."""
        return Transaction(self._async.transaction())

    def close(self) -> None:
        open_clients.discard(self._async)
        self._wait_for(self._async.close())
