"""`qrt capabilities`."""

from queue_runtime import Capabilities, Client
from queue_runtime._model.capabilities import FEATURES
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.options import Json, Url


def capabilities(url: Url = None, as_json: Json = False) -> None:
    """Show what the provider does natively, emulates or refuses, and its limits."""

    async def ask(client: Client) -> Capabilities:
        return client.capabilities

    found = with_client(url, ask)
    if as_json:
        output.json_line(
            {
                "provider": found.provider,
                "features": dict(found),
                "notes": found.notes,
                "limits": found.limits,
            }
        )
        return
    output.line(f"Provider: {found.provider}")
    output.line()
    output.table(
        ["feature", "support", "notes"],
        ([name, found[name], found.notes.get(name, FEATURES[name])] for name in found),
    )
    output.line()
    output.table(["limit", "value"], found.limits.items())
