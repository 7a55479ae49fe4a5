"""Sending many rows as one array for each column."""

from collections.abc import Sequence
from typing import Any

from msgspec import json
from sqlalchemy import LargeBinary

from queue_runtime_broker.store.sql.queries import Insert

_encode = json.Encoder().encode


def array_text(numbers: Sequence[int | None]) -> str:
    """Integers travel as text, as the driver spends a microsecond on each element of a list."""
    return f"{{{_encode(numbers)[1:-1].decode()}}}"


def bytes_array_text(values: Sequence[bytes]) -> str:
    """Text is cheaper for short byte strings too, although it doubles their size."""
    return r'{"\\x' + r'","\\x'.join(map(bytes.hex, values)) + '"}' if values else "{}"


def statement_for_insert(insert: Insert) -> tuple[str, list[Any]]:
    arrays: list[str] = []
    values: list[Any] = []
    for place, column in enumerate(insert.table.columns):
        cells = [row[place] for row in insert.rows]
        is_bytes = isinstance(column.type, LargeBinary)
        arrays.append(f"unnest(${place + 1}::{'bytea' if is_bytes else 'text::bigint'}[])")
        values.append(cells if is_bytes else array_text(cells))
    names = ", ".join(insert.table.columns.keys())
    return f"INSERT INTO {insert.table.name} ({names}) SELECT {', '.join(arrays)}", values
