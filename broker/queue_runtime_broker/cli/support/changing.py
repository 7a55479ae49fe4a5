"""Changing some of a queue's settings, without undoing another caller's change to the others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from queue_runtime import Client, QueueDefinition
from queue_runtime._client.client import connection_of
from queue_runtime._client.options import Options
from queue_runtime.errors import OutcomeUnknown
from queue_runtime_broker.cli.support.output import Failure


async def change_settings(
    client: Client, queue: str, changes: Mapping[str, Any]
) -> QueueDefinition:
    """A broker applies `changes` under the queue's lock. A cloud takes only whole definitions."""
    from queue_runtime_broker.embedded import EmbeddedProvider

    def changed(definition: QueueDefinition) -> QueueDefinition:
        return replace(definition, **changes)

    # This also has the client report a bad value, or a broker that is away, in its usual words.
    wanted = changed(await client.get_queue(queue))
    connection = connection_of(client)
    name, provider = connection.full_name(queue), (await connection.unsealed()).inner
    if connection.options.scheme in ("http", "https"):
        await _patch(connection.options, name, changes)
    elif isinstance(provider, EmbeddedProvider):
        await provider.engine.update_queue(
            await provider.resolve_to_change(name),
            lambda settings: settings.with_definition(changed(settings.definition(name))),
            "embedded",
        )
    else:
        await client.update_queue(wanted)
    return wanted


async def _patch(options: Options, queue: str, changes: Mapping[str, Any]) -> None:
    """Through the HTTP API, since the client's own protocol replaces every setting."""
    import aiohttp

    from queue_runtime._protocols.native.records import ERROR_HEADER
    from queue_runtime._providers.remote.dialing import Address

    address = Address.parse(options.url, options.provider)
    try:
        async with (
            aiohttp.ClientSession() as session,
            session.patch(
                f"{address.url}/v1/queues/{quote(queue, safe='')}",
                json=changes,
                headers={"Authorization": address.authorization} if address.authorization else {},
                ssl=address.tls,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(options.provider.operation_timeout),
            ) as response,
        ):
            if response.status != 200:
                fallback = f"{address.url} answered HTTP {response.status}"
                raise Failure(response.headers.get(ERROR_HEADER, fallback))
    except (aiohttp.ClientError, OSError):
        # The library's own words can quote the request's headers, and with them the secret.
        raise OutcomeUnknown(f"{address.url} did not answer; it is safe to try again") from None
