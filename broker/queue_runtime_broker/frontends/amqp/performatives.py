"""The bodies of frames, and the composites inside them, field for field as AMQP 1.0 has them."""

from typing import Any

from queue_runtime._protocols.amqp.composite import (
    composite,
    symbol,
    ubyte,
    uint,
    ulong,
    ushort,
)
from queue_runtime._protocols.amqp.errors import AmqpError

SENDER, RECEIVER = False, True
SEND_UNSETTLED, SEND_SETTLED, SEND_MIXED = 0, 1, 2
SASL_OK, SASL_REFUSED = 0, 1

Fields = dict[Any, Any]


@composite(0x1D, "error")
class Error:
    condition: symbol
    description: str | None = None
    info: Fields | None = None


def error_of(failure: AmqpError | None) -> Error | None:
    return None if failure is None else Error(failure.condition, failure.description)


@composite(0x10, "open")
class Open:
    container_id: str = ""
    hostname: str | None = None
    max_frame_size: uint = 2**32 - 1
    channel_max: ushort = 2**16 - 1
    idle_time_out: uint | None = None
    outgoing_locales: Any = None
    incoming_locales: Any = None
    offered_capabilities: Any = None
    desired_capabilities: Any = None
    properties: Fields | None = None


@composite(0x11, "begin")
class Begin:
    remote_channel: ushort | None = None
    next_outgoing_id: uint = 0
    incoming_window: uint = 0
    outgoing_window: uint = 0
    handle_max: uint = 2**32 - 1
    offered_capabilities: Any = None
    desired_capabilities: Any = None
    properties: Fields | None = None


@composite(0x28, "source")
class Source:
    address: str | None = None
    durable: Any = None
    expiry_policy: Any = None
    timeout: Any = None
    dynamic: Any = None
    dynamic_node_properties: Any = None
    distribution_mode: Any = None
    filter: Fields | None = None
    default_outcome: Any = None
    outcomes: Any = None
    capabilities: Any = None


@composite(0x29, "target")
class Target:
    address: str | None = None
    durable: Any = None
    expiry_policy: Any = None
    timeout: Any = None
    dynamic: Any = None
    dynamic_node_properties: Any = None
    capabilities: Any = None


@composite(0x30, "coordinator")
class Coordinator:
    capabilities: Any = None


@composite(0x12, "attach")
class Attach:
    name: str
    handle: uint
    role: bool
    snd_settle_mode: ubyte = SEND_MIXED
    rcv_settle_mode: ubyte = 0
    source: Source | None = None
    target: Any = None
    """A `Target`, or the `Coordinator` of transactions."""
    unsettled: Fields | None = None
    incomplete_unsettled: bool = False
    initial_delivery_count: uint | None = None
    max_message_size: ulong | None = None
    offered_capabilities: Any = None
    desired_capabilities: Any = None
    properties: Fields | None = None


@composite(0x13, "flow")
class Flow:
    next_incoming_id: uint | None = None
    incoming_window: uint = 0
    next_outgoing_id: uint = 0
    outgoing_window: uint = 0
    handle: uint | None = None
    delivery_count: uint | None = None
    link_credit: uint | None = None
    available: uint | None = None
    drain: bool = False
    echo: bool = False
    properties: Fields | None = None


@composite(0x14, "transfer")
class Transfer:
    handle: uint
    delivery_id: uint | None = None
    delivery_tag: bytes | None = None
    message_format: uint | None = None
    settled: bool | None = None
    more: bool = False
    rcv_settle_mode: ubyte | None = None
    state: Any = None
    resume: bool = False
    aborted: bool = False
    batchable: bool = False


@composite(0x15, "disposition")
class Disposition:
    role: bool
    first: uint
    last: uint | None = None
    settled: bool = False
    state: Any = None
    batchable: bool = False


@composite(0x16, "detach")
class Detach:
    handle: uint
    closed: bool = False
    error: Error | None = None


@composite(0x17, "end")
class End:
    error: Error | None = None


@composite(0x18, "close")
class Close:
    error: Error | None = None


@composite(0x23, "received")
class Received:
    section_number: uint = 0
    section_offset: ulong = 0


@composite(0x24, "accepted")
class Accepted:
    pass


@composite(0x25, "rejected")
class Rejected:
    error: Error | None = None


@composite(0x26, "released")
class Released:
    pass


@composite(0x27, "modified")
class Modified:
    delivery_failed: bool | None = None
    undeliverable_here: bool | None = None
    message_annotations: Fields | None = None


Outcome = Accepted | Rejected | Released | Modified


@composite(0x31, "declare")
class Declare:
    global_id: Any = None


@composite(0x32, "discharge")
class Discharge:
    txn_id: bytes
    fail: bool = False


@composite(0x33, "declared")
class Declared:
    txn_id: bytes


@composite(0x34, "transactional-state")
class TransactionalState:
    txn_id: bytes
    outcome: Any = None


@composite(0x40, "sasl-mechanisms")
class SaslMechanisms:
    mechanisms: Any


@composite(0x41, "sasl-init")
class SaslInit:
    mechanism: symbol
    initial_response: bytes | None = None
    hostname: str | None = None


@composite(0x44, "sasl-outcome")
class SaslOutcome:
    code: ubyte
    additional_data: bytes | None = None
