"""Finding the dead letters that have a reason.

A queue's state knows a reason only by its label, which is its first 128 characters, and has room
for only so many labels. Where that is not enough, the whole reason is read from the message.
"""

import hashlib
from array import array
from typing import NamedTuple, Self

from multidict import MultiDict

from queue_runtime._model.limits import MAX_BATCH_MESSAGES, MIB
from queue_runtime_broker.core.commands import Peek
from queue_runtime_broker.core.decisions.administration import FindDeadLetters
from queue_runtime_broker.engine.content import REASON_LABEL_LENGTH
from queue_runtime_broker.engine.handle import QueueHandle

_READ_BYTES = 4 * MIB


class Group(NamedTuple):
    """With no field set, it is every dead letter."""

    reason: str | None = None
    """The label."""
    digest: str | None = None
    """Of the whole reason, which may be too long for an address."""
    unlabelled: str | None = None
    """Set for those whose reasons the state had no room for."""

    @classmethod
    def in_query(cls, query: MultiDict[str]) -> Self:
        return cls(*map(query.get, cls._fields))

    @classmethod
    def of(cls, reason: str | None) -> Self:
        reason = reason or ""
        if len(reason) < REASON_LABEL_LENGTH:
            return cls(reason)
        return cls(reason[:REASON_LABEL_LENGTH], hashlib.sha256(reason.encode()).hexdigest()[:32])

    @property
    def is_cut(self) -> bool:
        return len(self.reason or "") >= REASON_LABEL_LENGTH

    @property
    def is_mixed(self) -> bool:
        """Whether it may hold several reasons that the page cannot name."""
        return self.unlabelled is not None or (self.is_cut and self.digest is None)

    @property
    def query(self) -> dict[str, str | None]:
        return self._asdict()

    def holds(self, reason: str | None) -> bool:
        own = Group.of(reason)
        return own.reason == self.reason and self.digest in (None, own.digest)


async def find(
    queue: QueueHandle, group: Group, start: int, limit: int
) -> tuple[list[int], int | None]:
    """Some of the group's sequence numbers, and where to go on from if there may be more."""
    if group.reason is None:
        search = FindDeadLetters(None, start, limit, unlabelled=group.unlabelled is not None)
        found = await queue.run(search)
        return found.sequences, found.following
    found = await queue.run(FindDeadLetters(group.reason, start, limit, unlabelled=True))
    doubtful = found.sequences if group.digest else found.unlabelled
    members = set(found.sequences) - set(doubtful)
    while doubtful:
        peek = Peek(len(doubtful), dead=True, sequences=doubtful, max_bytes=_READ_BYTES)
        if not (read := await queue.peek(peek)):
            break
        members |= {each.entry.sequence for each in read if group.holds(each.dead_letter_reason)}
        doubtful = [sequence for sequence in doubtful if sequence > read[-1].entry.sequence]
    return sorted(members), found.following


async def members_below(queue: QueueHandle, group: Group, below: int) -> "array[int]":
    members = array("q")
    start: int | None = 0
    while start is not None and start < below:
        found, start = await find(queue, group, start, MAX_BATCH_MESSAGES)
        members.extend(sequence for sequence in found if sequence < below)
    return members
