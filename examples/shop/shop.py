"""A web service that stores an order and its events in one transaction, and the events' worker."""

import json
import os
import sys

import sqlalchemy as sa
from aiohttp import web
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

import queue_runtime as qr

QUEUE = "orders"
ENGINE = web.AppKey("engine", AsyncEngine)

metadata = sa.MetaData()
orders = sa.Table(
    "orders",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("status", sa.Text, nullable=False),
)


async def announce(connection: AsyncConnection, order: str, event: str) -> None:
    # The order is the session, so its events are handled one at a time and in order.
    message = qr.Message(json.dumps({"event": event}), session_id=order)
    await qr.outbox.send_async(connection, QUEUE, message)


async def place(request: web.Request) -> web.Response:
    order = request.match_info["order"]
    try:
        async with request.app[ENGINE].begin() as connection:
            await connection.execute(orders.insert().values(id=order, status="placed"))
            await announce(connection, order, "placed")
            await announce(connection, order, "payment requested")
    except IntegrityError:
        raise web.HTTPConflict(text="that order exists") from None
    return web.json_response({"order": order}, status=201)


async def pay(request: web.Request) -> web.Response:
    order = request.match_info["order"]
    unpaid = orders.update().where(orders.c.id == order, orders.c.status == "placed")
    async with request.app[ENGINE].begin() as connection:
        # The update locks the order's row, which keeps its events in order between requests.
        if not (await connection.execute(unpaid.values(status="paid"))).rowcount:
            raise web.HTTPConflict(text="no such order awaits payment")
        await announce(connection, order, "paid")
    return web.json_response({"order": order})


async def handle(message: qr.ReceivedMessage) -> None:
    print(f"{message.session_id}: {json.loads(message.body)['event']}", flush=True)


async def make_app(url: str) -> web.Application:
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition(QUEUE, sessions=True))

    address = sa.make_url(url)
    driver = "sqlite+aiosqlite" if url.startswith("sqlite") else "postgresql+asyncpg"
    engine = create_async_engine(address.set(drivername=driver))
    if url.startswith("sqlite"):
        # The broker does the checkpoints. See "On SQLite" in docs/outbox.md.
        @sa.event.listens_for(engine.sync_engine, "connect")
        def leave_checkpoints(connection: sa.PoolProxiedConnection, record: object) -> None:
            connection.cursor().execute("PRAGMA wal_autocheckpoint = 0")

    async with engine.begin() as connection:
        await connection.run_sync(metadata.create_all)

    app = web.Application()
    app[ENGINE] = engine
    app.on_cleanup.append(lambda app: engine.dispose())
    app.router.add_put(r"/orders/{order:[\w-]{1,64}}", place)
    app.router.add_post(r"/orders/{order:[\w-]{1,64}}/payment", pay)
    return app


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8080
    web.run_app(make_app(os.environ["QUEUE_RUNTIME_URL"]), host="127.0.0.1", port=port)
