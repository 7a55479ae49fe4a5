"""How a migration's plan, progress and reconciliation are shown."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from queue_runtime._model.topics import TOPIC_SETTINGS
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.progress import SECONDS_BETWEEN_LINES, new_bars
from queue_runtime_broker.times import precise

if TYPE_CHECKING:
    from rich.progress import TaskID

    from queue_runtime.migration import Finding, QueuePlan, QueueReport, Refusal

SECONDS_BETWEEN_DRAINED_LINES = 5

_COUNTS = {
    "active": "waiting",
    "locked": "locked",
    "scheduled": "scheduled",
    "deferred": "deferred",
    "dead_lettered": "dead-lettered",
}
_NOTES_TO_SHOW = ("repeats", "retention", "ids", "delivery limit")
_COLUMNS = ("waiting", "scheduled", "deferred", "dead_letters", "session_states", "repeats")


def print_plans(plans: Sequence[QueuePlan], as_json: bool) -> None:
    from queue_runtime.migration.adapt_details import settings_in

    if not plans:
        output.note("The source has no queues.")
    for plan in plans:
        if as_json:
            output.json_line(_plan_document(plan))
            continue
        verb = "exists" if plan.target_exists else "will be created"
        verb = "stays behind" if plan.stays_behind else verb
        kind = "topic " if plan.kind == "topic" else ""
        output.line(f"{kind}{plan.source.name} -> {plan.target.name} ({verb})")
        counts = {word: getattr(plan.counts, name) for name, word in _COUNTS.items()}
        known = (f"{count:,} {word}" for word, count in counts.items() if count is not None)
        output.line(f"  messages: {', '.join(known)}")
        settings = list(asdict(plan.target).items())[1:]
        if plan.kind == "topic":
            settings = [(name, value) for name, value in settings if name in TOPIC_SETTINGS]
        output.line("  definition: " + " ".join(f"{k}={str(v).lower()}" for k, v in settings))
        if details := settings_in(plan._details):
            output.line(f"  also: {', '.join(details)}")
        if plan.kind == "subscription":
            output.line(f"  rules: {', '.join(rule.name for rule in plan.rules) or 'none'}")
        for finding in plan.findings:
            output.line(f"  {_describe_finding(finding)}")
            output.line(f"    way out: {finding.way_out}")
        output.line()


def _plan_document(plan: QueuePlan) -> dict[str, Any]:
    import msgspec

    from queue_runtime._model.rule_documents import RuleDocument
    from queue_runtime.migration.losses import spelled

    rules = msgspec.to_builtins(list(map(RuleDocument.of, plan.rules)))
    public = {name: value for name, value in asdict(plan).items() if not name.startswith("_")}
    return {
        "queue": plan.source.name,
        **public,
        "rules": rules,
        "details": plan._details.given(),
        "losses": list(dict.fromkeys(spelled(loss.topic) for loss in plan.losses)),
    }


def _describe_finding(finding: Finding) -> str:
    level = "LOSS" if finding.level == "loss" else finding.level
    return f"{level}, {finding.topic}: {finding.text}"


@contextlib.contextmanager
def explaining_losses(as_json: bool) -> Iterator[None]:
    from queue_runtime.migration import LossesNotAccepted

    try:
        yield
    except LossesNotAccepted as error:
        print_plans([plan for plan in error.plans if plan.losses], as_json)
        raise output.Failure(f"nothing was moved, because {explain_kinds(error.kinds)}") from None


def explain_kinds(kinds: Sequence[str]) -> str:
    from queue_runtime.migration.losses import spelled

    return (
        f"the plan shows losses ({', '.join(kinds)}): take a way out, or pass "
        f"--accept-loss {','.join(map(spelled, kinds))}, or --accept-losses for all"
    )


def print_reports(reports: Sequence[QueueReport], as_json: bool) -> None:
    if not reports:
        output.note("The source has no queues.")
    elif as_json:
        for report in reports:
            output.json_line(_document(report))
    else:
        names = [name.replace("_", " ") for name in _COLUMNS]
        rows = [
            [
                report.plan.source.name,
                *(getattr(report, name) for name in _COLUMNS),
                len(report.refusals),
                "unknown" if report.left is None else report.left,
                report.at_target,
            ]
            for report in reports
        ]
        output.table(["queue", *names, "refused", "left", "at target"], rows)
    for report in reports:
        for text in filter(None, (*report.notes, report.error)):
            output.note(f"{report.plan.source.name}: {text}")


def _document(report: QueueReport) -> dict[str, Any]:
    return {
        "queue": report.plan.source.name,
        "target": report.plan.target.name,
        "kind": report.plan.kind,
        "moved": report.moved,
        **{field.name: getattr(report, field.name) for field in fields(report)[1:]},
        "refusals": [asdict(refusal) for refusal in report.refusals],
        "complete": report.complete,
    }


def require_complete(reports: Sequence[QueueReport], where: str) -> None:
    if unfinished := [report.plan.source.name for report in reports if not report.complete]:
        more = f" and {len(unfinished) - 3} more" if len(unfinished) > 3 else ""
        raise output.Failure(f"something of {', '.join(unfinished[:3])}{more} is left {where}")


@contextlib.contextmanager
def reporting_progress(follow: bool, as_json: bool) -> Iterator[Callable[[QueueReport], None]]:
    """A bar for each queue on a terminal, and otherwise a line now and then."""
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(_Bars()) if sys.stderr.isatty() else _Lines()
        log, handler = logging.getLogger("queue_runtime.migration"), _DisplayLogHandler(display.say)
        stack.callback(log.setLevel, log.level)
        stack.callback(log.removeHandler, handler)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        yield _ProgressReporter(display, follow, as_json).update


class _DisplayLogHandler(logging.Handler):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())


class _ProgressReporter:
    def __init__(self, display: _Lines | _Bars, follow: bool, as_json: bool) -> None:
        self._display = display
        self._follow = follow
        self._as_json = as_json
        self._refusals_shown: dict[str, int] = {}
        self._drained_shown: dict[str, tuple[int, float]] = {}

    def update(self, report: QueueReport) -> None:
        name, say = report.plan.source.name, self._display.say
        if name not in self._refusals_shown:
            for finding in report.plan.findings:
                if finding.level == "loss" or finding.topic in _NOTES_TO_SHOW:
                    say(f"{name}: {_describe_finding(finding)}")
        for refusal in report.refusals[self._refusals_shown.get(name, 0) :]:
            say(f"{name}: {_describe_refusal(refusal)}")
        self._refusals_shown[name] = len(report.refusals)
        done = report.moved + report.repeats
        planned = sum(getattr(report.plan.counts, state) or 0 for state in _COUNTS)
        self._display.show(name, done, max(done, planned))
        if self._follow and report.error is not None:
            say(f"{name}: no longer forwarding: {report.error}")
        elif self._follow and report.drained_at is not None:
            self._show_drained(report, done)

    def _show_drained(self, report: QueueReport, done: int) -> None:
        """This is repeated, because operators need a time later than the producers' last send."""
        assert report.drained_at is not None
        name, now = report.plan.source.name, time.monotonic()
        done_then, shown_at = self._drained_shown.get(name, (None, -float("inf")))
        if now - shown_at < (SECONDS_BETWEEN_DRAINED_LINES if done == done_then else 1):
            return
        self._drained_shown[name] = done, now
        at = precise(report.drained_at)
        self._display.say(f"{name}: the source is drained as of {at}; {report.moved:,} moved")
        if self._as_json:
            output.json_line({"event": "drained", "queue": name, "drained_at": report.drained_at})


def _describe_refusal(refusal: Refusal) -> str:
    session = "" if refusal.session_id is None else f" of session {refusal.session_id!r}"
    what = "the state" if refusal.message_id is None else f"message {refusal.message_id!r}"
    return f"the target refused {what}{session}: {refusal.reason}"


class _Lines:
    def __init__(self) -> None:
        self._shown: dict[str, tuple[int, float]] = {}

    def say(self, text: str) -> None:
        output.note(text)

    def show(self, name: str, done: int, total: int) -> None:
        now = time.monotonic()
        done_then, shown_at = self._shown.setdefault(name, (done, now))
        if done != done_then and now - shown_at >= SECONDS_BETWEEN_LINES:
            self._shown[name] = done, now
            output.note(f"{name}: {done:,} of {total:,}")


class _Bars(contextlib.AbstractContextManager["_Bars"]):
    def __init__(self) -> None:
        self._progress = new_bars()
        self._tasks: dict[str, TaskID] = {}
        self._progress.start()

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def say(self, text: str) -> None:
        self._progress.console.out(output.printable(text), highlight=False)

    def show(self, name: str, done: int, total: int) -> None:
        if name not in self._tasks:
            self._tasks[name] = self._progress.add_task(name)
        self._progress.update(self._tasks[name], completed=done, total=total)
