"""Sends each line of a file as a message, for `qrt send --lines`."""

import asyncio
import difflib
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

from queue_runtime import Client, Message, Queue, SendResult, Topic
from queue_runtime._model import properties
from queue_runtime._model.limits import MAX_BATCH_MESSAGES, MIB
from queue_runtime.errors import (
    BatchFailed,
    ConnectionFailed,
    InvalidArgument,
    MessageTooLarge,
    QueueError,
)
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import (
    definition_if_readable,
    in_daemon_thread,
    uninterrupted,
)
from queue_runtime_broker.cli.support.line_reader import BadLine, read_lines, read_some
from queue_runtime_broker.cli.support.progress import progress

BATCH_BYTES = 4 * MIB

_CONTAINERS: dict[type, str] = {dict: "an object", list: "an array"}
# Numbers stay as they are spelled, so that no id is rounded.
_parse_json = json.JSONDecoder(parse_int=str, parse_float=str).decode


@dataclass(frozen=True)
class LineFormat:
    """How a line becomes a message."""

    shared: dict[str, Any]
    """`Message`'s keyword arguments, the same for every line."""
    picked: dict[str, str]
    """More of those arguments, each with the JSON field that holds its value."""
    encoding: str | None = None
    first_line: int = 1

    def message(self, number: int, body: bytes) -> Message:
        try:
            if not self.picked:
                return Message(body, **self.shared)
            record = _record(body)
            picked: dict[str, Any] = {k: _pick(record, path) for k, path in self.picked.items()}
            return Message(body, **self.shared, **picked)
        except InvalidArgument as error:
            raise BadLine(number, str(error)) from None


def _record(body: bytes) -> dict[str, Any]:
    if body.startswith(b"["):
        raise InvalidArgument("it is not a JSON object; `jq -c '.[]'` turns an array into lines")
    try:
        record = _parse_json(body.decode())
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"it is not JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}"
        ) from None
    except RecursionError:
        raise InvalidArgument("its JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise InvalidArgument("it is not a JSON object; each line must hold one")
    return record


def _pick(record: dict[str, Any], path: str) -> str:
    value: Any = record
    for name in [path] if path in record else path.split("."):
        if not isinstance(value, dict) or name not in value:
            near = difflib.get_close_matches(name, value if isinstance(value, dict) else [], 1)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise InvalidArgument(f"it has no field {path!r}{hint}")
        value = value[name]
    if not isinstance(value, str) or not value:
        found = _CONTAINERS.get(type(value)) or json.dumps(value)
        raise InvalidArgument(f"field {path!r} is {found}; it must hold some text or a number")
    return value


@dataclass
class Batch:
    messages: list[Message] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)
    size: int = 0


def batches(file: BinaryIO, line_format: LineFormat, max_bytes: int) -> Iterator[Batch]:
    """A partial batch is yielded before waiting for input, and before raising for a bad line."""
    extra = properties.size_of(line_format.shared.get("properties") or {})
    batch = Batch()
    try:
        for line in read_lines(partial(read_some, file), line_format.encoding, max_bytes - extra):
            if line and line[0] >= line_format.first_line:
                batch.messages.append(line_format.message(*line))
                batch.line_numbers.append(line[0])
                batch.size += len(line[1]) + extra
            full = len(batch.messages) == MAX_BATCH_MESSAGES or batch.size >= BATCH_BYTES
            if batch.messages and (full or line is None):
                yield batch
                batch = Batch()
    except BadLine:
        if batch.messages:
            yield batch
        raise
    if batch.messages:
        yield batch


class BulkSend:
    """Sends one file to a queue or topic. If it fails, the error names the line to resume from."""

    def __init__(self, file: BinaryIO, line_format: LineFormat) -> None:
        self.sent = 0
        self.duplicates = 0
        self._file = file
        self._format = line_format
        self._last_line = line_format.first_line - 1
        self._last_batch_note = ""

    async def run(self, client: Client, name: str, to_topic: bool = False) -> None:
        if to_topic:
            max_bytes = (await client.get_topic(name)).max_message_bytes
        else:
            max_bytes = await self._checked_size_limit(client, name)
        destination = client.topic(name) if to_topic else client.queue(name)
        try:
            total = await in_daemon_thread(self._validate_and_count, max_bytes)
            await self._send_all(destination, max_bytes, total)
        except (QueueError, OSError) as error:
            raise output.Failure(f"{output.sentence(error)} {self._progress_report()}") from error
        except asyncio.CancelledError:
            output.note(f"Interrupted. {self._progress_report()}")
            raise

    async def _checked_size_limit(self, client: Client, name: str) -> int:
        max_bytes = int(client.capabilities.limits["max_message_bytes"])
        if (definition := await definition_if_readable(client, name)) is None:
            return max_bytes
        if definition.sessions and "session_id" not in self._format.shared | self._format.picked:
            raise InvalidArgument(f"{name} is a session queue: give --session-field or --session")
        return min(max_bytes, definition.max_message_bytes)

    def _validate_and_count(self, max_bytes: int) -> int | None:
        """Read a file through once, so that a bad line stops it before anything is sent."""
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            return None
        start = self._file.tell()
        total = sum(len(batch.messages) for batch in batches(self._file, self._format, max_bytes))
        self._file.seek(start)
        return total

    async def _send_all(self, queue: Queue | Topic, max_bytes: int, total: int | None) -> None:
        pending = batches(self._file, self._format, max_bytes)
        with progress("Sending", total) as advance:
            while batch := await in_daemon_thread(lambda: next(pending, None)):
                await uninterrupted(self._send(queue, batch))
                advance(len(batch.messages))

    async def _send(self, queue: Queue | Topic, batch: Batch) -> None:
        numbers = batch.line_numbers
        try:
            results = await queue.send_batch(batch.messages)
        except MessageTooLarge:
            if len(numbers) == 1:
                raise
            # Service Bus counts its own headers in a batch's size. Nothing was sent, so split it.
            for half in (slice(len(numbers) // 2), slice(len(numbers) // 2, None)):
                await self._send(queue, Batch(batch.messages[half], numbers[half]))
            return
        except ConnectionFailed:
            self._last_batch_note = (
                f"Lines {numbers[0]} to {numbers[-1]} may or may not have arrived. "
            )
            raise
        except BatchFailed as error:
            outcomes = zip(numbers, error.outcomes, strict=False)
            if arrived := [n for n, outcome in outcomes if isinstance(outcome, SendResult)]:
                self._last_batch_note = (
                    f"Of the batch that failed, lines {_ranges(arrived)} arrived. "
                )
            raise
        self.sent += len(results)
        self.duplicates += sum(result.duplicate is True for result in results)
        self._last_line = numbers[-1]

    def _progress_report(self) -> str:
        if not self.sent:
            return self._last_batch_note.rstrip() or "Nothing was sent."
        return (
            f"Sent {output.counted(self.sent, 'message')}, up to line {self._last_line}. "
            f"{self._last_batch_note}Go on with --from-line {self._last_line + 1}."
        )


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    starts = (number for number in numbers if number - 1 not in present)
    ends = (number for number in numbers if number + 1 not in present)
    return ", ".join(f"{a}-{b}" if a != b else str(a) for a, b in zip(starts, ends, strict=True))
