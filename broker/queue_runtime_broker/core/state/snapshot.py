"""A state as a series of small MessagePack slices, and back."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from msgspec import Raw, Struct, msgpack

from queue_runtime.errors import StorageError
from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import Outcome, Reason, Session, Totals
from queue_runtime_broker.core.subscriptions import Subscription

SNAPSHOT_VERSION = 1

_SLICE_BYTES = 1024 * 1024
_SLICE_ITEMS = 5_000
_SLICE_RUNS = 250
_MAPS: dict[str, Any] = {
    "sessions": dict[bytes, Session],
    "answers": dict[bytes, Outcome],
    "reasons": dict[int, Reason],
    "subscriptions": dict[str, Subscription],
    "rules": dict[str, tuple[Rule, ...]],
    "tenant_marks": dict[str, int],
    "followers": dict[int, bytes],
}


class _Slice(Struct, array_like=True):
    version: int
    parts: list[tuple[str, Raw]]


def capture(state: QueueState) -> Iterator[bytes]:
    """Freeze `state` now, cheaply. The slices are encoded one by one as they are asked for."""
    header = msgpack.encode((state.settings, state.totals))
    # Empty parts are left out, so an older release meets no name of a feature that is not in use.
    tables = {name: table.packed() for name, table in state.tables().items() if table.count}
    maps = {name: part.values.copy() for name, part in state.maps().items()}
    return _slices(_parts(header, tables, maps))


def _parts(
    header: bytes, tables: dict[str, list[bytes]], maps: dict[str, dict[Any, Any]]
) -> Iterator[tuple[str, bytes]]:
    yield "header", header
    for name, chunks in tables.items():
        for start in range(0, len(chunks), 64):
            yield name, msgpack.encode(chunks[start : start + 64])
    for name, values in maps.items():
        items, most = iter(values.items()), _SLICE_RUNS if name == "followers" else _SLICE_ITEMS
        while part := dict(islice(items, most)):
            yield name, msgpack.encode(part)


def _slices(parts: Iterator[tuple[str, bytes]]) -> Iterator[bytes]:
    gathered, size = [], 0
    for name, data in parts:
        gathered.append((name, Raw(data)))
        size += len(data)
        if size >= _SLICE_BYTES:
            yield msgpack.encode(_Slice(SNAPSHOT_VERSION, gathered))
            gathered, size = [], 0
    if gathered:
        yield msgpack.encode(_Slice(SNAPSHOT_VERSION, gathered))


def restore_slice(state: QueueState, data: bytes, only: Collection[str] | None = None) -> None:
    """Add the next slice to a new state; with `only`, just the header and the parts so named."""
    version = msgpack.decode(msgpack.decode(data, type=list[Raw])[0])
    if version != SNAPSHOT_VERSION:
        raise StorageError(
            f"a snapshot has version {version}, which this release cannot read; upgrade it"
        )
    tables = state.tables()
    if only is not None and "messages" in only:
        only = {*only, "followers"}
    for name, part in msgpack.decode(data, type=_Slice).parts:
        if name == "header":
            state.settings, state.totals = msgpack.decode(part, type=tuple[Settings, Totals])
        elif only is not None and name not in only:
            continue
        elif name in _MAPS:
            state.maps()[name].values.update(msgpack.decode(part, type=_MAPS[name]))
        else:
            for chunk in msgpack.decode(part, type=list[bytes]):
                tables[name].extend(chunk)


def differences(one: QueueState, other: QueueState) -> list[str]:
    """The names of the parts in which two states differ."""
    differing = [n for n in ("settings", "totals") if getattr(one, n) != getattr(other, n)]
    differing += [n for n in _MAPS if one.maps()[n].values != other.maps()[n].values]
    theirs = other.tables()
    for name, table in one.tables().items():
        if b"".join(table.packed()) != b"".join(theirs[name].packed()):
            differing.append(name)
    return differing
