"""`qrt demo`."""

from __future__ import annotations

import tempfile
from typing import TYPE_CHECKING, Annotated

import typer

from queue_runtime_broker.cli.support import output

if TYPE_CHECKING:
    from queue_runtime_broker.server.server import Server


def demo(
    port: Annotated[
        int | None,
        typer.Option("--port", metavar="PORT", help="Default: 9672. 0 picks a free one."),
    ] = None,
) -> None:
    """Run a throwaway broker with sample traffic, to try the console."""
    from queue_runtime_broker.cli.support import demo_traffic
    from queue_runtime_broker.server import process
    from queue_runtime_broker.server.config import load_config

    async def started(server: Server) -> None:
        engine, url = server.context.engine, server.context.endpoint.url
        await demo_traffic.set_up(engine)
        output.line(f"The demo is listening on {url}")
        output.fields(
            {
                "  Console": f"{url}/",
                "  A poison message": f"qrt history payments {demo_traffic.POISON_ID} --url {url}",
                "  Live events": f"qrt log orders --since now --follow --url {url}",
            }
        )
        output.line("It keeps everything in memory. Ctrl-C stops it.")
        await demo_traffic.run(engine)

    with tempfile.TemporaryDirectory(prefix="qrt-demo-") as folder:
        # The environment is ignored, so that no variable can point the demo at a real database.
        history = {"max_age": "30m", "max_bytes": "16MiB"}
        settings = load_config(
            None, {}, port=port, database="memory://", data_dir=folder, history=history
        )
        process.run(settings, started)
