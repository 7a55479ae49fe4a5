import asyncio
import runpy
import signal
import uuid

import pytest
from aiohttp.test_utils import TestClient, TestServer

import queue_runtime as qr
from tests.support.cli import start_qrt
from tests.support.documents import ROOT
from tests.support.moto import sqs_url

STORY = ["o1: placed", "o1: payment requested", "o1: paid"]


@pytest.fixture(scope="module")
def shop():
    return runpy.run_path(str(ROOT / "examples/shop/shop.py"))


async def buy(shop, url):
    async with TestClient(TestServer(await shop["make_app"](url))) as browser:
        assert (await browser.put("/orders/o1")).status == 201
        assert (await browser.put("/orders/o1")).status == 409
        assert (await browser.post("/orders/o1/payment")).status == 200
        assert (await browser.post("/orders/o1/payment")).status == 409


async def work_until_paid(shop, queue):
    async def handle(message):
        await shop["handle"](message)
        if "paid" in message.text:
            worker.stop()

    worker = qr.Worker(queue, handle)
    await worker.run()


async def test_an_orders_events_reach_the_worker_in_order(shop, postgres_url, capsys):
    await buy(shop, postgres_url)
    async with qr.connect(postgres_url) as client:
        await work_until_paid(shop, client.queue("orders"))
    assert capsys.readouterr().out.splitlines() == STORY


async def test_the_relay_takes_them_to_sqs(shop, tmp_path, queue_server, capsys):
    url, sqs = f"sqlite:///{tmp_path}/shop.db", sqs_url(queue_server.url)
    name = f"orders-{uuid.uuid4().hex[:8]}"
    async with qr.connect(url) as client:
        await client.create_queue(qr.QueueDefinition("orders", sessions=True))
    options = "--from", url, "--to", sqs, "--follow", "--accept-losses", "--json"
    with start_qrt("migrate", f"orders={name}", *options) as relay:
        try:
            while b"drained" not in (line := await asyncio.to_thread(relay.stdout.readline)):
                assert line, relay.stderr.read()
            await buy(shop, url)
            async with qr.connect(sqs) as client:
                await work_until_paid(shop, client.queue(name))
        finally:
            relay.send_signal(signal.SIGTERM)
            await asyncio.to_thread(relay.communicate)
    assert capsys.readouterr().out.splitlines() == STORY
