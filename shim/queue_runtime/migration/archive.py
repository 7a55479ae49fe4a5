"""The export file: JSON Lines, as docs/migration.md specifies them."""

import base64
import binascii
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from queue_runtime._model import body_text, limits, validation
from queue_runtime._model import properties as typed
from queue_runtime._model.definitions import QueueDefinition, settings_of
from queue_runtime._model.messages import ReceivedMessage, relayed_message
from queue_runtime._model.queue_details import NO_DETAILS, QueueDetails
from queue_runtime._protocols import protocol_data
from queue_runtime._support.text_files import encoding_of
from queue_runtime.errors import InvalidArgument
from queue_runtime.migration import topic_lines
from queue_runtime.migration.items import Item, Kind, key_of, stored_key
from queue_runtime.migration.topics import TopicLayout

FORMAT = "queue-runtime-export"
VERSION = 2
"""Version 2 adds topics, `details` and `protocol_data`. A file of version 1 reads as it is."""
MAX_LINE_CHARACTERS = 7 * limits.MAX_MESSAGE_BYTES
"""JSON needs at most six characters for a byte."""

_Time = Annotated[datetime, Meta(tz=True)]
_Count = Annotated[int, Meta(ge=0, le=limits.MAX_DELIVERY_COUNT)]


class _Line(Struct, tag_field="type", forbid_unknown_fields=True, omit_defaults=True):
    pass


class Header(_Line, tag="header"):
    format: str
    version: int
    exported_at: _Time | None = None


class SessionLine(_Line, tag="session"):
    queue: str
    session_id: str
    state: str | None = None
    state_base64: str | None = None


class MessageLine(_Line, tag="message"):
    queue: str
    status: Kind = Kind.WAITING
    message_id: str | None = None
    session_id: str | None = None
    sequence_number: int | None = None
    enqueued_at: _Time | None = None
    delivery_count: _Count = 0
    scheduled_for: _Time | None = None
    ttl: float | None = None
    correlation_id: str | None = None
    content_type: str | None = None
    subject: str | None = None
    reply_to: str | None = None
    dead_letter_reason: str | None = None
    dead_letter_description: str | None = None
    properties: dict[str, Any] = {}
    body: str | None = None
    body_base64: str | None = None
    protocol_data: dict[str, bytes] = {}
    route: str = ""


class End(_Line, tag="end"):
    """Shows that the file is whole."""

    records: int | None = None
    """The lines between the header and this one."""


@dataclass(frozen=True, slots=True)
class SessionState:
    session_id: str
    state: bytes


Record = tuple[str, QueueDefinition | TopicLayout | SessionState | Item]
"""A queue's or topic's name, and its definition, a session's state or a message."""

_LABELS = ("session_id", "correlation_id", "content_type", "subject", "reply_to", "ttl")


def encoded(line: _Line) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def queue_line(definition: QueueDefinition, details: QueueDetails) -> bytes:
    more = {} if details == NO_DETAILS else {"details": details.given()}
    return msgspec.json.encode({"type": "queue", **settings_of(definition), **more}) + b"\n"


def session_line(queue: str, session_id: str, state: bytes) -> SessionLine:
    return SessionLine(queue, session_id, *_text_or_base64(state))


def message_line(queue: str, item: Item) -> MessageLine:
    message, dead = item.message, item.kind is Kind.DEAD_LETTER
    body, body_base64 = _text_or_base64(message.body)
    return MessageLine(
        queue,
        item.kind,
        message.message_id or None,
        sequence_number=message.sequence_number,
        enqueued_at=message.enqueued_at,
        delivery_count=item.deliveries_used,
        scheduled_for=message.scheduled_for,
        dead_letter_reason=message.dead_letter_reason if dead else None,
        dead_letter_description=message.dead_letter_description if dead else None,
        properties=typed.to_json(message.properties),
        body=body,
        body_base64=body_base64,
        protocol_data=dict(message._protocol_data or {}),
        route=message._route,
        **{name: getattr(message, name) for name in _LABELS},
    )


def _text_or_base64(data: bytes) -> tuple[str | None, str | None]:
    """As text, or else in base64."""
    text, is_base64 = body_text.text_or_base64(data)
    return (None, text) if is_base64 else (text, None)


class Reader:
    """Reads a file from its start, as often as asked. A fault is raised with its line number.

    With a `salt`, messages count as sent `now`, and share no relay key with an earlier import.
    """

    def __init__(self, file: IO[bytes], now: float, salt: str | None) -> None:
        file.seek(0)
        encoding = encoding_of(file.read(4))
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(file, encoding, errors)
        self._now = datetime.fromtimestamp(now, UTC)
        self._salt = salt
        self.details: dict[str, QueueDetails] = {}
        """Those of each queue that has been read."""
        self._number = 0
        self._queues: dict[str, QueueDefinition] = {}

    def records(self) -> Iterator[Record]:
        self._text.seek(0)
        self._number, self._queues = 0, {}
        try:
            yield from self._records(self._lines())
        except (InvalidArgument, msgspec.ValidationError) as error:
            text = str(error).replace("`$.", "`")
            raise InvalidArgument(f"line {max(1, self._number)}: {text}") from None

    def _lines(self) -> Iterator[dict[str, Any]]:
        while True:
            try:
                text = self._text.readline(MAX_LINE_CHARACTERS)
            except UnicodeError:
                raise InvalidArgument(f"what follows is not {self._text.encoding} text") from None
            if not text:
                return
            self._number += 1
            if text.strip(" \t\n\x1a\ufeff"):
                yield _parsed(text)

    def _records(self, lines: Iterator[dict[str, Any]]) -> Iterator[Record]:
        _check_header(next(lines, {}))
        for count, line in enumerate(lines):
            if line.get("type") != "end":
                yield self._record(line, count)
                continue
            if (promised := msgspec.convert(line, End).records) not in (None, count):
                raise InvalidArgument(
                    f"the file should hold {promised:,} records but has {count:,}; "
                    'if you edited it, remove "records" from this line'
                )
            if next(lines, None) is not None:
                raise InvalidArgument("the file goes on after its end line")
            return
        raise InvalidArgument('the file stops here without {"type":"end"}, so it may be cut short')

    def _record(self, line: dict[str, Any], place: int) -> Record:
        match line.get("type"):
            case "queue":
                definition = _definition(line)
                self._define({definition.name: definition})
                self.details[definition.name] = _details(line)
                return definition.name, definition
            case "topic":
                layout = topic_lines.layout_from(line)
                self._define(layout.queues())
                self.details |= layout.details
                return layout.name, layout
            case "session":
                session = msgspec.convert(line, SessionLine)
                if not self._queue(session.queue).sessions:
                    raise InvalidArgument(f"queue {session.queue!r} has no sessions")
                validation.text("session_id", session.session_id, limits.MAX_ID_LENGTH)
                state = _bytes("state", session.state, session.state_base64)
                return session.queue, SessionState(session.session_id, state)
            case "message":
                message = msgspec.convert(line, MessageLine)
                return message.queue, self._item(message, place)
        raise InvalidArgument('"type" must be "queue", "topic", "session", "message" or "end"')

    def _define(self, queues: dict[str, QueueDefinition]) -> None:
        for name, definition in queues.items():
            if self._queues.setdefault(name, definition) is not definition:
                raise InvalidArgument(f"queue {name!r} is defined twice")

    def _queue(self, name: str) -> QueueDefinition:
        if name not in self._queues:
            raise InvalidArgument(f"no earlier line defines the queue {name[:300]!r}")
        return self._queues[name]

    def _item(self, line: MessageLine, place: int) -> Item:
        _check_status(line, self._queue(line.queue))
        ahead = ((line.scheduled_for or self._now) - self._now).total_seconds()
        if ahead > limits.MAX_DURATION_SECONDS:
            raise InvalidArgument("a message can be scheduled at most 100 years ahead")
        sendable = relayed_message(
            _bytes("body", line.body, line.body_base64),
            message_id=line.message_id,
            properties=typed.relayed_from_json(line.properties),
            scheduled_for=line.scheduled_for,
            **{name: getattr(line, name) for name in _LABELS},
        )
        protocol_data.check(line.protocol_data, sendable.body)
        message = ReceivedMessage(
            body=sendable.body,
            message_id=line.message_id or "",
            properties=sendable.properties,
            delay=None,
            scheduled_for=line.scheduled_for,
            sequence_number=line.sequence_number,
            delivery_count=line.delivery_count,
            enqueued_at=line.enqueued_at or self._now,
            dead_letter_reason=line.dead_letter_reason,
            dead_letter_description=line.dead_letter_description,
            _route=line.route,
            _protocol_data=line.protocol_data or None,
            **{name: getattr(line, name) for name in _LABELS},
        )
        if self._salt is None and line.enqueued_at and line.sequence_number is not None:
            key = stored_key(line.queue, message)
        else:
            key = key_of(message, self._salt, place, encoded(line))
        message.message_id = message.message_id or key
        kind = line.status
        if self._salt is not None:
            message.enqueued_at = self._now
        if kind in (Kind.WAITING, Kind.SCHEDULED) and line.scheduled_for:
            kind = Kind.SCHEDULED if line.scheduled_for > self._now else Kind.WAITING
        return Item(message, kind, line.delivery_count, key)


def _parsed(text: str) -> dict[str, Any]:
    if len(text) >= MAX_LINE_CHARACTERS:
        raise InvalidArgument(f"it is over {MAX_LINE_CHARACTERS:,} characters long")
    try:
        text.encode()
        line = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeEncodeError:
        raise InvalidArgument("it is not valid text: save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"it is not one whole JSON object: {error.msg} (column {error.pos + 1})"
        ) from None
    except (RecursionError, ValueError):
        raise InvalidArgument("its JSON is nested too deeply, or has too long a number") from None
    if not isinstance(line, dict):
        raise InvalidArgument("it is not a JSON object")
    return line


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise InvalidArgument(f"the field {name[:100]!r} is given twice")
        validation.utf8("a field's name", name)
        if isinstance(value, str) and not value.isascii():
            validation.utf8(repr(name[:100]), value)
        found[name] = value
    return found


def _check_header(line: dict[str, Any]) -> None:
    if line.get("type") != "header" or line.get("format") != FORMAT:
        example = encoded(Header(FORMAT, VERSION)).decode().strip()
        raise InvalidArgument(f"this is not an export file, which starts with {example}")
    if isinstance(version := line.get("version"), int) and not 1 <= version <= VERSION:
        raise InvalidArgument(
            f"the file has version {version}, and this release reads 1 to {VERSION}"
        )
    msgspec.convert(line, Header)


def _definition(line: dict[str, Any]) -> QueueDefinition:
    settings = {name: value for name, value in line.items() if name not in ("type", "details")}
    if unknown := sorted(settings.keys() - QueueDefinition.__slots__):
        raise InvalidArgument(f"a queue has no setting {unknown[0][:100]!r}")
    return QueueDefinition(settings.pop("name", None), **settings)


def _details(line: dict[str, Any]) -> QueueDetails:
    try:
        return msgspec.convert(line.get("details", {}), QueueDetails)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidArgument(f"in details: {error}") from None


def _check_status(line: MessageLine, queue: QueueDefinition) -> None:
    if line.queue != queue.name and line.status not in (Kind.WAITING, Kind.SCHEDULED):
        raise InvalidArgument("a topic holds no deferred messages or dead letters")
    if queue.sessions and line.session_id is None and line.status is not Kind.DEAD_LETTER:
        raise InvalidArgument(f"queue {queue.name!r} has sessions, so a session_id is needed")
    if line.status is Kind.SCHEDULED and line.scheduled_for is None:
        raise InvalidArgument("a scheduled message needs scheduled_for")
    for name in ("dead_letter_reason", "dead_letter_description"):
        if (text := getattr(line, name)) is not None:
            validation.text(name, text, limits.MAX_REASON_LENGTH)
            if line.status is not Kind.DEAD_LETTER:
                raise InvalidArgument(f'{name} needs "status":"dead_letter"')
    for name in ("enqueued_at", "scheduled_for"):
        if (time := getattr(line, name)) and not 1970 <= time.year < 9999:
            raise InvalidArgument(f"{name} must be in the years 1970 to 9998")


def _bytes(name: str, text: str | None, in_base64: str | None) -> bytes:
    if text is not None and in_base64 is None:
        return text.encode()
    if text is not None or in_base64 is None:
        raise InvalidArgument(f"give one of {name} and {name}_base64")
    try:
        return base64.b64decode(in_base64, validate=True)
    except (binascii.Error, ValueError):
        raise InvalidArgument(f"{name}_base64 is not valid base64") from None
