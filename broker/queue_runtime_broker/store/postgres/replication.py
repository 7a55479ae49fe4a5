"""Making sure that no reply rests on a log row which a failover could lose.

PostgreSQL commits on the primary first, and then waits for its synchronous replica. If that wait is
cancelled, its session is ended or the server restarts, the row becomes visible although the replica
may lack it. A process that reads such a row could then acknowledge it: as the outcome of a doubtful
commit, as the answer to a retried request, or as the original of a duplicate.

A commit that waits for the replica confirms every row before it, since the replica gets them in
order. So a reply that comes with a write needs nothing more. One that only read, and saw a head
that this process has not confirmed, first commits an empty record and waits for that.
"""

from collections.abc import Mapping, Sequence

from queue_runtime_broker.store.postgres.pool import Connection
from queue_runtime_broker.store.protocol import Append, Verdict

_MAX_STREAMS = 100_000

# A transaction waits for the replica only if it wrote to the WAL. This does so without a table.
_WAIT_FOR_REPLICA = """
    SELECT set_config('synchronous_commit', 'on', true),
           pg_logical_emit_message(true, 'queue-runtime', '')
    WHERE current_setting('synchronous_standby_names') <> ''
"""

Checksums = Mapping[int, bytes]
"""By stream, the checksum of a log row."""


class ConfirmedHeads:
    """For each stream, the latest row that is known to be on the synchronous replica, if any."""

    def __init__(self) -> None:
        self._checksums: dict[int, bytes] = {}

    def after_append(self, appends: Sequence[Append], verdicts: Sequence[Verdict]) -> Checksums:
        """Note what the commit confirmed, and return the accepted heads that it did not."""
        heads, wrote = {}, False
        for append, verdict in zip(appends, verdicts, strict=True):
            if verdict is Verdict.ACCEPTED:
                heads[append.stream] = (append.row or append.expected).checksum
                wrote = wrote or append.writes
        if not wrote:
            return self.unconfirmed(heads)
        self._note(heads)
        return {}

    def unconfirmed(self, heads: Checksums) -> Checksums:
        known = self._checksums
        return {stream: head for stream, head in heads.items() if known.get(stream, b"") != head}

    async def confirm(self, connection: Connection, heads: Checksums) -> bool:
        """End any transaction, and wait until the replica has all that the connection has read.
        False if the server has no synchronous replica."""
        ending = "ROLLBACK;" if connection.in_transaction else ""
        status = await connection.execute(ending + _WAIT_FOR_REPLICA)
        self._note(heads)
        return status != "SELECT 0"

    def _note(self, heads: Checksums) -> None:
        if len(self._checksums) >= _MAX_STREAMS:
            self._checksums.clear()
        self._checksums.update(heads)
