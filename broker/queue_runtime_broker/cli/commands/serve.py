"""`qrt serve`."""

from __future__ import annotations

import re
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.options import ConfigFile, DataDir

if TYPE_CHECKING:
    from queue_runtime_broker.server.server import Server
    from queue_runtime_broker.server.settings import ServerSettings


def serve(
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Where to listen. Default: 127.0.0.1.")
    ] = None,
    port: Annotated[
        list[int] | None,
        typer.Option(
            "--port", metavar="PORT", help="Default: 9672. 0 picks a free one. Repeat it for more."
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Processes that serve the port, to use N cores. Default: 1."
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Share the queues with the database's other nodes, which reach this one here.",
        ),
    ] = None,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="A sqlite:, postgresql: or memory: URL. Default: SQLite in the data folder.",
        ),
    ] = None,
    durability: Annotated[
        str | None,
        typer.Option(
            metavar="LEVEL",
            help="full (the default), or relaxed: faster on SQLite, but a power cut loses commits.",
        ),
    ] = None,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    log_level: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="debug (logs every request), info, warning or error."),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback even with no access keys.")
    ] = False,
    testing: Annotated[
        bool,
        typer.Option(
            "--testing",
            help="Turn on the test controls. Without a database setting, keep data in memory.",
        ),
    ] = False,
) -> None:
    """Run the broker: its own API, SQS and Service Bus, all on one port."""
    from queue_runtime_broker.server.config import config_path, load_config

    settings = load_config(
        config,
        host=host,
        port=port[0] if port else None,
        extra_ports=port[1:] if port and port[1:] else None,
        workers=workers,
        advertise=advertise,
        durability=durability,
        log_level=log_level,
        database=database,
        data_dir=data_dir,
        insecure=insecure or None,
    )

    from queue_runtime_broker.server import process

    extension = None
    if testing and settings.workers > 1:
        raise output.Failure("the test controls work within one process: use --workers 1")
    if testing:
        from queue_runtime_broker.testing.extension import ControlsExtension, with_testing_defaults

        settings, extension = with_testing_defaults(settings), ControlsExtension()

    async def started(server: Server) -> None:
        print_banner(settings, server, {"--config": config, "--data-dir": data_dir}, testing)

    if settings.workers > 1:
        from queue_runtime_broker.server.workers import supervisor

        supervisor.run(settings, started, config_path(config))
    else:
        process.run(settings, started, extension, config_path(config))


def print_banner(
    settings: ServerSettings, server: Server, options: dict[str, object], testing: bool = False
) -> None:
    """`options` are those that `qrt env` needs to find this server."""
    given = [str(word) for pair in options.items() if pair[1] is not None for word in pair]
    endpoint, access = server.context.endpoint, server.context.access
    keys = output.counted(len(access.keys), "access key")
    if access.open:
        reach = "anyone who reaches the port" if settings.insecure else "any local program"
        keys = f"no keys: {reach} has every right"
    url = endpoint.url if access.open else endpoint.url.replace("://", "://NAME:SECRET@")
    rows = {"Database": _shown(settings.database_url), "Access": keys}
    if settings.durability == "relaxed":
        rows["Durability"] = "relaxed: a power cut can lose acknowledged messages"
    if settings.extra_ports:
        rows["Other ports"] = ", ".join(map(str, settings.extra_ports))
    if settings.workers > 1:
        rows["Workers"] = str(settings.workers)
    if testing:
        rows["Testing"] = "the manage right can reset queues, move the clock and inject faults"
    if endpoint.host != settings.host:
        rows["Bound to"] = settings.host
    if endpoint.ca_file is not None:
        rows["Certificate"] = str(endpoint.ca_file)
    if settings.console.enabled:
        rows["Console"] = f"{endpoint.url}/"
    rows |= {
        "Python": f'queue_runtime.connect("{url}")',
        "HTTP": f"curl {url}/v1/queues",
        "AWS, Azure SDKs": f'eval "$({shlex.join(["qrt", "env", *given])})"',
        "  in PowerShell": f"{_powershell_env(given)} | Out-String | Invoke-Expression",
    }
    output.line(f"queue-runtime is listening on {endpoint.url}")
    output.fields({f"  {name}": value for name, value in rows.items()})


def _powershell_env(given: list[str]) -> str:
    words = (
        word if re.fullmatch(r"[\w./-]+", word) else "'{}'".format(word.replace("'", "''"))
        for word in given
    )
    return " ".join(["qrt env --shell powershell", *words])


def _shown(database_url: str) -> str:
    """Without the user, the password or any option, since an option can be a password."""
    scheme, _, rest = database_url.partition("://")
    if scheme == "memory":
        return "memory:// (nothing is kept when the broker stops)"
    if scheme.startswith("sqlite"):
        return database_url
    if "@" in rest.partition("?")[2] or not rest:
        return "PostgreSQL"
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
