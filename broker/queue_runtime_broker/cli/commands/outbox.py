"""`qrt outbox`: the messages that applications have committed and that are not in a queue yet."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.commands.database import DatabaseUrl, find_database, require_set_up
from queue_runtime_broker.cli.support import options, output
from queue_runtime_broker.cli.support.options import ConfigFile, DataDir, Json

if TYPE_CHECKING:
    from queue_runtime import OutboxHealth
    from queue_runtime_broker.store.outbox import RefusedRow
    from queue_runtime_broker.store.protocol import Store

T = TypeVar("T")

app = typer.Typer(no_args_is_help=True, help="Look after messages sent in SQL transactions.")

_PAGE_ROWS = 500

Ids = Annotated[
    list[int] | None,
    typer.Argument(metavar="[ID]...", min=1, max=2**63 - 1, help="As `qrt outbox refused` shows."),
]
OfQueue = Annotated[
    str | None, typer.Option("--queue", metavar="NAME", help="Those of this queue, by full name.")
]
All = Annotated[bool, typer.Option("--all", help="Those of every queue.")]


def _with_store(database: str, work: Callable[[Store], Awaitable[T]], *, writing: bool) -> T:
    from queue_runtime_broker.store.opening import open_store
    from queue_runtime_broker.store.outbox import OUTBOX_LEVEL

    async def run() -> T:
        await require_set_up(database)
        store = await open_store(database, writing=writing)
        try:
            await store.require_level(OUTBOX_LEVEL, "the outbox")
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(run())


async def _refused_pages(store: Store, queue: str | None) -> AsyncIterator[list[RefusedRow]]:
    after = 0
    while page := await store.list_refused(queue, after, _PAGE_ROWS):
        yield page
        after = page[-1].id


def print_counts(queues: list[OutboxHealth]) -> None:
    def age(seconds: float | None) -> str | None:
        return None if seconds is None else f"{seconds:,.0f} s"

    output.table(
        ["outbox of queue", "waiting", "oldest waiting", "refused", "oldest refused"],
        (
            [q.queue, q.waiting, age(q.oldest_waiting_age), q.refused, age(q.oldest_refused_age)]
            for q in queues
        ),
    )


@app.command()
def show(
    url: DatabaseUrl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Count each queue's waiting and refused messages. This sends none of them."""
    from dataclasses import asdict

    from queue_runtime_broker.engine.outbox_health import outbox_health

    queues = _with_store(find_database(url, data_dir, config), outbox_health, writing=False)
    if as_json:
        for queue in queues:
            output.json_line(asdict(queue))
    elif queues:
        print_counts(queues)
    else:
        output.line("The outbox is empty.")


@app.command()
def refused(
    queue: OfQueue = None,
    url: DatabaseUrl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """List the messages that their queue would not take, and why."""
    from queue_runtime_broker.times import time_of

    async def print_all(store: Store) -> None:
        table = output.Table(["id", "queue", "message id", "session", "bytes", "sent", "reason"])
        found = False
        async for page in _refused_pages(store, queue):
            found = True
            if as_json:
                for row in page:
                    times = {n: time_of(getattr(row, n)) for n in ("created_at", "refused_at")}
                    output.json_line(row._asdict() | times)
            else:
                table.print(
                    [
                        r.id,
                        r.queue,
                        r.message_id,
                        r.session_id,
                        r.size,
                        time_of(r.created_at),
                        r.reason,
                    ]
                    for r in page
                )
        if not found and not as_json:
            output.line("There are no refused messages.")

    _with_store(find_database(url, data_dir, config), print_all, writing=False)


def _check_choice(ids: list[int] | None, queue: str | None, everything: bool) -> None:
    if [bool(ids), queue is not None, everything].count(True) != 1:
        raise InvalidArgument("give either ids, --queue NAME or --all")


async def _change(
    store: Store,
    change: Callable[[list[int]], Awaitable[int]],
    ids: list[int] | None,
    queue: str | None,
) -> int:
    if not ids:
        pages = _refused_pages(store, queue)
        return sum([await change([row.id for row in page]) async for page in pages])
    from queue_runtime_broker.engine.refused_rows import RefusedRows

    ids = sorted(set(ids))
    for row_id in ids:
        if await RefusedRows(store).get(row_id) is None:
            raise InvalidArgument(f"no refused message has the id {row_id}; nothing was changed")
    return await change(ids)


@app.command()
def retry(
    ids: Ids = None,
    queue: OfQueue = None,
    everything: All = False,
    url: DatabaseUrl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Make refused messages wait again, once the cause is mended."""
    _check_choice(ids, queue, everything)
    database = find_database(url, data_dir, config)
    count = _with_store(database, lambda s: _change(s, s.retry_refused, ids, queue), writing=True)
    sentence = f"Returned {output.counted(count, 'message')} to the outbox."
    output.outcome(as_json, {"retried": count}, sentence)


@app.command()
def delete(
    ids: Ids = None,
    queue: OfQueue = None,
    everything: All = False,
    yes: options.Yes = False,
    url: DatabaseUrl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Delete refused messages for good."""
    _check_choice(ids, queue, everything)
    database = find_database(url, data_dir, config)
    which = output.counted(len(set(ids)), "refused message") if ids else "every refused message"
    output.confirm(f"Delete {which}{f' of {queue}' if queue else ''}?", yes)
    count = _with_store(database, lambda s: _change(s, s.delete_refused, ids, queue), writing=True)
    output.outcome(as_json, {"deleted": count}, f"Deleted {output.counted(count, 'message')}.")
