"""The core commands that only the test controls give. They log the usual events."""

from collections.abc import Iterator
from itertools import chain, islice

from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import Actor, Command, Decision, NewMessage, SendReply
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.decisions.sending import admit_all
from queue_runtime_broker.core.decisions.settling import with_dead_lettering
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import LOCKED, Entry

_CLEARED_PER_COMMAND = 10_000


def _entries(state: QueueState) -> Iterator[Entry]:
    return chain(state.scan(), state.scan(dead=True))


class Clear(Command[bool]):
    """Remove messages, dead letters, session state and duplicate ids. True if more may be left."""


@decides(Clear)
def clear(state: QueueState, command: Clear, now: int, actor: Actor) -> Decision[bool]:
    sequences = [entry.sequence for entry in islice(_entries(state), _CLEARED_PER_COMMAND)]
    events: list[ev.Event] = [ev.Removed(sequences, "purged")] if sequences else []
    if len(sequences) == _CLEARED_PER_COMMAND:
        return Decision(events, True)
    for session in state.sessions.values.values():
        if session.state_number:
            events.append(ev.SessionStateSet(session.id))
        # A Service Bus lock ends with its link, so one that is still held has an open receiver.
        if session.lock and Actor(session.holder).protocol != "servicebus":
            events.append(ev.SessionClosed(session.id))
    if state.duplicate_keys.count:
        events.append(ev.DuplicatesReset())
    return Decision(events, False)


class ExpireLocks(Command[bool]):
    """End every message and session lock as if it had run out. True if there was any."""


@decides(ExpireLocks)
def expire_locks(state: QueueState, command: ExpireLocks, now: int, actor: Actor) -> Decision[bool]:
    events: list[ev.Event] = []
    if locked := [entry for entry in _entries(state) if entry.status == LOCKED]:
        expiry = ev.LockExpired([entry.sequence for entry in locked])
        events += with_dead_lettering(state, locked, expiry)
    events += [ev.SessionExpired(each.id) for each in state.sessions.values.values() if each.lock]
    return Decision(events, bool(events))


class AddCopies(Command[list[SendReply]]):
    """Admit messages even to a queue that refuses sends, such as a subscription's."""

    copies: list[NewMessage]


@decides(AddCopies)
def add_copies(
    state: QueueState, command: AddCopies, now: int, actor: Actor
) -> Decision[list[SendReply]]:
    return admit_all(state, command.copies, now)
