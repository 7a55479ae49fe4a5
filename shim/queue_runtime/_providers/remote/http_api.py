"""The one call that the remote provider makes to the HTTP API, for servers that need it."""

from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._protocols.native.values import definition_from
from queue_runtime._providers.remote.dialing import Address
from queue_runtime.errors import OutcomeUnknown, error_named


class _Problem(msgspec.Struct):
    error: str
    message: str


async def patch_queue(
    address: Address, queue: str, settings: dict[str, Any], timeout: float
) -> QueueDefinition:
    try:
        async with (
            aiohttp.ClientSession() as session,
            session.patch(
                f"{address.url}/v1/queues/{quote(queue, safe='')}",
                json=settings,
                headers={"Authorization": address.authorization} if address.authorization else {},
                ssl=address.tls,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(timeout),
            ) as response,
        ):
            body = await response.read()
        if response.status == 200:
            changed = msgspec.json.decode(body, type=dict[str, Any])
            return definition_from(changed, ignore_unknown=True)
        problem = msgspec.json.decode(body, type=_Problem)
    except msgspec.DecodeError:
        raise OutcomeUnknown(f"{address.url} answered HTTP {response.status}") from None
    except (aiohttp.ClientError, OSError):
        # The library's error can quote the request's headers, and with them the secret.
        raise OutcomeUnknown(f"{address.url} did not answer; it is safe to try again") from None
    raise error_named(problem.error)(problem.message)
