"""`qrt verify` and `qrt db`: the commands that open the database themselves."""

import asyncio
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from queue_runtime._client.options import resolve
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import given_url
from queue_runtime_broker.cli.support.options import ConfigFile, DataDir, Json
from queue_runtime_broker.store.urls import database_kind, postgres_address, sqlite_path

app = typer.Typer(no_args_is_help=True, help="Look after the broker's database.")

DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        "--url",
        "--database",
        metavar="URL",
        help="The database. Default: QUEUE_RUNTIME_URL if it names one, or else `qrt serve`'s.",
    ),
]


def find_database(
    url: str | None, data_dir: str | None, config: Path | None, *, make_folder: bool = False
) -> str:
    """Choose the database, name it on standard error, and return its URL."""
    found = given_url(url)
    if url is not None and not names_database(url):
        raise InvalidArgument(
            "this command opens the database itself: give its sqlite:// or postgresql:// URL"
        )
    if found and (url or (names_database(found) and data_dir is None and config is None)):
        found = resolve(found).url
    else:
        from queue_runtime_broker.server.config import load_config

        settings = load_config(config, data_dir=data_dir)
        if make_folder and settings.database is None:
            settings.data_path.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = settings.database_url
    match database_kind(found):
        case "sqlite":
            output.note(f"Database: {sqlite_path(found)}")
        case "postgresql":
            address = postgres_address(found)
            output.note(f"Database: {address.arguments['database'] or 'default'}, {address.label}")
        case _:
            raise InvalidArgument("memory:// keeps nothing once its process ends")
    return found


def names_database(url: str) -> bool:
    try:
        return bool(database_kind(url))
    except InvalidArgument:
        return False


async def require_set_up(database: str) -> None:
    """Opening a database sets it up, which would hide a mistyped path or a failed restore."""
    from queue_runtime_broker.store.opening import is_set_up

    if database_kind(database) == "sqlite" and not sqlite_path(database).exists():
        raise InvalidArgument(f"{sqlite_path(database)} does not exist")
    if not await is_set_up(database):
        raise output.Failure("the database has no queue-runtime tables: it is empty, or another's")


def verify(
    url: DatabaseUrl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Check checksums, and that each snapshot plus the later log equals a replay."""
    database = find_database(url, data_dir, config)
    kinds, faulty = asyncio.run(_verify(database, as_json))
    checked = output.counted_kinds(kinds)
    if faulty:
        raise output.Failure(f"found faults in {faulty} of {checked}")
    if not as_json:
        output.line(f"Checked {checked}: no faults.")


async def _verify(database: str, as_json: bool) -> tuple[Counter[str], int]:
    """Returns how many of each kind were checked, and how many had faults."""
    from queue_runtime_broker.engine.persistence.verify import verify_store
    from queue_runtime_broker.store.opening import open_store

    await require_set_up(database)
    kinds, faulty = Counter[str](), 0
    store = await open_store(database, writing=False)
    try:
        async for report in verify_store(store):
            kinds[report.kind] += 1
            faulty += bool(report.faults)
            if as_json:
                output.json_line(asdict(report))
                continue
            counts = f"log rows {report.rows:,}, snapshots {report.snapshots:,}"
            name = f"topic {report.queue}" if report.kind == "topic" else report.queue
            for finding in report.faults or [f"ok ({counts}, bodies {report.bodies:,})"]:
                output.line(f"{name}: {finding}")
    finally:
        await store.close()
    return kinds, faulty


@app.command()
def upgrade(
    url: DatabaseUrl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Bring the schema up to this release, or set up an empty database."""
    from queue_runtime_broker.store.opening import upgrade_database

    database = find_database(url, data_dir, config, make_folder=True)
    before, after = asyncio.run(upgrade_database(database))
    if before is None:
        sentence = f"Set up the schema, at revision {after}."
    elif before == after:
        sentence = f"The schema is up to date, at revision {after}."
    else:
        sentence = f"Upgraded the schema from revision {before} to {after}."
    output.outcome(as_json, {"before": before, "after": after}, sentence)


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The copy. It must not exist yet.")],
    url: DatabaseUrl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Copy a SQLite database as of one instant. Brokers may go on using it."""
    from queue_runtime_broker.store.opening import backup_sqlite

    asyncio.run(backup_sqlite(find_database(url, data_dir, config), file))
    size = file.stat().st_size
    output.outcome(as_json, {"file": str(file), "bytes": size}, f"Wrote {file} ({size:,} bytes).")
