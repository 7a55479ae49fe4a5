"""One message's history, found through the log's marks and so at a cost that ignores its length."""

from collections import defaultdict
from collections.abc import Sequence

from queue_runtime._model import properties
from queue_runtime._model.history import HistoryEvent, HistoryPage
from queue_runtime_broker.engine.content import decode_amendment
from queue_runtime_broker.engine.persistence.bodies import read_payloads
from queue_runtime_broker.engine.persistence.log import mark_of
from queue_runtime_broker.history.events import (
    DeliveryCounter,
    add_message_ids,
    history_events,
    pruned,
)
from queue_runtime_broker.history.log_reader import Pacer, QueueLog
from queue_runtime_broker.history.sessions import as_logged

MAX_SENDS = 100
"""Of the messages that share an id, the latest are told."""
PAGE_EVENTS = 2_000
PAGE_ROWS = 20_000
RENEWAL_BYTES = 16 * 1024 * 1024
"""How much of the log is searched for a session's renewals, which no mark leads to."""

_ROWS_AT_ONCE = 200

Placed = list[tuple[int, HistoryEvent]]
"""Events, each with the position of its row."""


async def message_page(log: QueueLog, sequences: Sequence[int], after: int) -> HistoryPage:
    found, last = await _marked_events(log, sequences, after)
    found += await _session_renewals(log, found, last)
    events = [event for _, event in sorted(found, key=lambda placed: placed[0])]
    sent = {event.sequence_number: event for event in events if event.type == "sent"}
    deliveries = DeliveryCounter()
    for event in events:
        deliveries.count(event)
        if send := sent.get(event.sequence_number):
            event.session_id = send.session_id
    for sequence in filter(None, sent):
        await _add_amendments(log, sequence, [e for e in events if e.sequence_number == sequence])
    await add_message_ids(log, events)
    if after == log.base > 0 and last == log.head and len(sent) < len(sequences):
        events.insert(0, pruned(log))
    return HistoryPage(events, log.cursor(last), last < log.head)


async def _marked_events(log: QueueLog, sequences: Sequence[int], after: int) -> tuple[Placed, int]:
    """The events, and the position up to which they are complete."""
    by_mark: dict[int, set[int]] = defaultdict(set)
    for sequence in sequences:
        by_mark[mark_of(sequence)].add(sequence)
    found: Placed = []
    last = log.head
    for mark, wanted in by_mark.items():
        more, last = await _under_mark(log, mark, wanted, after, last, len(by_mark))
        found += more
    return [placed for placed in found if placed[0] <= last], last


async def _under_mark(
    log: QueueLog, mark: int, wanted: set[int], after: int, last: int, shares: int
) -> tuple[Placed, int]:
    # A send lists only its first number; every other event spells out each one.
    clues = [b'"sent"', *(b"%d" % sequence for sequence in wanted)]
    found: Placed = []
    pacer = Pacer()
    for _ in range(max(1, PAGE_ROWS // _ROWS_AT_ONCE // shares)):
        rows = await log.store.read_marked(log.stream, mark, after + 1, _ROWS_AT_ONCE)
        for row in rows:
            if row.position > last:
                return found, last
            after = row.position
            if any(clue in row.events for clue in clues):
                found += ((after, event) for event in history_events(row, log.skew, wanted))
                if len(found) * shares >= PAGE_EVENTS:
                    return found, after
                await pacer.throttle()
        if len(rows) < _ROWS_AT_ONCE:
            return found, last
    return found, after


async def _session_renewals(log: QueueLog, found: Placed, last: int) -> Placed:
    """A message delivered in a session stays locked by the renewals of that session."""
    sessions = {e.sequence_number: e.session_id for _, e in found if e.type == "sent"}
    held: dict[int | None, int] = {}
    spans = []
    for position, event in found:
        sequence = event.sequence_number
        if event.type == "delivered" and event.until is None:
            held[sequence] = position
        elif sequence in held and event.type not in ("duplicate", "amended"):
            spans.append((sequence, held.pop(sequence), position - 1))
    spans += ((sequence, position, last) for sequence, position in held.items())

    renewals: Placed = []
    budget = RENEWAL_BYTES
    for sequence, start, end in spans:
        if (session := sessions.get(sequence)) is None:
            continue
        clue = b'"session_renewed"', as_logged(session)
        async for row in log.rows(start, end):
            if (budget := budget - len(row.events)) < 0:
                return renewals
            if clue[0] in row.events and clue[1] in row.events:
                told = history_events(row, log.skew, (), session)
                renewals += ((row.position, e) for e in told if e.type == "session_renewed")
    return renewals


async def _add_amendments(log: QueueLog, sequence: int, events: list[HistoryEvent]) -> None:
    """Whole reasons, descriptions and changed properties are stored as revisions of the body."""
    amending = [e for e in events if e.type == "amended" or "description" in e.details]
    if not amending:
        return
    payloads = await read_payloads(log.store, log.stream, [sequence])
    for revision, event in enumerate(amending, 1):
        if (payload := payloads.get((sequence, revision))) is None:
            continue
        changed, reason, description = decode_amendment(payload)
        if changed:
            event.details["properties"] = properties.to_json(changed)
        if event.type == "dead_lettered":
            event.details |= {"reason": reason or "", "description": description}
