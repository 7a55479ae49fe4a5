"""A link that sends, for any number of tasks at once."""

from types import SimpleNamespace
from typing import Any

from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.entity_connection import EntityConnection, Frame

_BATCH_FORMAT = 0x80013700
_BATCH_SIZE = b"com.microsoft:max-message-batch-size"
_COUNT_MODULUS = 2**32


class SenderLink(EntityConnection):
    max_message_bytes: int
    max_batch_bytes: int

    async def _attach(self) -> None:
        def prepare(link: Any) -> None:
            link._incoming_flow = self._on_flow

        await self._attach_link(prepare)
        link = self._link
        self.max_message_bytes = link.remote_max_message_size or limits.STANDARD_MESSAGE_BYTES
        batch_bytes = (link.remote_properties or {}).get(_BATCH_SIZE)
        self.max_batch_bytes = batch_bytes or min(
            self.max_message_bytes, limits.PREMIUM_BATCH_BYTES
        )

    async def _on_flow(self, frame: Frame) -> None:
        handle, count, credit = frame[4:7]
        if handle is not None and credit is not None:
            unseen = (self._link.delivery_count - (count or 0)) % _COUNT_MODULUS
            self._link.current_link_credit = credit - unseen

    def _has_room(self) -> bool:
        return bool(self._link.current_link_credit > 0 and self._session.remote_incoming_window > 0)

    async def transfer(self, payload: bytes, *, is_batch: bool) -> None:
        """Return once the service has accepted an encoded message, or a batch of them."""
        link, session = self._link, self._session
        with self._awaiting_answer():
            await self._until(self._has_room)
            self.check()
            link.current_link_credit -= 1
            link.delivery_count = (link.delivery_count + 1) % _COUNT_MODULUS
            frame = dict.fromkeys(("rcv_settle_mode", "state", "resume", "aborted", "batchable"))
            frame |= {
                "handle": link.handle,
                "delivery_tag": link.delivery_count.to_bytes(4),
                "message_format": _BATCH_FORMAT if is_batch else 0,
                "settled": False,
                "more": False,
                "payload": payload,
            }
            outcome = self._expect(session.next_outgoing_id)
            try:
                await session._outgoing_transfer(SimpleNamespace(frame=frame), None)
            except Exception as error:
                self.fail(error)
            if problem := self._problem_with(await outcome, "accepted"):
                raise problem
