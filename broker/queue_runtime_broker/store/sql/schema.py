"""The tables as they are after the latest revision. Large columns come last, for SQLite's sake."""

import struct
from collections.abc import Collection
from typing import Any
from zlib import crc32

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, MetaData, Table, Text, text

metadata = MetaData()


def _key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _columns(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


format_level = Table("qrt_format", metadata, _key("level", Integer))

deleted = Table("qrt_deleted", metadata, _key("stream"))

queues = Table(
    "qrt_queues",
    metadata,
    _key("name", Text().with_variant(Text(collation="C"), "postgresql")),
    *_columns(BigInteger, "stream"),
    *_columns(LargeBinary, "settings"),
    *_columns(BigInteger, "created_at", "updated_at"),
)

log = Table(
    "qrt_log",
    metadata,
    _key("stream"),
    _key("position"),
    *_columns(BigInteger, "time"),
    *_columns(LargeBinary, "commit_id", "checksum", "marks", "events"),
)

marks = Table("qrt_marks", metadata, _key("stream"), _key("mark"), _key("position"))

messages = Table(
    "qrt_messages",
    metadata,
    _key("stream"),
    _key("number"),
    _key("revision"),
    Column("id_hash", BigInteger),
    Column("message_id", Text),
    *_columns(LargeBinary, "data"),
    Index("qrt_messages_by_id", "id_hash", "number", sqlite_where=text("id_hash IS NOT NULL")),
)

snapshots = Table(
    "qrt_snapshots",
    metadata,
    _key("stream"),
    _key("id"),
    *_columns(BigInteger, "position", "time", "slices", "size", "log_bytes"),
    *_columns(LargeBinary, "head_checksum", "checksum"),
)

slices = Table(
    "qrt_slices",
    metadata,
    _key("stream"),
    _key("snapshot"),
    _key("number"),
    *_columns(BigInteger, "written_at"),
    *_columns(LargeBinary, "data"),
)


def id_hash(stream: int, message_id: str | None) -> int | None:
    """Far smaller than an id. Ids that count up stay together, so a commit touches few pages."""
    if message_id is None:
        return None
    text = message_id.encode()
    return crc32(text[:-3], stream & 0xFFFFFFFF) << 24 | int.from_bytes(text[-3:])


def pack_marks(keys: Collection[int]) -> bytes:
    """A log row lists its marks, which spares `qrt_marks` a second index for pruning."""
    return struct.pack(f">{len(keys)}q", *keys)


def unpack_marks(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f">{len(packed) // 8}q", packed)
