"""Sending a file's lines as messages: checking them, batching them, and saying how far it got."""

import asyncio
import difflib
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

from queue_runtime import Client, Message, Queue, SendResult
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
    in_background,
    uninterrupted,
    visible_definition,
)
from queue_runtime_broker.cli.support.lines import BadLine, read_lines, read_some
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


def batches(file: BinaryIO, form: LineFormat, most_bytes: int) -> Iterator[Batch]:
    """What has arrived is never held back for what has not, nor for a bad line after it."""
    extra = properties.size_of(form.shared.get("properties") or {})
    batch = Batch()
    try:
        for line in read_lines(partial(read_some, file), form.encoding, most_bytes - extra):
            if line and line[0] >= form.first_line:
                batch.messages.append(form.message(*line))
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


class Load:
    """One file on its way into one queue."""

    def __init__(self, file: BinaryIO, form: LineFormat) -> None:
        self.sent = 0
        self.duplicates = 0
        self._file = file
        self._form = form
        self._last_line = form.first_line - 1
        self._doubt = ""

    async def run(self, client: Client, name: str) -> None:
        most_bytes = await self._checked_size_limit(client, name)
        try:
            total = await in_background(self._count_checking, most_bytes)
            await self._send_all(client.queue(name), most_bytes, total)
        except (QueueError, OSError) as error:
            raise output.Failure(f"{output.sentence(error)} {self._how_far()}") from error
        except asyncio.CancelledError:
            output.note(f"Interrupted. {self._how_far()}")
            raise

    async def _checked_size_limit(self, client: Client, name: str) -> int:
        most_bytes = int(client.capabilities.limits["max_message_bytes"])
        if (definition := await visible_definition(client, name)) is None:
            return most_bytes
        if definition.sessions and "session_id" not in self._form.shared | self._form.picked:
            raise InvalidArgument(f"{name} is a session queue: give --session-field or --session")
        return min(most_bytes, definition.max_message_bytes)

    def _count_checking(self, most_bytes: int) -> int | None:
        """Read a file through once, so that a bad line stops it before anything is sent."""
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            return None
        start = self._file.tell()
        total = sum(len(batch.messages) for batch in batches(self._file, self._form, most_bytes))
        self._file.seek(start)
        return total

    async def _send_all(self, queue: Queue, most_bytes: int, total: int | None) -> None:
        pending = batches(self._file, self._form, most_bytes)
        with progress("Sending", total) as advance:
            while batch := await in_background(lambda: next(pending, None)):
                await uninterrupted(self._send(queue, batch))
                advance(len(batch.messages))

    async def _send(self, queue: Queue, batch: Batch) -> None:
        numbers = batch.line_numbers
        try:
            results = await queue.send_batch(batch.messages)
        except MessageTooLarge:
            if len(numbers) == 1:
                raise
            # Nothing was written, and Service Bus's limit on a batch counts its own headers too.
            for half in (slice(len(numbers) // 2), slice(len(numbers) // 2, None)):
                await self._send(queue, Batch(batch.messages[half], numbers[half]))
            return
        except ConnectionFailed:
            self._doubt = f"Lines {numbers[0]} to {numbers[-1]} may or may not have arrived. "
            raise
        except BatchFailed as error:
            outcomes = zip(numbers, error.outcomes, strict=False)
            if arrived := [n for n, outcome in outcomes if isinstance(outcome, SendResult)]:
                self._doubt = f"Of the batch that failed, lines {_ranges(arrived)} arrived. "
            raise
        self.sent += len(results)
        self.duplicates += sum(result.duplicate is True for result in results)
        self._last_line = numbers[-1]

    def _how_far(self) -> str:
        if not self.sent:
            return self._doubt.rstrip() or "Nothing was sent."
        return (
            f"Sent {output.counted(self.sent, 'message')}, up to line {self._last_line}. "
            f"{self._doubt}Go on with --from-line {self._last_line + 1}."
        )


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    starts = (number for number in numbers if number - 1 not in present)
    ends = (number for number in numbers if number + 1 not in present)
    return ", ".join(f"{a}-{b}" if a != b else str(a) for a, b in zip(starts, ends, strict=True))
