"""What each operation of the socket does."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, NamedTuple

from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.history import HistoryPage, ReplayStep
from queue_runtime._protocols.native import operations as ops
from queue_runtime._protocols.native.operations import A, Operation, R
from queue_runtime._protocols.native.values import Delivered, Place, definition_from, settings_of
from queue_runtime._providers.protocol import SessionLock, Settlement
from queue_runtime_broker.frontends.native.caller import Caller

Run = Callable[[Caller, A], Awaitable[R]]


class Handler(NamedTuple):
    operation: Operation[Any, Any]
    run: Run[Any, Any]
    locks: bool
    """It takes locks, so its caller may cancel it."""
    bulky: bool
    """Its reply can be far larger than the call, however often it is repeated."""


HANDLERS: dict[int, Handler] = {}


def handles(
    operation: Operation[A, R], *, locks: bool = False, bulky: bool = False
) -> Callable[[Run[A, R]], Run[A, R]]:
    def register(run: Run[A, R]) -> Run[A, R]:
        HANDLERS[operation.code] = Handler(operation, run, locks, bulky)
        return run

    return register


@handles(ops.PING)
async def _ping(caller: Caller, _: None) -> None:
    await caller.provider.ping()


@handles(ops.CLOCK_WARNING)
async def _clock_warning(caller: Caller, _: None) -> str:
    return await caller.provider.clock_warning() or ""


@handles(ops.CHECK_ROOM)
async def _check_room(caller: Caller, _: None) -> None:
    await caller.provider.check_room()


@handles(ops.CREATE_QUEUE)
async def _create_queue(caller: Caller, settings: ops.Settings) -> None:
    await caller.create_queue(definition_from(settings, ignore_unknown=False))


@handles(ops.UPDATE_QUEUE)
async def _update_queue(caller: Caller, settings: ops.Settings) -> None:
    await caller.update_queue(definition_from(settings, ignore_unknown=False))


@handles(ops.DELETE_QUEUE)
async def _delete_queue(caller: Caller, queue: str) -> None:
    await caller.delete_queue(queue)


@handles(ops.GET_QUEUE)
async def _get_queue(caller: Caller, queue: str) -> ops.Settings:
    return settings_of(await caller.get_queue(queue))


@handles(ops.LIST_QUEUES, bulky=True)
async def _list_queues(caller: Caller, _: None) -> list[ops.Settings]:
    return [settings_of(definition) for definition in await caller.list_queues()]


@handles(ops.STATS)
async def _stats(caller: Caller, queue: str) -> QueueStats:
    return await caller.stats(queue)


@handles(ops.SEND)
async def _send(caller: Caller, call: ops.Send) -> list[ops.Accepted]:
    messages = [sent.message(relayed=call.relays is not None) for sent in call.messages]
    return [
        ops.Accepted(result.message_id, result.sequence_number, result.duplicate)
        for result in await caller.send(call.queue, messages, call.request, call.relays)
    ]


@handles(ops.CANCEL_SCHEDULED)
async def _cancel_scheduled(caller: Caller, call: ops.ByNumber) -> None:
    await caller.cancel_scheduled(call.place.queue, call.sequence_numbers, call.request)


@handles(ops.RECEIVE, locks=True)
async def _receive(caller: Caller, call: ops.Receive) -> ops.Deliveries:
    found = await caller.receive(call.place.source(), call.max_messages, call.wait, call.request)
    return [Delivered.of(message) for message in found]


@handles(ops.RECEIVE_DEFERRED, locks=True)
async def _receive_deferred(caller: Caller, call: ops.ByNumber) -> ops.Deliveries:
    found = await caller.receive_deferred(call.place.source(), call.sequence_numbers, call.request)
    return [Delivered.of(message) for message in found]


@handles(ops.PEEK, bulky=True)
async def _peek(caller: Caller, call: ops.Peek) -> ops.Deliveries:
    found = await caller.peek(call.place.source(), call.max_messages, call.from_sequence_number)
    return [Delivered.of(message) for message in found]


@handles(ops.SETTLE)
async def _settle(caller: Caller, call: ops.Settle) -> None:
    settlement = Settlement(call.action, call.delay, call.reason, call.description)
    await caller.settle(call.place.source(), call.receipts, settlement, call.request)


@handles(ops.RENEW)
async def _renew(caller: Caller, call: ops.Renew) -> datetime:
    return await caller.renew(call.place.source(), call.receipt)


@handles(ops.ACCEPT_SESSION, locks=True)
async def _accept_session(caller: Caller, call: ops.AcceptSession) -> SessionLock | None:
    return await caller.accept_session(call.queue, call.session_id, call.wait, call.request)


@handles(ops.RENEW_SESSION)
async def _renew_session(caller: Caller, place: Place) -> datetime:
    return await caller.renew_session(place.source())


@handles(ops.CLOSE_SESSION)
async def _close_session(caller: Caller, call: ops.CloseSession) -> None:
    await caller.close_session(call.place.source(), call.failed, call.request)


@handles(ops.GET_STATE, bulky=True)
async def _get_state(caller: Caller, place: Place) -> bytes | None:
    return await caller.get_session_state(place.source())


@handles(ops.SET_STATE)
async def _set_state(caller: Caller, call: ops.SetState) -> None:
    await caller.set_session_state(call.place.source(), call.state, call.request)


@handles(ops.LIST_SESSIONS, bulky=True)
async def _list_sessions(caller: Caller, call: ops.ListSessions) -> list[str]:
    return await caller.list_sessions(call.queue, call.after, call.limit)


@handles(ops.PURGE)
async def _purge(caller: Caller, place: Place) -> int | None:
    return await caller.purge(place.source())


@handles(ops.REDRIVE)
async def _redrive(caller: Caller, call: ops.Redrive) -> int:
    return await caller.redrive(call.queue, call.message_ids)


@handles(ops.READ_HISTORY, bulky=True)
async def _read_history(caller: Caller, call: ops.ReadHistory) -> HistoryPage:
    return await caller.read_history(call.queue, call.query)


@handles(ops.QUEUE_AT)
async def _queue_at(caller: Caller, call: ops.QueueAt) -> ops.Past:
    past = await caller.queue_at(call.queue, call.time)
    return ops.Past(past.time, settings_of(past.definition), past.stats)


@handles(ops.REPLAY, bulky=True)
async def _replay(caller: Caller, call: ops.Replay) -> ReplayStep:
    return await caller.replay(call.queue, call.query)
