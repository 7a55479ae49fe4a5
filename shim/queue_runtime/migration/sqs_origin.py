"""Plain SQS as a source. It has no peek and no named sessions, so all goes through receives."""

from dataclasses import replace
from typing import TYPE_CHECKING, Self, cast

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime.migration.endpoint import Side
from queue_runtime.migration.items import Kind, Parcel, key_of
from queue_runtime.migration.origins import CLOUD_WAIT_SECONDS, Hold, Origin

if TYPE_CHECKING:  # These import boto3.
    from queue_runtime._providers.sqs.arrivals import Arrival
    from queue_runtime._providers.sqs.base import SqsBase
    from queue_runtime._providers.sqs.export import Outlet


class _SqsHold(Hold):
    """While a FIFO group's messages are held, SQS gives no more of that group to anyone."""

    def __init__(
        self, side: Side, outlet: "Outlet", url: str, arrivals: dict[Parcel, "Arrival"]
    ) -> None:
        super().__init__(outlet.hide_seconds)
        self.parcels = list(arrivals)
        self._side = side
        self._outlet = outlet
        self._url = url
        self._arrivals = arrivals

    def _of(self, parcels: list[Parcel]) -> list["Arrival"]:
        return [self._arrivals[parcel] for parcel in parcels]

    async def _complete(self, arrived: list[Parcel]) -> None:
        await self._side.ask(lambda _: self._outlet.delete(self._url, self._of(arrived)))

    async def _renew(self, held: list[Parcel]) -> None:
        if held:
            await self._outlet.keep_hidden(self._url, self._of(held))

    async def _give_back(self) -> None:
        await self._outlet.give_back(self._url, self._of(self.parcels))


class SqsOrigin(Origin):
    def __init__(self, side: Side, definition: QueueDefinition, outlet: "Outlet") -> None:
        super().__init__(side, definition, outlet.queue.definition)
        self.lock_seconds = outlet.hide_seconds
        self._outlet = outlet

    @classmethod
    async def open(cls, side: Side, name: str) -> Self:
        provider = cast("SqsBase", side.provider.inner)
        outlet = await side.ask(lambda _: provider.outlet(side.connection.full_name(name)))
        origin = cls(side, replace(await outlet.definition(), name=name), outlet)
        origin.shares_dead_letters_with = await outlet.others_sharing_dead_letters()
        origin.lacks_its_state = await outlet.was_made_with_state()
        return origin

    async def take(self, most: int, *, dead: bool) -> Hold | None:
        queue = self._outlet.queue
        url = queue.dead_letter_url if dead else queue.url
        if url is None or (dead and self.shares_dead_letters_with):
            return None
        arrivals = await self.side.ask(lambda _: self._outlet.take(url, most, CLOUD_WAIT_SECONDS))
        if not arrivals:
            return None
        by_parcel = {self._parcel(arrival, dead): arrival for arrival in arrivals}
        return _SqsHold(self.side, self._outlet, url, by_parcel)

    async def lift_limit(self) -> None:
        await self._outlet.lift_limit()

    async def restore_limit(self) -> None:
        await self._outlet.restore_limit()

    def _parcel(self, arrival: "Arrival", dead: bool) -> Parcel:
        dead = dead or not arrival.readable
        if not dead:
            arrival.start_afresh_if_redriven()
        message = arrival.received(self.definition, dead=dead)
        key = key_of(message, self.queue, arrival.fields.relay or arrival.sqs_id)
        if dead:
            return Parcel(message, Kind.DEAD_LETTER, message.delivery_count, key)
        is_due = self.definition.sessions or (arrival.fields.due or 0) <= self.side.now()
        kind = Kind.WAITING if is_due else Kind.SCHEDULED
        return Parcel(message, kind, message.delivery_count - 1, key)
