"""Refusing to move or export a queue onto itself, which could destroy its messages."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence

from queue_runtime._client.addresses import address_of, database_file
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX
from queue_runtime.errors import InvalidArgument, QueueNotFound, Unauthorized
from queue_runtime.migration import adapt_definition
from queue_runtime.migration.endpoint import MigrationEndpoint, log
from queue_runtime.migration.planning import PlanDraft
from queue_runtime.migration.results import QueuePlan

PROBE = "qrt-probe-"


def require_other_addresses(
    drafts: Sequence[PlanDraft], source: MigrationEndpoint, target: MigrationEndpoint
) -> None:
    """Refuse a target whose URL and name show that it is one of the sources."""
    sources = {place for draft in drafts for place in _places(source, draft.source.name)}
    for draft in drafts:
        if sources.intersection(_places(target, draft.chosen.name)):
            raise _same_queue(draft.chosen.name)


def require_other_file(path: str | os.PathLike[str], source: MigrationEndpoint) -> None:
    """An export replaces its file, so the file must not be the source's database."""
    options, real = source.connection.options, os.path.realpath(path)
    for url in filter(None, (options.url, options.state)):
        if database_file(url) in (real, real.removesuffix("-wal")):
            raise InvalidArgument(f"{os.fspath(path)} holds the queues: export to another file")


async def require_other_services(
    plans: Sequence[QueuePlan], source: MigrationEndpoint, target: MigrationEndpoint
) -> None:
    """A service can have many addresses, so create a queue at one end and look at the other."""
    names = {_stem(source, plan.source.name).lower() for plan in plans}
    suspects = [
        plan.target.name
        for plan in plans
        if plan.target_exists and _stem(target, plan.target.name).lower() in names
    ]
    if not suspects:
        return
    for maker, other in ((target, source), (source, target)):
        with contextlib.suppress(Unauthorized):
            if await _sees_new_queue(maker, other):
                raise _same_queue(suspects[0])
            return
    log.warning("these credentials cannot check that the two URLs lead to different services")


async def _sees_new_queue(maker: MigrationEndpoint, other: MigrationEndpoint) -> bool:
    name = PROBE + secrets.token_hex(6)
    await maker.client.create_queue(
        adapt_definition.nearest_definition(QueueDefinition(name), name, maker)
    )
    try:
        await other.provider.get_queue(maker.connection.full_name(name))
    except (QueueNotFound, InvalidArgument):
        return False
    finally:
        await maker.client.delete_queue(name)
    return True


def _same_queue(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"the target {name!r} is the same queue as a source: "
        "give the target another URL, prefix, state broker or name"
    )


def _stem(endpoint: MigrationEndpoint, name: str) -> str:
    return endpoint.connection.full_name(name).removesuffix(FIFO_SUFFIX)


def _places(endpoint: MigrationEndpoint, name: str) -> Iterator[tuple[object, str]]:
    """The address and name of each queue that stores this one's messages."""
    options, owner = endpoint.connection.options, id(endpoint.connection)
    address = address_of(options.url, owner)
    if endpoint.traits.credential_selects_account:
        address = address, id(options.provider.credential)
    yield address, _stem(endpoint, name)
    if options.state and (
        in_state := endpoint.traits.state_queue(endpoint.connection.full_name(name))
    ):
        yield address_of(options.state, owner), in_state
