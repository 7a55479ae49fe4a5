"""The rules for links and format levels, which every store applies to its appends."""

from collections.abc import Sequence

from queue_runtime.errors import Unsupported
from queue_runtime_broker.store.outbox import OUTBOX_LEVEL
from queue_runtime_broker.store.protocol import Append, Head, Verdict

_NO_SUCH_HEAD = Head(-1, b"")


def check_level(stored: int, needed: int, feature: str) -> None:
    if stored < needed:
        raise Unsupported(
            f"the database is at format level {stored}, and level {needed} is needed for "
            f"{feature}: run `qrt db upgrade` once every process is on this release"
        )


def level_needed(appends: Sequence[Append]) -> int:
    needed = 1
    for append in appends:
        if append.level > needed:
            needed = append.level
        if append.outbox_ids:
            needed = max(needed, OUTBOX_LEVEL)
    return needed


def screened(appends: Sequence[Append], level: int) -> Sequence[Append]:
    """Replace each append that must not be written by one that is sure to conflict.

    Those are the ones that need a higher level, or an outbox row that an earlier one takes.
    """
    if not [append for append in appends if append.outbox_ids or append.level > level]:
        return appends
    taken: set[int] = set()
    result = []
    for append in appends:
        if level_needed([append]) <= level and taken.isdisjoint(append.outbox_ids):
            taken.update(append.outbox_ids)
            result.append(append)
        else:
            result.append(Append(append.stream, _NO_SUCH_HEAD, link=append.link))
    return result


def worst_of_links(appends: Sequence[Append], verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Give each linked append the worst verdict of its link."""
    worst: dict[int, Verdict] = {}
    for append, verdict in zip(appends, verdicts, strict=True):
        if append.link and verdict.value > worst.get(append.link, Verdict.ACCEPTED).value:
            worst[append.link] = verdict
    return [worst.get(each.link, own) for each, own in zip(appends, verdicts, strict=True)]
