"""`qrt health`: whether the provider and its queues answer."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from queue_runtime.errors import QueueError
from queue_runtime_broker import quantities
from queue_runtime_broker.cli.commands.outbox import print_counts
from queue_runtime_broker.cli.support import options, output
from queue_runtime_broker.cli.support.connection import with_client

if TYPE_CHECKING:
    from queue_runtime import Health


def health(
    queues: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[QUEUE]...", help="Queues that must exist. Default: the first 100."
        ),
    ] = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Check the provider and its queues. The exit status is 1 unless all is well."""
    try:
        report = with_client(url, lambda client: client.health(queues or None))
    except (QueueError, output.Failure) as error:
        if as_json:
            output.json_line({"healthy": False, "error": str(error)})
        raise
    if as_json:
        output.json_line(asdict(report))
    else:
        _print(report)
    if not report.healthy:
        raise typer.Exit(1)


def _print(report: Health) -> None:
    memory = report.resources.memory_bytes
    output.fields(
        {
            "healthy": report.healthy,
            "provider": report.provider,
            "latency": None if report.latency is None else f"{report.latency * 1000:.1f} ms",
            **({"error": report.error} if report.error else {}),
            **({"crypto error": report.crypto_error} if report.crypto_error else {}),
            **({"clock warning": report.clock_warning} if report.clock_warning else {}),
            "circuit": report.circuit.value,
            "client memory": None if memory is None else quantities.format_size(memory >> 20 << 20),
            "client CPU": f"{report.resources.cpu_seconds:.2f} s",
        }
    )
    if report.queues:
        counts = ("active", "locked", "dead_lettered")
        output.line()
        output.table(
            ["queue", "active", "locked", "dead", "status"],
            (
                [q.name, *(getattr(q.stats, count, None) for count in counts), q.error or "ok"]
                for q in report.queues
            ),
        )
    if report.outbox:
        output.line()
        print_counts(report.outbox)
