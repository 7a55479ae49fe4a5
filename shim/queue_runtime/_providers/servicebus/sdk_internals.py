"""Every use of the SDK's private API, each with the rule of the contract that needs it.

1. A property keeps its type, and a copy or a migration keeps the whole message. The SDK reads text
   as bytes and times as numbers, cannot send a 64-bit integer, and cuts a long time to live short.
2. No message is locked to a receiver that has stopped waiting, and a receive returns as soon as it
   has a message. The SDK leaves unused credit on its link, and lingers for more.
3. `release` uses up no delivery. The SDK has no call for it.
4. Only the service's clock judges a lock. The SDK also refuses by the local one.
5. A queue with sessions can be peeked at, and a lock outlives its link. The SDK makes these
   requests only through a receiver's link, which such a queue refuses.
6. An error says whether the call may have taken effect, and a session is free once it is closed.
   The SDK does not say when a link has ended.
7. A message leaves room for the envelope of a later copy. The SDK hides the link's size limit.
8. An expired token and throttling are retried, and a wrong key is not. The SDK drops the status
   with which the service refuses a token.
9. `accept_session` ends when its wait does. The SDK's keep-alive task delays each refusal by up to
   a second, and reads the socket behind a call's back, so we send the heartbeats instead.
10. A request for a missing queue raises `QueueNotFound`, and a session can be held for any number
    of requests. The SDK drops the reason why its request links failed, and gives them credit once.
"""

import asyncio
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import azure.servicebus
from azure.servicebus import ServiceBusReceivedMessage
from azure.servicebus.exceptions import ServiceBusError

from queue_runtime._protocols.amqp import types as t
from queue_runtime.errors import Unsupported

TESTED_VERSION = "7.15.0"

_TYPE_NAMES: dict[type, str] = {
    int: "LONG",
    bytes: "BINARY",
    t.Symbol: "SYMBOL",
    t.Timestamp: "TIMESTAMP",
    t.Float: "FLOAT",
    t.Byte: "BYTE",
    t.Short: "SHORT",
    t.UByte: "UBYTE",
    t.UShort: "USHORT",
    t.UInt: "UINT",
    t.ULong: "ULONG",
    list: "LIST",
    dict: "MAP",
    t.Array: "ARRAY",
    t.Described: "DESCRIBED",
}
_PRIVATE_NAMES = {
    "aio._transport._pyamqp_transport_async:PyamqpTransportAsync": "create_send_client_async "
    "create_receive_client_async create_mgmt_client_async mgmt_client_request_async "
    "to_outgoing_amqp_message",
    "aio:ServiceBusSender": "_amqp_transport",
    "aio:ServiceBusReceiver": "_amqp_transport _config _receive_context "
    "_further_pull_receive_timeout keep_alive_interval",
    "aio:ServiceBusSession": "_locked_until_utc",
    "_common.message:ServiceBusReceivedMessage": "_expiry",
    "_common._configuration:Configuration": "keep_alive use_tls",
    "_pyamqp.aio._client_async:ReceiveClientAsync": "open_async "
    "settle_messages_async await_outcome outcome_timeout _cbs_authenticator _connection _link "
    "_mgmt_links",
    "_pyamqp.aio._cbs_async:CBSAuthenticator": "_on_execute_operation_complete",
    "_pyamqp.aio._connection_async:Connection": "listen batch close",
    "_pyamqp.aio._receiver_async:ReceiverLink": "_incoming_transfer _incoming_flow _error "
    "_received_delivery_tags current_link_credit delivery_count detach flow get_state state "
    "remote_max_message_size drain",
    "_pyamqp.aio._management_operation_async:ManagementOperation": "_mgmt_link",
    "_pyamqp.aio._management_link_async:ManagementLink": "_request_link _response_link",
    "_pyamqp.constants:LinkState": "ATTACHED DETACH_SENT",
    "_pyamqp.types": "TYPE VALUE",
    "_pyamqp.types:AMQPTypes": " ".join(_TYPE_NAMES.values()),
}
"""The methods, attributes and keywords that this module uses, by the SDK's class that has them."""


def check_sdk() -> None:
    """Setting a name that the SDK has dropped would raise nothing, and break a rule later."""
    for place, names in _PRIVATE_NAMES.items():
        try:
            known = _names_in(pkgutil.resolve_name(f"azure.servicebus.{place}"))
        except (ImportError, AttributeError) as error:
            raise _unsuitable_sdk(place) from error
        if missing := [name for name in names.split() if name not in known]:
            raise _unsuitable_sdk(f"{', '.join(missing)} in {place}")


def _names_in(owner: object) -> set[object]:
    """An instance's attributes and a call's keywords show only in the code of the methods."""
    names: set[object] = set()
    for base in getattr(owner, "__mro__", [owner]):
        names.update(vars(base))
        for member in vars(base).values():
            if isinstance(member, str):
                names.add(member)
            elif inspect.isfunction(member):
                code = member.__code__
                names.update(code.co_names, code.co_varnames, code.co_consts)
                names.update(*(each for each in code.co_consts if type(each) is tuple))
    return names


def _unsuitable_sdk(missing: str) -> Unsupported:
    return Unsupported(
        f"azure-servicebus {azure.servicebus.__version__} lacks {missing}, which queue-runtime "
        f"needs. Install the version it was tested with: azure-servicebus=={TESTED_VERSION}"
    )


try:
    from azure.servicebus.aio._transport._pyamqp_transport_async import PyamqpTransportAsync
except ImportError as _error:
    raise _unsuitable_sdk("PyamqpTransportAsync") from _error

NO_KEEP_ALIVE: dict[str, Any] = {"keep_alive": 0}
"""Rule 9. It is an undocumented keyword, which a receiver with a link ignores."""

_NO_CONTENT = b"\x00\x53\x77\x40"
"""The SDK decodes this in place of each message, so one that it cannot read ends no link."""

_COUNT_MODULUS = 2**32
_REPLY_CREDIT = 1_000
_REFUSAL_READS = 20


def plain_tcp(is_emulator: bool) -> dict[str, Any]:
    """The undocumented keyword that the SDK derives from `UseDevelopmentEmulator`."""
    return {"use_tls": not is_emulator}


class _Typed(dict[str, Any]):
    """It can be a key of a map."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


def typed(kind: type, value: Any) -> dict[str, Any]:
    """Rule 1: the form in which the SDK takes a value that is to be encoded as that type."""
    return _Typed(TYPE=_TYPE_NAMES.get(kind), VALUE=value)


class Received(NamedTuple):
    handle: ServiceBusReceivedMessage
    """The SDK settles and renews by this. It has none of the content."""
    payload: bytes
    delivery: tuple[int, bytes] | None = None
    """Its id and tag, if it came on a link."""


class _Transport(PyamqpTransportAsync):
    """The SDK's own transport. It is used as a class, so each connection has a subclass."""

    has_link: ClassVar[bool]
    client: ClassVar[Any] = None
    payloads: ClassVar[list[bytes]]

    @classmethod
    def create_send_client_async(cls, config: Any, **options: Any) -> Any:
        return cls._adopt(super().create_send_client_async(config, **options))

    @classmethod
    def create_receive_client_async(cls, receiver: Any, **options: Any) -> Any:
        if cls.has_link:
            options["keep_alive_interval"] = 0  # Rule 9.
            return cls._adopt(super().create_receive_client_async(receiver, **options))
        # Rule 5. The SDK lists sessions through a client of this kind.
        shared = {k: options[k] for k in ("auth", "properties", "retry_policy", "client_name")}
        return cls._adopt(cls.create_mgmt_client_async(receiver._config, **shared))

    @classmethod
    def _adopt(cls, client: Any) -> Any:
        open_client = client.open_async

        async def open_and_keep_status(*arguments: Any, **options: Any) -> None:
            client.open_async = open_client
            await open_client(*arguments, **options)
            tokens = client._cbs_authenticator  # Rule 8.
            on_reply = tokens._on_execute_operation_complete
            tokens._on_execute_operation_complete = lambda *reply, **_: on_reply(*reply[:4])

        cls.client, client.open_async = client, open_and_keep_status
        return client

    @classmethod
    async def mgmt_client_request_async(
        cls, *arguments: Any, callback: Callable[..., Any], **options: Any
    ) -> Any:
        def keep_payloads(status: int, reply: Any, *rest: Any, **others: Any) -> Any:  # Rule 1.
            cls.payloads = []
            for entry in reply.value.get(b"messages", ()) if isinstance(reply.value, dict) else ():
                cls.payloads.append(entry[b"message"])
                entry[b"message"] = _NO_CONTENT
            return callback(status, reply, *rest, **others)

        try:
            result = await super().mgmt_client_request_async(
                *arguments, callback=keep_payloads, **options
            )
        except Exception as error:  # Rule 10.
            if not isinstance(error, ServiceBusError) and (reason := await cls._refusal()):
                raise reason from error
            raise
        for pair in cls._request_links():  # Rule 10.
            if pair._response_link.current_link_credit < _REPLY_CREDIT:
                pair._response_link._received_delivery_tags.clear()
                await pair._response_link.flow()
        return result

    @classmethod
    async def _refusal(cls) -> Exception | None:
        """The SDK gives up at a refused link's attach, and the reason is in a later frame."""
        links = [k for p in cls._request_links() for k in (p._response_link, p._request_link)]
        for _ in range(_REFUSAL_READS):
            reason: Exception | None = next((k._error for k in links if k._error), None)
            if reason or all(link.state.name == "ATTACHED" for link in links):
                return reason
            await cls.client._connection.listen()
        return None

    @classmethod
    def _request_links(cls) -> list[Any]:
        return [operation._mgmt_link for operation in cls.client._mgmt_links.values()]

    @staticmethod
    def to_outgoing_amqp_message(annotated_message: Any) -> Any:
        """Rule 1: keep the two times that carry a time to live, which the SDK would replace."""
        message = PyamqpTransportAsync.to_outgoing_amqp_message(annotated_message)
        given = annotated_message.properties
        if given is None or message.properties is None or not given.absolute_expiry_time:
            return message
        times = {name: given[name] for name in ("creation_time", "absolute_expiry_time")}
        return message._replace(properties=message.properties._replace(**times))


class _AlwaysReceiving(asyncio.Event):
    """Rule 2: the SDK would release what arrives during a drain, which could reorder a session."""

    def is_set(self) -> bool:
        return True


class Internals:
    """The private side of one of the SDK's senders or receivers. Make it before opening that."""

    def __init__(self, sdk: Any, *, has_link: bool) -> None:
        self._sdk = sdk
        self._transport: type[_Transport] = type("Transport", (_Transport,), {"has_link": has_link})
        sdk._amqp_transport = self._transport
        self._arrived: dict[bytes, tuple[int, bytes]] = {}

    @property
    def _link(self) -> Any:
        return self._transport.client._link

    @property
    def is_attached(self) -> bool:
        """Rule 6."""
        link = self._link
        return not self._transport.has_link or (link is not None and link.state.name == "ATTACHED")

    @property
    def link_error(self) -> str:
        """Rule 6: why the service ended the link, if it said."""
        description = getattr(getattr(self._link, "_error", None), "description", None)
        return description.decode(errors="replace") if isinstance(description, bytes) else ""

    @property
    def max_message_bytes(self) -> int | None:
        """Rule 7."""
        size: int | None = self._link.remote_max_message_size
        return size

    def with_payloads(self, handles: list[ServiceBusReceivedMessage]) -> list[Received]:
        """Rule 1, for the messages of the last peek or receive by sequence number."""
        payloads, self._transport.payloads = self._transport.payloads, []
        return list(map(Received, handles, payloads))

    def watch_link(self) -> None:
        """Rules 1 and 2: note each message's bytes, and the credit that a drain uses up."""
        link, parts = self._link, list[Any]()
        pass_on = link._incoming_transfer

        async def on_transfer(frame: Any) -> None:
            parts.append(frame)
            more, aborted = frame[5], frame[9]
            if more and not aborted:
                return
            first, payload = parts[0], b"".join(part[11] or b"" for part in parts)
            parts.clear()
            if aborted:
                return use_credit(1)
            self._arrived[bytes(first[2])] = first[1], payload
            await pass_on([*first[:5], False, *first[6:11], memoryview(_NO_CONTENT)])

        async def on_flow(frame: Any) -> None:
            handle, count = frame[4:6]
            if handle is not None and count is not None:
                advance = (count - link.delivery_count) % _COUNT_MODULUS
                if advance <= link.current_link_credit:
                    use_credit(advance)

        def use_credit(used: int) -> None:
            link.delivery_count = (link.delivery_count + used) % _COUNT_MODULUS
            link.current_link_credit -= used

        link._incoming_transfer, link._incoming_flow = on_transfer, on_flow
        self._sdk._receive_context = _AlwaysReceiving()
        self._sdk._further_pull_receive_timeout = 0

    @property
    def arrived(self) -> int:
        """How many messages have arrived on the link and have not been through `from_link`."""
        return len(self._arrived)

    def from_link(self, handle: ServiceBusReceivedMessage) -> Received:
        tag = handle.lock_token.bytes_le  # type: ignore[union-attr]
        delivery_id, payload = self._arrived.pop(tag)
        return Received(handle, payload, (delivery_id, tag))

    @property
    def has_credit(self) -> bool:
        return bool(self._link.current_link_credit > 0)

    async def start_drain(self, credit: int) -> None:
        """Rule 2: ask for what is ready, up to `credit`, and for the rest to be withdrawn."""
        await self._link.flow(link_credit=credit, drain=True)

    async def read(self) -> None:
        """Handle one frame, or return after the socket's timeout."""
        await self._transport.client._connection.listen()
        self._link.get_state()  # This raises the error with which the service ended the link.
        await asyncio.sleep(0)  # On a half-closed connection the SDK returns without yielding.

    async def send_heartbeat(self) -> None:
        """Rule 9. The SDK sends one only if it is due, and reads nothing."""
        await self._transport.client._connection.listen(batch=0)

    async def release(self, message: Received, confirm_within: float | None) -> None:
        """Rule 3."""
        await self._transport.client.settle_messages_async(
            *message.delivery or (),
            "released",
            await_outcome=confirm_within is not None,
            outcome_timeout=confirm_within,
        )

    def ignore_local_clock(self, handle: ServiceBusReceivedMessage | None = None) -> None:
        """Rule 4: forget when the lock on that message, or on the session, ends."""
        if handle is None:
            self._sdk.session._locked_until_utc = None
        else:
            handle._expiry = None

    async def detach(self) -> None:
        """Rule 6: end the link, and wait until the service has."""
        await self._link.detach(close=True)
        while self._link.state.name == "DETACH_SENT":
            await self.read()

    async def close_socket(self) -> None:
        """The SDK's `close` misses a connection whose opening was cut off."""
        if (client := self._transport.client) and client._connection:
            await client._connection.close()
