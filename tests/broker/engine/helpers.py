import asyncio

from queue_runtime._model.arguments import Action
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.engine.persistence.verify import verify_store


async def make(engine, name="q", **settings):
    await engine.create_queue(name, Settings(**settings))
    return engine.queue(name, "test")


def sending(*bodies, session=None, request=None, **options):
    new_messages = [
        encode_content(Content(b.encode(), b[:20], session_id=session), **options) for b in bodies
    ]
    return cmd.Send(new_messages, request=request)


def bodies(deliveries):
    return [delivery.content.body.decode() for delivery in deliveries]


def settling(deliveries, action=Action.COMPLETE, **options):
    return cmd.Settle([delivery.token for delivery in deliveries], action, **options)


async def held(queue, dead=False):
    return bodies(await queue.peek(cmd.Peek(1000, dead=dead)))


async def faults(engine):
    return [fault async for report in verify_store(engine.store) for fault in report.faults]


async def settle_down():
    """Let everything that is ready run; the memory store never waits for anything else."""
    for _ in range(200):
        await asyncio.sleep(0)
