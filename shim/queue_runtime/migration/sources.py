"""Opening the source's queues, together with the queues that hold their dead letters."""

from dataclasses import replace

from queue_runtime._protocols.sqs.names import fifo_name
from queue_runtime.errors import InvalidArgument, QueueNotFound
from queue_runtime.migration import identity, planning
from queue_runtime.migration.adapt_details import same_queue
from queue_runtime.migration.endpoint import MigrationEndpoint
from queue_runtime.migration.planning import Queues
from queue_runtime.migration.reader_queue import ReaderQueue
from queue_runtime.migration.source_queue import ProviderQueue, SourceQueue


async def open_source_queues(
    source: MigrationEndpoint, queues: Queues
) -> list[tuple[SourceQueue, str | None]]:
    """Each source queue, and the name that it was given for the target."""
    names = planning.chosen_names(queues)
    if names is None:
        listed = await source.client.list_queues()
        names = {each.name: None for each in listed if identity.PROBE not in each.name}
    opened = [await open_source_queue(source, name) for name in names]
    # The list grows as it is read, since a dead-letter queue can have one of its own.
    for queue in opened:
        if (name := queue.details.dead_letter_queue) is None:
            continue
        if not any(_is_named(each, name) for each in opened):
            if await _serves_others(queue, name, opened):
                continue
            try:
                opened.append(await open_source_queue(source, name))
            except (InvalidArgument, QueueNotFound):
                continue  # It is gone, a topic, or outside the prefix. The plan says so.
        queue.moves_dead_letter_queue = True
    return [(queue, names.get(queue.name)) for queue in opened]


def _is_named(queue: SourceQueue, name: str) -> bool:
    """On SQS case counts, and `orders` and `orders.fifo` can be two queues."""
    if isinstance(queue, ReaderQueue):
        return name == (fifo_name(queue.name) if queue.definition.sessions else queue.name)
    return same_queue(queue.name, name)


async def open_source_queue(source: MigrationEndpoint, name: str) -> SourceQueue:
    full_name = source.connection.full_name(name)
    queue: SourceQueue
    if reader := await source.call_with_retries(lambda _: source.traits.open_reader(full_name)):
        queue = ReaderQueue(source, name, reader)
    else:
        queue = ProviderQueue(source, replace(await source.client.get_queue(name), name=name))
    await queue.load_details()
    return queue


async def _serves_others(queue: SourceQueue, name: str, chosen: list[SourceQueue]) -> bool:
    """Whether the dead-letter queue `name` also serves a queue that is not to move."""
    source = queue.endpoint
    if isinstance(queue, ReaderQueue):
        others = queue.shares_dead_letters_with
        return not all(any(same_queue(other, each.queue) for each in chosen) for other in others)
    for other in await source.client.list_queues():
        if not any(same_queue(other.name, each.name) for each in chosen):
            details = await source.details(other.name)
            if details and same_queue(details.dead_letter_queue or "", name):
                return True
    return False
