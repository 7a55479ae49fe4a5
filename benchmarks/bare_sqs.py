"""The least that can answer `SendMessage`: an aiohttp handler that calls the engine directly.

It checks no signature, right or limit, and keeps no metrics. So no front end on aiohttp can be
faster. Run it with a SQLite URL. It prints its port, and serves until its input ends.
"""

import asyncio
import gc
import hashlib
import sys

import msgspec
from aiohttp import web

from queue_runtime_broker.core.commands import Send
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.engine.engine import Engine, EngineOptions
from queue_runtime_broker.frontends.aws.ids import Ids
from queue_runtime_broker.server.process import new_event_loop
from queue_runtime_broker.store.opening import open_store_when_ready


async def serve(url: str) -> None:
    engine = Engine(await open_store_when_ready(url, None), EngineOptions(server=True))
    await engine.start()
    await engine.create_queue("bench", Settings())
    queue, ids = engine.queue("bench"), Ids()

    async def send_message(request: web.BaseRequest) -> web.Response:
        body = msgspec.json.decode(await request.content.read())["MessageBody"].encode()
        content = Content(body, ids.next())
        await queue.run(Send([encode_content(content)]))
        digest = hashlib.md5(body, usedforsecurity=False).hexdigest()
        reply = {"MD5OfMessageBody": digest, "MessageId": content.message_id}
        return web.Response(body=msgspec.json.encode(reply))

    factory = web.Server(send_message, access_log=None)
    server = await asyncio.get_running_loop().create_server(factory, "127.0.0.1", 0)
    gc.freeze()
    gc.set_threshold(10_000)  # This is what `qrt serve` sets.
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await engine.close()


if __name__ == "__main__":
    new_event_loop().run_until_complete(serve(sys.argv[1]))
