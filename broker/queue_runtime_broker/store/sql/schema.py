"""The tables as they are after the latest revision. Large columns come last, because
SQLite reads a row's columns in order."""

import struct
from collections.abc import Collection
from typing import Any
from zlib import crc32

from sqlalchemy import (
    BigInteger,
    Column,
    Identity,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

from queue_runtime_broker.core.message_uuids import Fingerprint

metadata = MetaData()

_NAME = Text().with_variant(Text(collation="C"), "postgresql")


def _primary(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _columns(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


format_level = Table("qrt_format", metadata, _primary("level", Integer))

deleted = Table("qrt_deleted", metadata, _primary("stream"))

queues = Table(
    "qrt_queues",
    metadata,
    _primary("name", _NAME),
    *_columns(BigInteger, "stream"),
    *_columns(LargeBinary, "settings"),
    *_columns(BigInteger, "created_at", "updated_at"),
)

log = Table(
    "qrt_log",
    metadata,
    _primary("stream"),
    _primary("position"),
    *_columns(BigInteger, "time"),
    *_columns(LargeBinary, "commit_id", "checksum", "marks", "events"),
)

marks = Table("qrt_marks", metadata, _primary("stream"), _primary("mark"), _primary("position"))

messages = Table(
    "qrt_messages",
    metadata,
    _primary("stream"),
    _primary("number"),
    _primary("revision"),
    Column("id_hash", BigInteger),
    Column("message_id", Text),
    *_columns(LargeBinary, "data"),
    Index("qrt_messages_by_id", "id_hash", "number", sqlite_where=text("id_hash IS NOT NULL")),
)

blobs = Table(
    "qrt_blobs",
    metadata,
    _primary("stream"),
    *_columns(BigInteger, "first"),
    _primary("last"),
    *_columns(LargeBinary, "ends", "ids"),
    Column("shares", LargeBinary),
    *_columns(LargeBinary, "data"),
)

shared = Table("qrt_shared", metadata, _primary("id"), *_columns(BigInteger, "copies"))

ids = Table(
    "qrt_ids",
    metadata,
    _primary("stream"),
    _primary("last"),
    *_columns(BigInteger, "first", "prefix", "low", "high"),
    Index("qrt_ids_by_prefix", "prefix", "last"),
)

indexed = Table(
    "qrt_indexed", metadata, _primary("stream"), *_columns(BigInteger, "position", "number")
)

snapshots = Table(
    "qrt_snapshots",
    metadata,
    _primary("stream"),
    _primary("id"),
    *_columns(BigInteger, "position", "time", "slices", "size", "log_bytes"),
    *_columns(LargeBinary, "head_checksum", "checksum"),
)

slices = Table(
    "qrt_slices",
    metadata,
    _primary("stream"),
    _primary("snapshot"),
    _primary("number"),
    *_columns(BigInteger, "written_at"),
    *_columns(LargeBinary, "data"),
)


def _message_columns() -> list[Column[Any]]:
    labels = "session_id", "correlation_id", "content_type", "subject", "reply_to"
    return [
        *_columns(_NAME, "queue"),
        *_columns(BigInteger, "created_at", "size"),
        *(Column(name, BigInteger) for name in ("ttl_ms", "delay_ms", "scheduled_for")),
        *_columns(Text, "message_id"),
        *(Column(name, Text) for name in (*labels, "properties")),
        *_columns(LargeBinary, "body"),
    ]


outbox = Table(
    "qrt_outbox",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), Identity(), primary_key=True),
    # On PostgreSQL this defaults to the inserting transaction's id. On SQLite it is null.
    Column("transaction_id", BigInteger),
    *_message_columns(),
    Index("qrt_outbox_by_queue", "queue", "id"),
    Index(
        "qrt_outbox_by_transaction",
        "transaction_id",
        sqlite_where=text("transaction_id IS NOT NULL"),
    ),
)

refused = Table(
    "qrt_outbox_refused",
    metadata,
    _primary("id"),
    *_columns(BigInteger, "refused_at"),
    *_columns(Text, "reason"),
    *_message_columns(),
)

VIEWS = frozenset({"qrt_events", "qrt_send"})
"""`qrt_send` is a view on SQLite only."""


def id_hash(stream: int, message_id: str | None) -> int | None:
    """The indexed form of an id. Consecutive ids hash close together, so they share index pages."""
    if message_id is None:
        return None
    text = message_id.encode()
    return crc32(text[:-3], stream & 0xFFFFFFFF) << 24 | int.from_bytes(text[-3:])


def id_hash_from(stream: int, fingerprint: Fingerprint) -> int:
    """`id_hash` without the id. A CRC's seed has the same effect on all texts of one length."""
    zeros = bytes(fingerprint.length)
    seeded = fingerprint.checksum ^ crc32(zeros, stream & 0xFFFFFFFF) ^ crc32(zeros)
    return seeded << 24 | fingerprint.tail


def pack_marks(marks: Collection[int]) -> bytes:
    """A log row lists its marks. `qrt_marks` is built from those lists, and pruned by them."""
    return struct.pack(f">{len(marks)}q", *marks)


def unpack_marks(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f">{len(packed) // 8}q", packed)
