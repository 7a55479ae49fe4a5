"""The routes of the HTTP API, each of which calls the table of operations.

A route is written out only if its JSON differs from its operation's signature.
"""

import inspect
from importlib.metadata import version
from typing import Any, cast

import msgspec

from queue_runtime._model.arguments import Action, Settlement
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.failures import abandoning
from queue_runtime._model.messages import Message, SendResult
from queue_runtime_broker.frontends.common.documents import QueueSettings
from queue_runtime_broker.frontends.native import shapes
from queue_runtime_broker.frontends.native.authorized_broker import RIGHTS
from queue_runtime_broker.frontends.native.long_polls import Interrupted
from queue_runtime_broker.frontends.native.routing import QUEUE_PATH, ROUTES, HttpCall, Route, route
from queue_runtime_broker.operations.entries import ENTRIES, TableEntry

VERSION = version("queue-runtime")
OPENAPI_PATH = "/v1/openapi.json"


@route("GET", "/v1", None)
async def about(call: HttpCall, _: shapes.Nothing) -> shapes.About:
    """Show the server's version and limits."""
    limits = call.broker.capabilities.limits
    return shapes.About("queue-runtime", VERSION, OPENAPI_PATH, limits)


@route("GET", "/v1/queues")
async def list_queues(call: HttpCall, _: shapes.Nothing) -> shapes.Queues:
    """List the queues that the key has rights on."""
    return shapes.Queues(await call.broker.list_queues())


@route("PUT", QUEUE_PATH)
async def create_queue(call: HttpCall, settings: QueueSettings) -> QueueDefinition:
    """Create a queue. It is no error if an equal one exists."""
    definition = settings.applied_to(QueueDefinition(call.queue))
    await call.broker.create_queue(definition)
    return definition


@route("GET", QUEUE_PATH)
async def get_queue(call: HttpCall, _: shapes.Nothing) -> QueueDefinition:
    """Show a queue's settings."""
    return await call.broker.get_queue(call.queue)


@route("PATCH", QUEUE_PATH, "change_queue")
async def update_queue(call: HttpCall, settings: QueueSettings) -> QueueDefinition:
    """Change the given settings and keep the others."""
    return await call.broker.change_queue(call.queue, msgspec.to_builtins(settings))


@route("DELETE", QUEUE_PATH)
async def delete_queue(call: HttpCall, _: shapes.Nothing) -> None:
    """Delete a queue with its messages."""
    await call.broker.delete_queue(call.queue)


@route("POST", f"{QUEUE_PATH}/send", raw_body=True, idempotency_key=True)
async def send(call: HttpCall, fields: shapes.MessageFields) -> SendResult:
    """Send the request's body as one message."""
    if fields.content_type is None:
        fields.content_type = call.content_type
    return (await _send(call, [fields.with_body(call.body)]))[0]


@route("POST", f"{QUEUE_PATH}/send-batch", "send", takes_bodies=True, idempotency_key=True)
async def send_batch(call: HttpCall, batch: shapes.SendBatch) -> shapes.SendResults:
    """Send all of the messages, or none."""
    return shapes.SendResults(await _send(call, batch.checked_messages()))


async def _send(call: HttpCall, messages: list[Message]) -> list[SendResult]:
    return await call.broker.send(call.queue, messages, call.request_to_send(messages))


@route("POST", f"{QUEUE_PATH}/receive", idempotency_key=True)
async def receive(call: HttpCall, wanted: shapes.Receive) -> shapes.Deliveries:
    """Lock and return messages, waiting up to `wait` seconds for the first."""
    source = wanted.source(call.queue)
    try:
        found = await call.broker.receive(source, wanted.max_messages, wanted.wait, call.request())
    except Interrupted:
        found = []
    return await shapes.Deliveries.of(found)


@route("POST", f"{QUEUE_PATH}/receive-deferred", idempotency_key=True)
async def receive_deferred(call: HttpCall, wanted: shapes.ReceiveDeferred) -> shapes.Deliveries:
    """Lock and return deferred messages."""
    source = wanted.source(call.queue)
    found = await call.broker.receive_deferred(source, wanted.sequence_numbers, call.request())
    return await shapes.Deliveries.of(found)


@route("GET", f"{QUEUE_PATH}/peek")
async def peek(call: HttpCall, wanted: shapes.Peek) -> shapes.Deliveries:
    """Return messages in any state without locking them."""
    source = wanted.source(call.queue)
    found = await call.broker.peek(source, wanted.max_messages, wanted.from_sequence_number)
    return await shapes.Deliveries.of(found)


@route("POST", f"{QUEUE_PATH}/complete", "settle", idempotency_key=True)
async def complete(call: HttpCall, held: shapes.Settle) -> None:
    """Remove messages that have been dealt with."""
    await _settle(call, held, Settlement(Action.COMPLETE))


@route("POST", f"{QUEUE_PATH}/abandon", "settle", idempotency_key=True)
async def abandon(call: HttpCall, held: shapes.Abandon) -> None:
    """Give messages back as failed, to be delivered again after `delay` seconds."""
    await _settle(call, held, abandoning(held.delay, held.reason))


@route("POST", f"{QUEUE_PATH}/release", "settle", idempotency_key=True)
async def release(call: HttpCall, held: shapes.Settle) -> None:
    """Give messages back without using up a delivery."""
    await _settle(call, held, Settlement(Action.RELEASE))


@route("POST", f"{QUEUE_PATH}/defer", "settle", idempotency_key=True)
async def defer(call: HttpCall, held: shapes.Settle) -> None:
    """Set messages aside until they are asked for by sequence number."""
    await _settle(call, held, Settlement(Action.DEFER))


@route("POST", f"{QUEUE_PATH}/dead-letter", "settle", idempotency_key=True)
async def dead_letter(call: HttpCall, held: shapes.DeadLetter) -> None:
    """Move messages to the dead letters."""
    await _settle(call, held, Settlement(Action.DEAD_LETTER, 0, held.reason, held.description))


async def _settle(call: HttpCall, held: shapes.Settle, settlement: Settlement) -> None:
    source = held.source(call.queue)
    await call.broker.settle_receipts(source, held.all_receipts(), settlement, call.request())


@route("POST", f"{QUEUE_PATH}/renew")
async def renew(call: HttpCall, held: shapes.Renew) -> shapes.Renewed:
    """Extend a message's lock."""
    return shapes.Renewed(await call.broker.renew_receipt(held.source(call.queue), held.receipt))


@route("POST", f"{QUEUE_PATH}/redrive")
async def redrive(call: HttpCall, chosen: shapes.Redrive) -> shapes.Count:
    """Move dead letters back to the queue."""
    return shapes.Count(await call.broker.redrive(call.queue, chosen.message_ids))


@route("GET", f"{QUEUE_PATH}/sessions")
async def list_sessions(call: HttpCall, page: shapes.ListSessions) -> shapes.SessionIds:
    """List the sessions that have messages or state, or with `halted` those that are halted."""
    found = await call.broker.list_sessions(call.queue, page.after, page.limit, page.halted)
    return shapes.SessionIds(found)


@route("POST", f"{QUEUE_PATH}/sessions/accept", idempotency_key=True)
async def accept_session(call: HttpCall, wanted: shapes.AcceptSession) -> shapes.AcceptedSession:
    """Lock a session, waiting up to `wait` seconds for one."""
    request = call.request()
    try:
        lock = await call.broker.accept_session(call.queue, wanted.session_id, wanted.wait, request)
    except Interrupted:
        lock = None
    if lock is None:
        return shapes.AcceptedSession(None)
    return shapes.AcceptedSession(
        shapes.HeldSession(lock.session_id, lock.token, lock.locked_until)
    )


@route("POST", f"{QUEUE_PATH}/sessions/renew")
async def renew_session(call: HttpCall, session: shapes.InSession) -> shapes.Renewed:
    """Extend a session's lock."""
    return shapes.Renewed(await call.broker.renew_session(session.source(call.queue)))


@route("POST", f"{QUEUE_PATH}/sessions/close", idempotency_key=True)
async def close_session(call: HttpCall, session: shapes.CloseSession) -> None:
    """Free a session, giving back its unsettled messages."""
    await call.broker.close_session(session.source(call.queue), session.failed, call.request())


@route("POST", f"{QUEUE_PATH}/sessions/get-state")
async def get_session_state(call: HttpCall, session: shapes.InSession) -> shapes.State:
    """Return a session's state."""
    state = await call.broker.get_session_state(session.source(call.queue))
    return await shapes.State.of(state)


@route("POST", f"{QUEUE_PATH}/sessions/set-state", takes_bodies=True, idempotency_key=True)
async def set_session_state(call: HttpCall, session: shapes.SetState) -> None:
    """Replace a session's state."""
    source = session.source(call.queue)
    await call.broker.set_session_state(source, session.new_state(), call.request())


def _add_route_for(entry: TableEntry, method: str, path: str) -> None:
    """The path gives the queue, `Idempotency-Key` the request, and JSON the other arguments."""
    signature = inspect.signature(entry.method)
    _, first, *others = signature.parameters.values()
    takes_source, takes_request = first.name == "source", "request" in signature.parameters
    fields: list[Any] = [
        (
            each.name,
            each.annotation,
            msgspec.NODEFAULT if each.default is each.empty else each.default,
        )
        for each in others
        if each.name != "request"
    ]
    shape: type[shapes.Arguments] = shapes.Nothing
    if takes_source:
        shape = shapes.Reader if entry.right == "listen" else shapes.Side
    name = entry.operation.name
    if fields:
        title = name.title().replace("_", "")
        shape = cast(Any, msgspec.defstruct(title, fields, bases=(shape,), kw_only=True))
    is_count = signature.return_annotation is int

    async def run(call: HttpCall, given: Any) -> Any:
        arguments = [given.source(call.queue) if takes_source else call.queue]
        for each in others:
            arguments.append(
                call.request() if each.name == "request" else getattr(given, each.name)
            )
        result = await call.broker.call(entry, arguments)
        return shapes.Count(result) if is_count else result

    ROUTES.setdefault(path, {})[method] = Route(
        method,
        path,
        RIGHTS[name],
        run,
        name,
        inspect.getdoc(entry.method) or "",
        shape,
        shapes.Count if is_count else signature.return_annotation,
        raw_body=False,
        takes_bodies=False,
        idempotency_key=takes_request,
    )


for _entry in ENTRIES.values():
    if _entry.route is not None:
        _method, _action = _entry.route.split()
        _add_route_for(_entry, _method, f"{QUEUE_PATH}/{_action}")
