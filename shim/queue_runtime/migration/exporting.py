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
from queue_runtime._model.arguments import Source
from queue_runtime.errors import SessionLocked, Unsupported
from queue_runtime.migration import archive, identity, planning, tasks, topic_lines, topics
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.items import Kind
from queue_runtime.migration.migrating import DEFAULT_PARALLEL
from queue_runtime.migration.source_queue import SourceQueue
from queue_runtime.migration.sources import open_source_queues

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
    count of messages written. A topic's scheduled messages are counted under `topic:NAME`.
    """
    endpoint = await MigrationEndpoint.of(source)
    if not endpoint.capabilities.supports("peek"):
        raise Unsupported(
            f"an export must not consume, and {endpoint.name} cannot show a message without "
            "receiving it: migrate to a file such as sqlite:///queues.db, and carry or export that"
        )
    if isinstance(file, str | os.PathLike):
        identity.require_other_file(file, endpoint)
    source_topics, names = await topics.open_topics(endpoint, planning.chosen_names(queues))
    # Each part is a line of definitions, and the queues whose contents follow it.
    parts: list[tuple[bytes, list[SourceQueue]]] = []
    for topic in source_topics:
        await topic.schedule.wait_for_routing()
        parts.append((topic_lines.encoded(topic.layout), [topic.schedule, *topic.backlogs]))
    # Topics come first, so a copy that reaches a queue during the export is not missed.
    for source_queue, _ in await open_source_queues(endpoint, names):
        parts.append(
            (archive.queue_line(source_queue.definition, source_queue.details), [source_queue])
        )
    counts = {each.name: 0 for _, source_queues in parts for each in source_queues}
    with _writing(file) as out:
        now = datetime.fromtimestamp(endpoint.now(), UTC)
        out.write(archive.encoded(archive.Header(archive.FORMAT, archive.VERSION, now)))
        states = 0
        for definitions, source_queues in parts:
            out.write(definitions)
            for source_queue in source_queues:
                if source_queue.definition.sessions:
                    states += await _write_states(source_queue, out)
                async for line in _message_lines(source_queue):
                    out.write(line)
                    counts[source_queue.name] += 1
                    if on_progress is not None:
                        on_progress(1)
        out.write(archive.encoded(archive.End(len(parts) + states + sum(counts.values()))))
    return counts


async def _write_states(source_queue: SourceQueue, out: IO[bytes]) -> int:
    endpoint, name, written = source_queue.endpoint, source_queue.definition.name, 0
    states: dict[str, bytes | None] = {}

    async def read(session_id: str) -> None:
        session = await endpoint.accept(source_queue.queue, session_id, SESSION_WAIT_SECONDS)
        if session is None:
            raise SessionLocked(
                f"a consumer holds session {session_id!r} of {name!r}, so its state cannot be "
                "read: stop the consumers, and export again"
            )
        try:
            states[session_id] = await endpoint.state_of(session)
        finally:
            await endpoint.close_session(session)

    async for page in endpoint.session_ids(source_queue.queue):
        await tasks.for_each(page, DEFAULT_PARALLEL, read)
        for session_id in page:
            if (state := states.pop(session_id)) is not None:
                out.write(archive.encoded(archive.session_line(name, session_id, state)))
                written += 1
    return written


async def _message_lines(source_queue: SourceQueue) -> AsyncIterator[bytes]:
    """Yield lines in the order of delivery.

    A peek goes by sequence number, but a scheduled message is delivered by its due time. Its line
    is kept in a temporary file until the export reaches that time.
    """
    endpoint, definition = source_queue.endpoint, source_queue.definition
    async for page in endpoint.pages(Source(source_queue.queue, dead_letters=True)):
        for item in page:
            yield archive.encoded(archive.message_line(source_queue.name, item))
    held: dict[str | None, list[tuple[float, int]]] = defaultdict(list)
    with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY_BYTES) as spool:

        def due_by(time: float, heap: list[tuple[float, int]]) -> Iterator[bytes]:
            while heap and heap[0][0] <= time:
                spool.seek(heapq.heappop(heap)[1])
                yield spool.readline()

        async for page in endpoint.pages(Source(source_queue.queue)):
            for item in page:
                message, time = item.message, item.available_at.timestamp()
                line = archive.encoded(archive.message_line(source_queue.name, item))
                session_id = message.session_id if definition.sessions else None
                if item.kind is Kind.DEFERRED:
                    yield line
                # A message that was overdue when sent, or was redriven, goes by sequence number.
                elif item.kind is Kind.SCHEDULED or message.scheduled_for == item.available_at:
                    heapq.heappush(held[session_id], (time, spool.seek(0, os.SEEK_END)))
                    spool.write(line)
                else:
                    for earlier in due_by(time, held.get(session_id, [])):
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
