"""`qrt db prune`: runs housekeeping now, and shows or sets the limits on history."""

import asyncio
from typing import Annotated, Any

import typer

from queue_runtime._model.limits import MAX_DURATION_SECONDS
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker import quantities
from queue_runtime_broker.cli.commands.database import DatabaseUrl, find_database, require_set_up
from queue_runtime_broker.cli.support import options, output
from queue_runtime_broker.cli.support.options import ConfigFile, DataDir

_MAX_BYTES = 2**63 - 1


def prune(
    max_age: Annotated[
        float | None,
        options.duration("--max-age", help="Store this limit on the age of history, then prune."),
    ] = None,
    max_bytes: Annotated[
        int | None,
        options.parsed(
            quantities.parse_size,
            "SIZE",
            "--max-bytes",
            help="Store this limit on each queue's history, then prune.",
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove all history this once, whatever the limits.")
    ] = False,
    show: Annotated[
        bool, typer.Option("--show", help="Only print the limits and the free space.")
    ] = False,
    url: DatabaseUrl = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: options.Json = False,
) -> None:
    """Remove old history and what deleted queues left. Unsettled messages always stay."""
    if show and (everything or max_age is not None or max_bytes is not None):
        raise InvalidArgument("--show changes nothing: leave out --all, --max-age and --max-bytes")
    if max_age is not None and not 0 < max_age <= MAX_DURATION_SECONDS:
        longest = quantities.format_duration(MAX_DURATION_SECONDS)
        raise InvalidArgument(f"--max-age must be above 0 and at most {longest}")
    if max_bytes is not None and not 0 < max_bytes <= _MAX_BYTES:
        raise InvalidArgument("--max-bytes must be above 0 and below 8 EiB")
    database = find_database(url, data_dir, config)
    report = asyncio.run(_prune(database, max_age, max_bytes, everything=everything, show=show))
    if as_json:
        output.json_line(report)
    else:
        _print(report)
    if failures := report["failures"]:
        raise output.Failure(f"passed over {output.counted(len(failures), 'queue')}")


async def _prune(
    database: str, max_age: float | None, max_bytes: int | None, *, everything: bool, show: bool
) -> dict[str, Any]:
    from queue_runtime_broker.engine.background.housekeeping import NO_HISTORY
    from queue_runtime_broker.engine.engine import Engine
    from queue_runtime_broker.store.opening import open_store

    await require_set_up(database)
    # The engine is not started, so it does nothing but what is asked here.
    engine = Engine(await open_store(database))
    try:
        if max_age is not None or max_bytes is not None:
            await engine.history_limits.store(max_age, max_bytes)
        limits = await engine.history_limits.read()
        failures = {} if show else await engine.maintain(NO_HISTORY if everything else None)
        space = await engine.disk.measure()
    finally:
        await engine.close()
    return {
        "max_age": limits.max_age_ms / 1000,
        "max_bytes": limits.max_bytes,
        "stored": engine.history_limits.known,
        "free_bytes": space.free if space else None,
        "reserve_bytes": space.reserve if space else None,
        "failures": {output.destination(name): str(error) for name, error in failures.items()},
    }


def _print(report: dict[str, Any]) -> None:
    fields = {
        "max age": quantities.format_duration(report["max_age"]),
        "max bytes": quantities.format_size(report["max_bytes"]),
    }
    if report["free_bytes"] is not None:
        fields["free"] = f"{report['free_bytes'] >> 20:,} MiB"
        fields["reserve"] = f"{report['reserve_bytes'] >> 20:,} MiB"
    output.fields(fields)
    if not report["stored"]:
        output.note(
            "An earlier release made this database and stored no limits, so cautious ones apply. "
            "Store yours with --max-age and --max-bytes."
        )
    for queue, error in report["failures"].items():
        output.note(f"{queue}: {error}")
