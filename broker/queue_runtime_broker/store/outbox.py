"""The outbox: messages that applications have committed in their own transactions.

An application adds a row with `qrt_send`, which takes `queue`, `body`, and optionally `session_id`,
`message_id`, `properties`, `correlation_id`, `content_type`, `subject`, `reply_to`, `ttl`, `delay`
and `scheduled_for`.

- On PostgreSQL it is a function that returns the message id. `ttl` and `delay` are intervals, and a
  bytes parameter needs a cast to bytea. `properties` is jsonb, which holds no NUL and respells
  numbers, so a float is only sure to stay one as `{"type": "float", "value": "1e+16"}`. The errors
  are 42704 (no such queue), 55000 (sending is off), 54000 (too large) and 22023 (any other).
- On SQLite it is a view to insert into, which returns no id. `ttl` and `delay` are seconds, and
  `scheduled_for` is ISO 8601 text, in UTC unless it has an offset. Errors are constraint errors.

Every error's text starts with `qrt_send: `.

A drainer calls `read_outbox`, sends the rows, and puts their ids in `Append.outbox_ids`. The append
deletes them in its own transaction, so each row is sent once however many drainers there are.
After a CONFLICT or an error, a drainer must discard the rows that it holds and read again.

`qrt_send` checks a message against its queue's settings, but those may change before it is sent,
and SQL checks typed properties only by their form. So a drainer validates each row again, and
calls `refuse_outbox` for one that can never be sent.

At format level 1 there is no outbox, and every method here acts as if it were empty.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from msgspec import Struct

OUTBOX_LEVEL = 2


class OutboxRow(Struct, frozen=True, gc=False):
    """A waiting message. On SQLite, text that was not valid UTF-8 has lone surrogates."""

    id: int
    """Never used again. Ids are in the order of the calls to `qrt_send`, not of their commits."""
    queue: str
    """The queue's own name, even if the sender gave an alias."""
    body: bytes
    message_id: str
    created_at: int
    """When `qrt_send` was called, by the database's wall clock."""
    session_id: str | None = None
    correlation_id: str | None = None
    content_type: str | None = None
    subject: str | None = None
    reply_to: str | None = None
    properties: str | None = None
    """A JSON object, in the form that `properties.from_json` reads."""
    ttl_ms: int | None = None
    delay_ms: int | None = None
    scheduled_for: int | None = None


class RefusedRow(NamedTuple):
    """A refused message, without its content, which stays in `qrt_outbox_refused`."""

    id: int
    queue: str
    message_id: str
    session_id: str | None
    size: int
    """The bytes of its body and of its properties' JSON."""
    created_at: int
    refused_at: int
    reason: str


class OutboxCounts(NamedTuple):
    """One queue's rows. The times are the `created_at` of the oldest row of each kind."""

    waiting: int = 0
    oldest_waiting_at: int | None = None
    refused: int = 0
    oldest_refused_at: int | None = None


class Outbox(Protocol):
    async def read_outbox(
        self, max_rows: int, max_bytes: int, held_back: Collection[str] = ()
    ) -> list[OutboxRow]:
        """The first committed rows of each queue that is not `held_back`, by id.

        Reading takes nothing: a row is returned until it is sent or refused. No row is returned
        without the waiting rows of its queue that were committed before it was inserted, so
        sending in this order keeps each session's order.

        The queues share `max_rows` equally, so a short batch does not mean that no more is waiting.
        Bodies and properties total at most `max_bytes`, except that a larger row comes alone.

        With nothing to return this is one cheap query, which may be made every 10 ms. On SQLite
        and in memory an application's commit also calls the watchers with None; on PostgreSQL it
        does not.
        """

    async def refuse_outbox(self, ids: Collection[int], reason: str) -> int:
        """Set aside those of the rows that are still waiting, and return how many they were."""

    async def list_refused(
        self, queue: str | None = None, after: int = 0, limit: int = 100
    ) -> list[RefusedRow]:
        """The refused rows with ids above `after`, of one queue or of all, by id."""

    async def retry_refused(self, ids: Collection[int]) -> int:
        """Make refused rows wait again under their own ids, and return how many there were."""

    async def delete_refused(self, ids: Collection[int]) -> int:
        """Remove refused rows for good, and return how many there were."""

    async def erase_outbox(self, queue: str, message_id: str | None, session_id: str | None) -> int:
        """Remove the queue's waiting and refused rows that have either id, and count them."""

    async def count_outbox(self) -> dict[str, OutboxCounts]:
        """By queue, for those that have rows. It visits every row, so do not poll it quickly."""


def share_of(max_rows: int, queues: int) -> int:
    """How many rows of one batch each queue may have."""
    return -(-max_rows // queues)


def choose_batch(sizes: Iterable[tuple[int, int]], max_rows: int, max_bytes: int) -> list[int]:
    """The lowest ids that fit in one batch, given each candidate's id and size."""
    chosen: list[int] = []
    for row_id, size in sorted(sizes)[:max_rows]:
        max_bytes -= size
        if chosen and max_bytes < 0:
            break
        chosen.append(row_id)
    return chosen
