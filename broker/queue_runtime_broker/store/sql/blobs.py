"""The statements and procedures for blobs. Their tables exist from `BLOB_LEVEL` on."""

from collections.abc import Generator

from sqlalchemy import ColumnElement, LargeBinary, bindparam, func, literal_column, select, true

from queue_runtime_broker.store.sql.queries import Among, BoundQuery, Query, Rows
from queue_runtime_broker.store.sql.schema import blob_parts as parts
from queue_runtime_broker.store.sql.schema import blobs

_ONE: ColumnElement[int] = literal_column("1")
_OF_NUMBERS = Among(parts.c.number, bindparam("numbers"), parts.c.stream == bindparam("stream"))
_OF_IDS = Among(blobs.c.id, bindparam("ids"), true())

# These subqueries are scalar so that every plan probes an index once for each row.
_DATA = (
    select(func.substr(blobs.c.data, parts.c.start + _ONE, parts.c.size, type_=LargeBinary))
    .where(blobs.c.id == parts.c.blob)
    .scalar_subquery()
)
_A_USER = select(func.min(parts.c.blob)).where(parts.c.blob == blobs.c.id).scalar_subquery()

read_parts = Query(select(parts.c.number, parts.c.blob, parts.c.start, _DATA).where(_OF_NUMBERS))
list_parts = Query(select(parts.c.number, parts.c.blob, parts.c.size).where(_OF_NUMBERS))
delete_parts = Query(parts.delete().where(_OF_NUMBERS))
# The sum keeps the planner from walking the whole primary key to get the order.
lock_blobs = Query(
    select(blobs.c.id).where(_OF_IDS).order_by(blobs.c.id + literal_column("0")).with_for_update()
)
delete_unused = Query(blobs.delete().where(_OF_IDS, _A_USER.is_(None)))


def drop_parts(stream: int, blob_of: dict[int, int]) -> Generator[BoundQuery, Rows, None]:
    """Remove the parts of these message numbers, and each blob that then has none.

    Two streams may lose a blob's last parts at once, and each would still see the other's. So they
    take turns by locking the blob, and the second sees what the first committed. Everyone locks
    blobs in one order and after their stream, so there is no deadlock.
    """
    ids = sorted(set(blob_of.values()))
    yield lock_blobs(ids=ids)
    yield delete_parts(stream=stream, numbers=list(blob_of))
    yield delete_unused(ids=ids)
