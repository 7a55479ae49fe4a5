"""Refusing, before it is decoded, a large socket call that would take too much memory.

Where a field may hold any type, one byte of MessagePack can decode to about seventy.
"""

from typing import Annotated

from msgspec import Meta, Raw, msgpack

from queue_runtime._model.limits import MAX_BATCH_MESSAGES, MAX_PROPERTIES, MIB
from queue_runtime._protocols.native.operation import Operation
from queue_runtime._protocols.native.records import FRAME_BYTES, MAX_CALL_BYTES, Payload
from queue_runtime._protocols.native.values import Batch, Value
from queue_runtime.errors import InvalidArgument, MessageTooLarge

_LARGEST_CALLS = {
    "send": MAX_CALL_BYTES,
    "set_session_state": MAX_CALL_BYTES,
    "transact": MAX_CALL_BYTES,
    "try_routes": MAX_CALL_BYTES,
    "redrive": 8 * MIB,
}
_MAP_AND_ARRAY_MARKS = frozenset([*range(0x80, 0xA0), *range(0xDC, 0xE0)])


class _SentOutline(Value):
    """A `Sent`, as far as its properties."""

    body: Raw
    message_id: Raw
    session_id: Raw
    correlation_id: Raw
    content_type: Raw
    subject: Raw
    reply_to: Raw
    properties: Annotated[dict[str, Raw], Meta(max_length=MAX_PROPERTIES)] | None


class _SendOutline(Value):
    queue: Raw
    messages: Batch[_SentOutline]


class _StepOutline(Value):
    tag: str
    place: Raw
    items: Raw


class _TransactionOutline(Value):
    steps: Batch[_StepOutline]


_decode_outline = msgpack.Decoder(_SendOutline).decode
_decode_transaction = msgpack.Decoder(_TransactionOutline).decode
_decode_messages = msgpack.Decoder(Batch[_SentOutline]).decode
_decode_items = msgpack.Decoder(Batch[Raw]).decode


def check_size(operation: Operation, payload: Payload) -> None:
    if len(payload) <= FRAME_BYTES:
        return
    if len(payload) > (limit := _LARGEST_CALLS.get(operation.name, FRAME_BYTES)):
        raise MessageTooLarge(f"the call has {len(payload):,} bytes; the limit is {limit:,}")
    if operation.name in ("send", "try_routes"):
        _check_properties(_decode_outline(payload).messages)
    elif operation.name == "transact":
        _check_steps(_decode_transaction(payload).steps)


def _check_steps(steps: list[_StepOutline]) -> None:
    count = 0
    for step in steps:
        count += 1 if step.tag == "set_state" else len(_decode_items(step.items))
        if count > MAX_BATCH_MESSAGES:
            raise InvalidArgument(
                f"a transaction takes at most {MAX_BATCH_MESSAGES:,} sends, settlements and "
                "other changes"
            )
        if step.tag == "send":
            _check_properties(_decode_messages(step.items))


def _check_properties(messages: list[_SentOutline]) -> None:
    for message in messages:
        for name, value in (message.properties or {}).items():
            if memoryview(value)[0] in _MAP_AND_ARRAY_MARKS:
                raise InvalidArgument(f"property {name[:100]!r} is a list or a map")
