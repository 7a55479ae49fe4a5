"""Taking messages from a source queue, and holding them until the target has them.

A lock that a crash leaves behind costs its message a delivery, and on SQS so does giving
it back. So that neither makes a dead letter, the queue's delivery limit is lifted during a move.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.protocol import Action, Settlement, Source
from queue_runtime.errors import (
    BatchFailed,
    LockLost,
    MessageNotFound,
    QueueError,
    Unsupported,
)
from queue_runtime.migration import items
from queue_runtime.migration.endpoint import Side
from queue_runtime.migration.items import Kind, Parcel

LIFT = 1_000_000_000
"""Added to the limit, which so carries its own value through a crash."""
_LIFTABLE = 1_000_000


class Hold(ABC):
    """Locks at the source, renewed until they are given back."""

    def __init__(self, lock_seconds: float) -> None:
        self.parcels: list[Parcel] = []
        self._renewing = asyncio.create_task(self._keep(max(0.05, lock_seconds / 3)))

    @property
    def lost(self) -> bool:
        return self._renewing.done()

    async def complete(self, arrived: Sequence[Parcel]) -> None:
        held, done = self.parcels, set(arrived)
        self.parcels = [parcel for parcel in held if parcel not in done]
        try:
            await self._complete([parcel for parcel in held if parcel in done])
        except BaseException as error:
            self.parcels = held
            if isinstance(error, BatchFailed) and any(
                isinstance(outcome, LockLost) for outcome in error.outcomes
            ):
                raise LockLost(str(error)) from error
            raise

    async def end(self) -> None:
        """Where this fails, the messages come back when their locks run out."""
        self._renewing.cancel()
        with contextlib.suppress(QueueError):
            await self._give_back()

    async def _keep(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            held = self.parcels
            try:
                await self._renew(held)
            except LockLost:
                # A renewal may cross with the completion of some of its messages.
                if held is self.parcels:
                    return
            except QueueError:
                continue

    @abstractmethod
    async def _complete(self, arrived: list[Parcel]) -> None: ...

    @abstractmethod
    async def _renew(self, held: list[Parcel]) -> None: ...

    @abstractmethod
    async def _give_back(self) -> None: ...


class ProviderHold(Hold):
    """Some of a queue's messages or dead letters, or a whole session."""

    def __init__(self, side: Side, source: Source, lock_seconds: float) -> None:
        super().__init__(lock_seconds)
        self.source = source
        self._side = side

    def add(self, messages: Sequence[ReceivedMessage], kind: Kind) -> list[Parcel]:
        taken = [items.received(self.source.queue, message, kind) for message in messages]
        self.parcels = self.parcels + taken
        return taken

    async def receive(self, most: int) -> list[Parcel]:
        """More of the session."""
        wait = self._side.traits.session_wait_seconds
        receive = self._side.provider.receive
        messages = await self._side.ask(lambda request: receive(self.source, most, wait, request))
        return self.add(messages, Kind.WAITING)

    async def receive_deferred(self, numbers: Sequence[int]) -> list[Parcel]:
        """Those that are still there."""
        receive = self._side.provider.receive_deferred
        try:
            messages = await self._side.ask(lambda request: receive(self.source, numbers, request))
        except MessageNotFound:
            if len(numbers) == 1:
                return []
            return [parcel for n in numbers for parcel in await self.receive_deferred([n])]
        return self.add(messages, Kind.DEFERRED)

    async def _complete(self, arrived: list[Parcel]) -> None:
        messages, settle = [parcel.message for parcel in arrived], self._side.provider.settle
        await self._side.ask(
            lambda r: settle(self.source, messages, Settlement(Action.COMPLETE), r)
        )

    async def _renew(self, held: list[Parcel]) -> None:
        provider = self._side.provider
        if self.source.session is not None:
            await provider.renew_session(self.source)
            return
        renewals = (provider.renew(self.source, parcel.message) for parcel in held)
        for outcome in await asyncio.gather(*renewals, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _give_back(self) -> None:
        provider = self._side.provider
        with self._side.connection.requests.borrow() as request:
            if self.source.session is not None:
                await provider.close_session(self.source, False, request)
            elif self.parcels:
                action = Action.DEFER if self.parcels[0].kind is Kind.DEFERRED else Action.RELEASE
                messages = [parcel.message for parcel in self.parcels]
                await provider.settle(self.source, messages, Settlement(action), request)


class Origin(ABC):
    """A source queue. `definition` has the delivery limit as its owner set it."""

    def __init__(self, side: Side, definition: QueueDefinition, was_left_lifted: bool) -> None:
        self.side = side
        self.definition = definition
        self.was_left_lifted = was_left_lifted
        self.queue = side.connection.full_name(definition.name)
        self.lock_seconds = definition.lock_duration
        self.shares_dead_letters_with: Sequence[str] = ()
        self.lacks_its_state = False

    @abstractmethod
    async def take(self, most: int, *, dead: bool) -> Hold | None: ...

    @abstractmethod
    async def lift_limit(self) -> None: ...

    @abstractmethod
    async def restore_limit(self) -> None: ...


class ProviderOrigin(Origin):
    def __init__(self, side: Side, definition: QueueDefinition) -> None:
        original = _unlifted(definition)
        super().__init__(side, original, was_left_lifted=original != definition)
        self._wait = side.traits.receive_wait_seconds

    def hold(self, source: Source | None = None) -> ProviderHold:
        return ProviderHold(self.side, source or Source(self.queue), self.lock_seconds)

    async def take(self, most: int, *, dead: bool) -> Hold | None:
        source, receive = Source(self.queue, dead), self.side.provider.receive
        messages = await self.side.ask(lambda request: receive(source, most, self._wait, request))
        if not messages:
            return None
        hold = self.hold(source)
        hold.add(messages, Kind.DEAD_LETTER if dead else Kind.WAITING)
        return hold

    async def accept(self, session_id: str | None) -> ProviderHold | None:
        wait = self._wait if session_id is None else 0
        session = await self.side.accept(self.queue, session_id, wait)
        return None if session is None else self.hold(session)

    async def cancel_scheduled(self, numbers: Sequence[int]) -> None:
        """One that has come due since is received later, and is then a repeat."""
        cancel = self.side.provider.cancel_scheduled
        try:
            await self.side.ask(lambda request: cancel(self.queue, numbers, request))
        except MessageNotFound:
            for number in numbers if len(numbers) > 1 else ():
                await self.cancel_scheduled([number])

    async def lift_limit(self) -> None:
        current = await self.side.provider.get_queue(self.queue)
        if (limit := current.max_delivery_count) is None or limit > _LIFTABLE:
            return
        if reason := self.side.traits.why_limit_is_fixed:
            raise Unsupported(reason)
        await self.side.provider.update_queue(replace(current, max_delivery_count=LIFT + limit))

    async def restore_limit(self) -> None:
        current = await self.side.provider.get_queue(self.queue)
        if _unlifted(current) != current:
            await self.side.provider.update_queue(_unlifted(current))


def _unlifted(definition: QueueDefinition) -> QueueDefinition:
    limit = (definition.max_delivery_count or 0) - LIFT
    return replace(definition, max_delivery_count=limit) if 0 < limit <= _LIFTABLE else definition
