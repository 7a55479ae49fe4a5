"""One of the SDK's connections, made safe to share between tasks.

The SDK connects, authenticates, attaches and encodes. But it makes each caller poll the socket
under a lock that also blocks writes, checks lock expiry by the local clock, and leaves unused
credit on a link. So here one task does all the reading, and a write never yields.

This uses the SDK's private API, which is why its minor version is pinned.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from azure.servicebus._pyamqp._encode import encode_frame
from azure.servicebus._pyamqp.constants import CbsAuthState, ConnectionState, LinkState
from azure.servicebus._pyamqp.message import Message, Properties
from azure.servicebus.aio._async_utils import create_authentication

from queue_runtime._providers.protocol import ProviderOptions
from queue_runtime._providers.servicebus import codec, limits
from queue_runtime._providers.servicebus.failures import in_doubt, refusal, translated, unanswered
from queue_runtime.errors import QueueError

_KEEP_ALIVE_SECONDS = 5
_CLOSE_SECONDS = 5
_LONGEST_MIN_WAIT_SECONDS = 1
_REPLY_CREDIT = 1_000

Frame = Any
"""The fields of an AMQP performative, by position."""


class EntityConnection:
    """A connection to one entity, and its `$management` node. Subclasses add a link."""

    def __init__(self, endpoint: Any, path: str, options: ProviderOptions) -> None:
        self.path = path
        self.failure: QueueError | None = None
        self.is_closing = False
        self.users = 0
        self.used_at = time.monotonic()
        self.min_wait = 0.0
        """How long the service may need to deliver a ready message, estimated from connect time."""
        self._endpoint = endpoint
        self._options = options
        self._handler: Any = None
        self._connection: Any = None
        self._session: Any = None
        self._link: Any = None
        self._tasks: list[asyncio.Task[None]] = []
        self._progress = asyncio.Event()
        self._outcomes: dict[int, asyncio.Future[Any]] = {}
        self._loop = asyncio.get_running_loop()

    @property
    def is_usable(self) -> bool:
        return self.failure is None and not self.is_closing

    async def open(self) -> None:
        """The caller must call `close` afterwards, even if this fails."""
        try:
            async with asyncio.timeout(self._options.connect_timeout):
                await self._connect()
                while not await self._handler.auth_complete_async():
                    pass
            # Each request would renew the token too, and fail on meeting a renewal in progress.
            self._handler.auth_complete_async = _is_authenticated
            self.min_wait = min(2 * (time.monotonic() - self.used_at), _LONGEST_MIN_WAIT_SECONDS)
            await self._attach()
        except Exception as error:
            failure = translated(error, self.path)
            raise failure from failure.__cause__

    async def _connect(self) -> None:
        authentication = await create_authentication(self._endpoint)  # type: ignore[no-untyped-call]
        self._endpoint._create_handler(authentication)
        handler = self._handler = self._endpoint._handler
        handler._keep_alive_interval = 0
        await handler.open_async()
        self._connection, self._session = handler._connection, handler._session
        self._writer = self._connection._transport.writer
        self._connection._transport.write = self._write
        self._connection.listen = self._listen
        # The SDK discards a refused token's status if it is also given the error condition.
        note_reply = handler._cbs_authenticator._on_execute_operation_complete
        handler._cbs_authenticator._on_execute_operation_complete = lambda *reply, **_: note_reply(
            *reply[:4]
        )
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._keep_alive())]

    async def _attach(self) -> None:
        pass

    async def _attach_link(self, prepare: Callable[[Any], None], wait: float = 0) -> None:
        await self._handler._client_ready_async()
        self._link = self._handler._link
        prepare(self._link)
        # The SDK shows every disposition to every link, though each direction has its own ids.
        self._show_disposition = self._session._incoming_disposition
        self._session._incoming_disposition = self._on_disposition
        async with asyncio.timeout(wait + self._options.operation_timeout):
            await self._until(lambda: self._link.state is LinkState.ATTACHED)

    async def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    def _send_frames(self, *frames: Any) -> None:
        if self.failure is None:
            channel = self._session.channel.to_bytes(2)
            encoded: Iterator[Any] = map(encode_frame, frames)
            self._writer.write(b"".join(head + channel + body for head, body in encoded))

    async def _read(self) -> None:
        connection, session = self._connection, self._session
        window = session.outgoing_window
        try:
            # The SDK notes no error when the service ends the AMQP session, and with it the links.
            while connection.state is not ConnectionState.END and connection._outgoing_endpoints:
                session.outgoing_window = window  # The SDK would count it down past zero.
                await connection._read_frame(wait=True)
                if error := connection._error or (self._link and self._link._error):
                    raise error
                self._wake()
            raise ConnectionError("the connection was closed")
        except Exception as error:
            self.fail(error)

    def _wake(self) -> None:
        self._progress.set()
        self._progress.clear()

    async def _listen(self, *_: object, **__: object) -> None:
        """Replace the SDK's read. Its polling loops need this to return periodically."""
        self.check()
        timer = self._loop.call_later(0.2, self._wake)
        try:
            await self._progress.wait()
        finally:
            timer.cancel()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.check()
            await self._progress.wait()

    async def _keep_alive(self) -> None:
        """Renew the token and send heartbeats, until the connection has long been idle."""
        try:
            while self.users or time.monotonic() - self.used_at < limits.FORGET_SECONDS:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                await self._connection._get_remote_timeout(time.time())
                await self._renew_token()
            await self._close_gracefully()
            raise ConnectionError("the connection was idle")
        except Exception as error:
            self.fail(error)

    async def _renew_token(self) -> None:
        authenticator = self._handler._cbs_authenticator
        old = authenticator._expires_on, authenticator._refresh_window
        with suppress(QueueError, TimeoutError):
            async with asyncio.timeout(self._options.connect_timeout):
                await authenticator.handle_token()
                await self._until(lambda: authenticator.auth_state is not CbsAuthState.IN_PROGRESS)
        if authenticator.auth_state is not CbsAuthState.OK:  # The old token is still valid.
            authenticator.auth_state = CbsAuthState.OK
            authenticator._expires_on, authenticator._refresh_window = old

    def check(self) -> None:
        if self.failure is not None:
            raise translated(self.failure, self.path)

    def fail(self, error: BaseException) -> None:
        """End the connection, and tell everyone who waits on it."""
        self.failure = self.failure or translated(error, self.path)
        for task in self._tasks:
            task.cancel()
        connection = self._handler and self._handler._connection
        if connection and (writer := connection._transport.writer):
            writer.transport.abort()
        for outcome in self._outcomes.values():
            if not outcome.done():
                outcome.set_result(None)
        self._outcomes.clear()
        self._wake()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self.check()
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.used_at = time.monotonic()

    @contextmanager
    def _awaiting_answer(self) -> Iterator[None]:
        """A service that does not answer in time is taken to be gone."""
        with self._in_use():
            timeout_seconds = self._options.operation_timeout
            timer = self._loop.call_later(timeout_seconds, self.fail, TimeoutError())
            try:
                yield
            finally:
                timer.cancel()

    def _expect(self, delivery_id: int) -> asyncio.Future[Any]:
        """The state in which the service settles a delivery; None if the connection ends first."""
        outcome = self._outcomes[delivery_id] = self._loop.create_future()
        return outcome

    async def _on_disposition(self, frame: Frame) -> None:
        role, first, last, settled, state = frame[:5]
        if bool(role) == bool(self._link.role):
            await self._show_disposition(frame)
        elif settled:
            ids = (
                [first]
                if last in (None, first)
                else [n for n in self._outcomes if first <= n <= last]
            )
            for delivery_id in ids:
                outcome = self._outcomes.pop(delivery_id, None)
                if outcome is not None and not outcome.done():
                    outcome.set_result(state or {})

    def _problem_with(self, state: Mapping[str, Any] | None, expected: str) -> QueueError | None:
        if state is None:
            return unanswered(self.failure or ConnectionError(), self.path)
        if error := next(iter(state.get("rejected") or ()), None):
            return in_doubt(refusal(self.path, error[0], error[1] if len(error) > 1 else None))
        if expected not in state:
            return in_doubt(refusal(self.path, None, f"the outcome was not {expected!r}"))
        return None

    async def request(self, operation: str, arguments: Mapping[str, Any]) -> Mapping[bytes, Any]:
        """Call `$management`. A reply with no content is empty."""
        node = f"{self.path}/$management"
        timeout_ms = self._options.operation_timeout * 1000
        details: dict[str | bytes, Any] = {"com.microsoft:server-timeout": codec.uint(timeout_ms)}
        if self._link is not None:
            details["associated-link-name"] = self._link.name
        message = Message(
            properties=Properties(reply_to=node),
            application_properties=details,
            value=arguments,
        )
        with self._awaiting_answer():
            try:
                status, description, reply = await self._handler.mgmt_request_async(
                    message,
                    operation=f"com.microsoft:{operation}",
                    operation_type="entity-mgmt",
                    node=node.encode(),
                )
                await self._top_up_replies()
            except Exception as error:
                self.fail(self._management_link_error() or error)
                failure = unanswered(self.failure or error, self.path)
                raise failure from failure.__cause__
        if status in (200, 202, 204):
            return reply.value or {}
        condition = reply.application_properties.get(b"errorCondition")
        raise in_doubt(refusal(self.path, condition, description, status))

    def _management_links(self) -> Iterator[Any]:
        return (operation._mgmt_link for operation in self._handler._mgmt_links.values())

    async def _top_up_replies(self) -> None:
        # The SDK grants credit for replies once, and keeps each reply's tag for ever.
        for pair in self._management_links():
            pair._response_link._received_delivery_tags.clear()
            if pair._response_link.current_link_credit < _REPLY_CREDIT:
                await pair._response_link.flow()

    def _management_link_error(self) -> Exception | None:
        """The SDK reports only that the links failed, and leaves the reason on them."""
        pairs = self._management_links()
        return next((p._response_link._error or p._request_link._error for p in pairs), None)

    async def detach(self) -> None:
        """End the link, and wait until the service has."""
        self.is_closing = True
        link = self._link
        if self.failure is None and link is not None:
            try:
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._finish()
                    await link.detach(close=True)
                    await self._until(lambda: link.state is not LinkState.DETACH_SENT)
            except (QueueError, TimeoutError) as error:
                self.fail(error)

    async def _finish(self) -> None:
        pass

    async def _close_gracefully(self) -> None:
        await self.detach()
        if self.failure is None and self._tasks:
            await self._connection._outgoing_close()
            self._connection.state = ConnectionState.CLOSE_SENT
            await asyncio.wait(self._tasks[:1], timeout=_CLOSE_SECONDS)

    async def close(self) -> None:
        try:
            with suppress(Exception):
                await self._close_gracefully()
        finally:
            self.fail(ConnectionError("the connection was closed"))
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _is_authenticated() -> bool:
    return True
