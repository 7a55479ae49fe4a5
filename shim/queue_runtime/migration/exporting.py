"""Writing queues to a file, without taking anything from them."""

import contextlib
import heapq
import os
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from typing import IO

from queue_runtime._client.client import Client
from queue_runtime._providers.protocol import Source
from queue_runtime.errors import SessionLocked, Unsupported
from queue_runtime.migration import archive, identity, tasks
from queue_runtime.migration.endpoint import Side
from queue_runtime.migration.items import Kind
from queue_runtime.migration.migrating import DEFAULT_PARALLEL, open_origins
from queue_runtime.migration.origins import Origin

File = str | os.PathLike[str] | IO[bytes]

SESSION_WAIT_SECONDS = 5
_HELD_IN_MEMORY_BYTES = 4 * 1024 * 1024


async def export_queues(
    source: Client,
    file: File,
    queues: Iterable[str] | None = None,
    *,
    on_progress: Callable[[int], None] | None = None,
) -> dict[str, int]:
    """Write definitions, session state and messages, and return each queue's count of messages.

    A path is replaced only once the whole export is on disk. `on_progress` gets each further
    count of messages written.
    """
    side = await Side.of(source)
    if not side.capabilities.supports("peek"):
        raise Unsupported(
            f"an export must not consume, and {side.name} cannot show a message without receiving "
            "it: migrate to a file such as sqlite:///queues.db, and carry or export that"
        )
    if isinstance(file, str | os.PathLike):
        identity.require_other_file(file, side)
    origins = [origin for origin, _ in await open_origins(side, queues)]
    counts = dict.fromkeys((origin.definition.name for origin in origins), 0)
    with _writing(file) as out:
        now = datetime.fromtimestamp(side.now(), UTC)
        out.write(archive.encoded(archive.Header(archive.FORMAT, archive.VERSION, now)))
        states = 0
        for origin in origins:
            name = origin.definition.name
            out.write(archive.encoded(origin.definition))
            if origin.definition.sessions:
                states += await _write_states(origin, out)
            async for line in _message_lines(origin):
                out.write(line)
                counts[name] += 1
                if on_progress is not None:
                    on_progress(1)
        out.write(archive.encoded(archive.End(len(counts) + states + sum(counts.values()))))
    return counts


async def _write_states(origin: Origin, out: IO[bytes]) -> int:
    side, name, written = origin.side, origin.definition.name, 0
    states: dict[str, bytes | None] = {}

    async def read(session_id: str) -> None:
        session = await side.accept(origin.queue, session_id, SESSION_WAIT_SECONDS)
        if session is None:
            raise SessionLocked(
                f"a consumer holds session {session_id!r} of {name!r}, so its state cannot be "
                "read: stop the consumers, and export again"
            )
        try:
            states[session_id] = await side.state_of(session)
        finally:
            await side.close_session(session)

    async for page in side.session_ids(origin.queue):
        await tasks.for_each(page, DEFAULT_PARALLEL, read)
        for session_id in page:
            if (state := states.pop(session_id)) is not None:
                out.write(archive.encoded(archive.session_line(name, session_id, state)))
                written += 1
    return written


async def _message_lines(origin: Origin) -> AsyncIterator[bytes]:
    """In the order of delivery. A peek goes by sequence number, but a scheduled message takes its
    place in line when it is due, so its line waits on disk until then.
    """
    side, definition = origin.side, origin.definition
    async for page in side.pages(Source(origin.queue, dead_letters=True)):
        for parcel in page:
            yield archive.encoded(archive.message_line(definition.name, parcel))
    held: dict[str | None, list[tuple[float, int]]] = defaultdict(list)
    with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY_BYTES) as spool:

        def due_by(time: float, heap: list[tuple[float, int]]) -> Iterator[bytes]:
            while heap and heap[0][0] <= time:
                spool.seek(heapq.heappop(heap)[1])
                yield spool.readline()

        async for page in side.pages(Source(origin.queue)):
            for parcel in page:
                message, time = parcel.message, parcel.available_at.timestamp()
                line = archive.encoded(archive.message_line(definition.name, parcel))
                lane = message.session_id if definition.sessions else None
                if parcel.kind is Kind.DEFERRED:
                    yield line
                # Not so one that was overdue when it was sent, or has been redriven since.
                elif parcel.kind is Kind.SCHEDULED or message.scheduled_for == parcel.available_at:
                    heapq.heappush(held[lane], (time, spool.seek(0, os.SEEK_END)))
                    spool.write(line)
                else:
                    for earlier in due_by(time, held.get(lane, [])):
                        yield earlier
                    yield line
        for heap in held.values():
            for line in due_by(inf, heap):
                yield line


@contextlib.contextmanager
def _writing(file: File) -> Iterator[IO[bytes]]:
    if not isinstance(file, str | os.PathLike):
        yield file
        file.flush()
        return
    path = Path(file)
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            yield device
        return
    path = path.resolve()
    try:
        descriptor, partial = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(file)) from None
    try:
        with open(descriptor, "wb") as out:
            yield out
            out.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise
