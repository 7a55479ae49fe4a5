"""`qrt migrate`, `qrt export` and `qrt import`."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from queue_runtime import Client, connect
from queue_runtime._client.options import resolve, scheme_of
from queue_runtime._model.definitions import TOPIC_PREFIX
from queue_runtime._support.environment import own_variables
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker import quantities
from queue_runtime_broker.cli.support import migration_output, options, output, stdio
from queue_runtime_broker.cli.support.connection import resolve_url
from queue_runtime_broker.cli.support.options import Json, Url
from queue_runtime_broker.cli.support.progress import progress

if TYPE_CHECKING:
    from queue_runtime.migration import QueuePlan

HAS_LOSSES = 3

Queues = Annotated[
    list[str] | None,
    typer.Argument(metavar="QUEUE", help="Or a topic. Default: all. OLD=NEW renames it."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")]
AcceptLosses = Annotated[
    bool, typer.Option("--accept-losses", help="Go on although the plan shows losses.")
]
AcceptLoss = Annotated[
    list[str] | None,
    typer.Option("--accept-loss", metavar="KIND", help="Accept only these kinds. Repeatable."),
]
Check = Annotated[
    bool,
    typer.Option("--check", help="A dry run that exits with 3 if a loss is not accepted."),
]
InPlace = Annotated[
    bool,
    typer.Option(
        "--in-place",
        help="No consumer runs at the target: give Service Bus dead letters as dead letters.",
    ),
]
Rate = Annotated[
    float | None, typer.Option("--rate", metavar="N", help="At most this many messages a second.")
]
MaxMessageAge = Annotated[
    str | None,
    options.text(
        "--max-message-age",
        "DURATION",
        "When consumers find an encrypted message stale, or `none`. Default: 5m.",
    ),
]


def _for_side(side: str, option: str, metavar: str, what: str) -> object:
    place = "source" if side == "from" else "target"
    return options.text(f"--{side}-{option}", metavar, f"The {place}'s {what}.")


@dataclass(frozen=True)
class _ConnectOptions:
    """The options with which to connect to a source or a target."""

    url: str = field(repr=False)
    prefix: str | None = None
    state: str | None = field(default=None, repr=False)
    ca_file: str | None = None

    def source(self) -> contextlib.AbstractAsyncContextManager[Client]:
        for url in self._urls():
            if (file := _missing_database(url)) is not None:
                raise InvalidArgument(f"there is no database {file}")
        self._require_durable("a source")
        return self._connect(self.url, self.state)

    def target(self, dry_run: bool) -> contextlib.AbstractAsyncContextManager[Client]:
        if not dry_run:
            self._require_durable("a target")
            return self._connect(self.url, self.state)
        # Opening a SQLite file makes it, which a dry run must not.
        url, *state = ("memory://" if _missing_database(url) else url for url in self._urls())
        return self._connect(url, state[0] if state else None)

    def _urls(self) -> list[str]:
        """The URL, followed by that of the state broker if this is SQS and it has one."""
        found = resolve(self.url, state=self.state)
        return [self.url, found.state] if found.scheme == "sqs" and found.state else [self.url]

    def _require_durable(self, role: str) -> None:
        if any(scheme_of(url.strip()) == "memory" for url in self._urls()):
            raise InvalidArgument(f"memory:// ends with this command, so it cannot be {role}")

    def _connect(
        self, url: str, state: str | None
    ) -> contextlib.AbstractAsyncContextManager[Client]:
        # Encrypted bodies move as they are, so no keys are needed, whatever the environment says.
        return connect(url, prefix=self.prefix, state=state, tls=self.ca_file, crypto=False)


def migrate(
    source: Annotated[
        str, typer.Option("--from", metavar="URL", envvar="QRT_FROM", help="Where the queues are.")
    ],
    target: Annotated[
        str, typer.Option("--to", metavar="URL", envvar="QRT_TO", help="Where they are to go.")
    ],
    queues: Queues = None,
    dry_run: DryRun = False,
    check: Check = False,
    accept_losses: AcceptLosses = False,
    accept_loss: AcceptLoss = None,
    in_place: InPlace = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep forwarding until stopped with Ctrl-C.")
    ] = False,
    rate: Rate = None,
    parallel: Annotated[
        int, typer.Option("--parallel", metavar="N", help="Sessions of a queue to move at once.")
    ] = 16,
    wait: Annotated[
        float | None,
        options.duration(
            "--wait", help="How long to wait for locked or delayed messages. Default: one lock."
        ),
    ] = None,
    max_message_age: MaxMessageAge = None,
    from_prefix: Annotated[str | None, _for_side("from", "prefix", "TEXT", "name prefix")] = None,
    to_prefix: Annotated[str | None, _for_side("to", "prefix", "TEXT", "name prefix")] = None,
    from_state: Annotated[str | None, _for_side("from", "state", "URL", "state broker")] = None,
    to_state: Annotated[str | None, _for_side("to", "state", "URL", "state broker")] = None,
    from_ca_file: Annotated[str | None, _for_side("from", "ca-file", "FILE", "CA file")] = None,
    to_ca_file: Annotated[str | None, _for_side("to", "ca-file", "FILE", "CA file")] = None,
    as_json: Json = False,
) -> None:
    """Move queues and topics to another provider. Safe to interrupt: run it again to go on."""
    from queue_runtime import migration

    old = _ConnectOptions(source, from_prefix, from_state, from_ca_file)
    new = _ConnectOptions(target, to_prefix, to_state, to_ca_file)
    names, max_age, stop = _names(queues), _max_age(max_message_age), asyncio.Event()
    accepted, dry_run = _accepted(accept_losses, accept_loss), dry_run or check

    async def work() -> list[migration.QueueReport] | None:
        async with old.source() as origin, new.target(dry_run) as destination:
            if dry_run:
                plans = await migration.plan(
                    origin, destination, names, max_message_age=max_age, in_place=in_place
                )
                _show_dry_run(plans, accepted, check, as_json)
                return None
            with (
                _graceful_stop(stop),
                migration_output.reporting_progress(follow, as_json) as watch,
            ):
                return await migration.migrate(
                    origin,
                    destination,
                    names,
                    accept_losses=accepted,
                    in_place=in_place,
                    max_message_age=max_age,
                    rate=rate,
                    parallel=parallel,
                    wait=wait,
                    follow=follow,
                    stop=stop,
                    on_progress=watch,
                )

    with migration_output.explaining_losses(as_json):
        reports = asyncio.run(work())
    if reports is not None:
        migration_output.print_reports(reports, as_json)
        if stop.is_set() and not follow and not all(report.complete for report in reports):
            output.note("Stopped. Run the same command to go on.")
            raise typer.Exit(output.INTERRUPTED)
        migration_output.require_complete(reports, "at the source")


def export(
    queues: Annotated[
        list[str] | None, typer.Argument(metavar="QUEUE", help="Or a topic. Default: all.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: standard output."),
    ] = None,
    url: Url = None,
) -> None:
    """Write definitions, messages and session state as JSON Lines. Nothing is consumed."""
    from queue_runtime import migration

    to_stdout = file is None or str(file) == "-"
    if to_stdout and sys.stdout.isatty():
        raise output.Failure("an export is not for a terminal: pass --output FILE, or redirect it")

    async def work() -> dict[str, int]:
        async with _ConnectOptions(resolve_url(url)).source() as client:
            out = file if file and not to_stdout else sys.stdout.buffer
            with progress("Exporting", None) as advance:
                return await migration.export_queues(
                    client, out, queues or None, on_progress=advance
                )

    counts = asyncio.run(work())
    messages = output.counted(sum(counts.values()), "message")
    topics = {name.removeprefix(TOPIC_PREFIX) for name in counts if name.startswith(TOPIC_PREFIX)}
    owned = sum(name.rpartition("/subscriptions/")[0] in topics for name in counts)
    places = output.counted(len(counts) - len(topics) - owned, "queue")
    if topics:
        places += f" and {output.counted(len(topics), 'topic')}"
        places += f" with {output.counted(owned, 'subscription')}"
    output.note(f"Exported {messages} from {places}.")


def import_(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="An export, or - for standard input.")
    ],
    queues: Queues = None,
    dry_run: DryRun = False,
    check: Check = False,
    accept_losses: AcceptLosses = False,
    accept_loss: AcceptLoss = None,
    in_place: InPlace = False,
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="As newly sent: restart TTLs, and ignore earlier imports."),
    ] = False,
    rate: Rate = None,
    max_message_age: MaxMessageAge = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Load an export. The whole file is checked before anything is written."""
    from queue_runtime import migration

    names, max_age = _names(queues), _max_age(max_message_age)
    accepted = _accepted(accept_losses, accept_loss)
    if file == "-":
        stdio.require_input()
    stream = sys.stdin.buffer if file == "-" else file
    target = _ConnectOptions(resolve_url(url))

    async def plan() -> list[migration.QueuePlan]:
        async with target.target(dry_run=True) as client:
            return await migration.plan_import(
                client, stream, names, max_message_age=max_age, fresh=fresh, in_place=in_place
            )

    async def load() -> list[migration.QueueReport]:
        async with target.target(dry_run=False) as client:
            with migration_output.reporting_progress(False, as_json) as watch:
                return await migration.import_queues(
                    client,
                    stream,
                    names,
                    accept_losses=accepted,
                    in_place=in_place,
                    max_message_age=max_age,
                    fresh=fresh,
                    rate=rate,
                    on_progress=watch,
                )

    if dry_run or check:
        return _show_dry_run(asyncio.run(plan()), accepted, check, as_json)
    is_stream = file == "-" or Path(file).is_fifo() or Path(file).is_char_device()
    if _missing_database(target.url) and not is_stream:
        asyncio.run(plan())  # A bad file leaves not even an empty database.
    with migration_output.explaining_losses(as_json):
        reports = asyncio.run(load())
    migration_output.print_reports(reports, as_json)
    migration_output.require_complete(reports, "in the file")


def _accepted(everything: bool, given: list[str] | None) -> bool | list[str]:
    from queue_runtime.migration.losses import Accepted

    kinds = [kind.strip() for text in given or () for kind in text.split(",")]
    Accepted(kinds)  # A dry run refuses a mistyped kind too.
    return everything or kinds


def _show_dry_run(
    plans: "list[QueuePlan]", accepted: bool | list[str], check: bool, as_json: bool
) -> None:
    from queue_runtime.migration.losses import Accepted

    migration_output.print_plans(plans, as_json)
    if kinds := Accepted(accepted).remaining(plans):
        output.note(f"A real run would stop: {migration_output.explain_kinds(kinds)}.")
        if check:
            raise typer.Exit(HAS_LOSSES)


def _names(queues: list[str] | None) -> dict[str, str | None] | None:
    names: dict[str, str | None] = {}
    for text in queues or ():
        old, renamed, new = text.partition("=")
        if names.setdefault(old, new if renamed else None) != (new if renamed else None):
            raise InvalidArgument(f"queue {old!r} is given two targets")
    return names or None


def _max_age(text: str | None) -> float | None:
    """The option, or else what consumers with this environment would use."""
    if text is None:
        stem = "QUEUE_RUNTIME_CRYPTO_"
        setting = {
            k.removeprefix(stem): v for k, v in own_variables().items() if k.startswith(stem)
        }
        unchecked = setting.get("VALIDATE_FRESHNESS", "").lower() in ("false", "no", "off", "0")
        if unchecked or setting.get("FRESHNESS") == "enqueue":
            return None
        text = setting.get("MAX_MESSAGE_AGE") or "5m"
    return None if text == "none" else quantities.parse_duration(text)


def _missing_database(url: str) -> Path | None:
    if not url.lower().startswith("sqlite:"):
        return None
    from queue_runtime_broker.store.urls import sqlite_path

    path = sqlite_path(url.partition("?")[0])
    return None if path.exists() else path


@contextlib.contextmanager
def _graceful_stop(stop: asyncio.Event) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM lets the batches under way finish. The next acts as usual."""
    loop = asyncio.get_running_loop()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def install(*, graceful: bool) -> None:
        with contextlib.suppress(ValueError):  # Only the main thread gets signals.
            for number, previous in usual.items():
                signal.signal(number, on_signal if graceful else previous)

    def on_signal(*_: object) -> None:
        install(graceful=False)
        loop.call_soon_threadsafe(stop.set)

    install(graceful=True)
    try:
        yield
    finally:
        install(graceful=False)
