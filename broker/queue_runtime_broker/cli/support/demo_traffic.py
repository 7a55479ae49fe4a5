"""Sample producers and consumers for `qrt demo`. Some are slow, and some fail."""

import asyncio
import itertools
import json
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime.errors import QueueError
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.engine import Engine

POISON_ID = "pay-poison"

_MAX_MESSAGES = 20_000
_QUEUES = [
    QueueDefinition("orders", sessions=True, duplicate_window=60, max_messages=_MAX_MESSAGES),
    QueueDefinition("payments", max_delivery_count=3, lock_duration=5, max_messages=_MAX_MESSAGES),
    QueueDefinition("emails", ttl=300, max_messages=_MAX_MESSAGES),
    QueueDefinition("thumbnails", lock_duration=10, max_messages=_MAX_MESSAGES),
    QueueDefinition("webhooks", max_delivery_count=4, max_messages=_MAX_MESSAGES),
    QueueDefinition("reports", max_messages=_MAX_MESSAGES),
]
_CUSTOMERS = ["ada", "bao", "chidi", "dagny", "emeka", "farah", "goran", "hana", "iker", "jun"]
_COMPLETE = Settlement(Action.COMPLETE)
_numbers = itertools.count(1001)

Handler = Callable[[ReceivedMessage], Settlement]


def _message(prefix: str, body: dict[str, Any], **fields: Any) -> Message:
    fields = {"message_id": f"{prefix}-{next(_numbers)}", **fields}
    region = {"region": random.choice(["eu-west", "us-east", "ap-south"])}
    return Message(json.dumps(body), content_type="application/json", properties=region, **fields)


def _order() -> Message:
    step = random.choice(["placed", "paid", "packed", "shipped"])
    body = {"event": step, "items": random.randint(1, 6)}
    return _message("order", body, session_id=random.choice(_CUSTOMERS), subject=step)


def _payment() -> Message:
    amount = "NaN" if random.random() < 0.004 else round(random.uniform(4, 300), 2)
    return _message("pay", {"customer": random.choice(_CUSTOMERS), "amount": amount})


def _email() -> Message:
    return _message("mail", {"to": f"{random.choice(_CUSTOMERS)}@example.com", "kind": "receipt"})


def _thumbnail() -> Message:
    return _message("img", {"path": f"uploads/{random.getrandbits(32):08x}.jpg", "width": 320})


def _webhook() -> Message:
    return _message("hook", {"url": "https://example.com/hooks/orders", "event": "order.paid"})


def _report() -> Message:
    return _message("report", {"kind": "sales-by-region"}, delay=random.uniform(20, 90))


def _charge(message: ReceivedMessage) -> Settlement:
    if b'"NaN"' in message.body:
        return Settlement(Action.ABANDON, 1)
    if random.random() < 0.004:
        return Settlement(Action.DEAD_LETTER, 0, "CardDeclined", "The issuer declined the charge.")
    return _COMPLETE


def _call_back(message: ReceivedMessage) -> Settlement:
    failed = random.random() < 0.25
    return Settlement(Action.ABANDON, 2 * message.delivery_count) if failed else _COMPLETE


async def set_up(engine: Engine) -> None:
    """Create the queues, and one message that has used up its deliveries."""
    checkout, billing = (EmbeddedProvider(engine, f"demo:{n}") for n in ("checkout", "billing"))
    for definition in _QUEUES:
        await checkout.create_queue(definition)
    poison = _message("pay", {"customer": "ada", "amount": "NaN"}, message_id=POISON_ID)
    await checkout.send("payments", [poison], None)
    while held := await billing.receive(Source("payments"), 1, 0, None):
        await asyncio.sleep(0.05)
        await billing.settle(Source("payments"), held, Settlement(Action.ABANDON), None)


async def run(engine: Engine) -> None:
    def provider_for(name: str) -> EmbeddedProvider:
        return EmbeddedProvider(engine, f"demo:{name}")

    steps: list[Callable[[], Awaitable[None]]] = [
        partial(_produce, provider_for("storefront"), "orders", _order, 14, 70),
        partial(_produce, provider_for("checkout"), "payments", _payment, 22, 45),
        partial(_produce, provider_for("notifier"), "emails", _email, 30, 80),
        partial(_produce, provider_for("uploads"), "thumbnails", _thumbnail, 9, 55),
        partial(_produce, provider_for("notifier"), "webhooks", _webhook, 5, 30),
        partial(_produce, provider_for("scheduler"), "reports", _report, 0.4, 60),
        *(partial(_fulfil, provider_for(f"warehouse-{n}")) for n in (1, 2, 3)),
        partial(_consume, provider_for("billing"), "payments", 30, _charge),
        partial(_consume, provider_for("mailer"), "emails", 38, lambda _: _COMPLETE),
        partial(_consume, provider_for("resizer"), "thumbnails", 11, lambda _: _COMPLETE),
        partial(_consume, provider_for("dispatcher"), "webhooks", 12, _call_back),
        partial(_consume, provider_for("analyst"), "reports", 1, lambda _: _COMPLETE),
    ]
    await asyncio.gather(*map(_repeat, steps))


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        # Whoever is trying the demo may change, fill or delete its queues.
        with suppress(QueueError):
            await step()
        await asyncio.sleep(0.02)


async def _produce(
    provider: EmbeddedProvider, queue: str, make: Callable[[], Message], rate: float, period: float
) -> None:
    """About `rate` messages a second, in waves of `period` seconds."""
    await asyncio.sleep(0.25)
    wave = 1 + 0.8 * math.sin(time.monotonic() * math.tau / period)
    if count := int(rate * wave / 4 + random.random()):
        await provider.send(queue, [make() for _ in range(count)], None)


async def _consume(provider: EmbeddedProvider, queue: str, rate: float, handle: Handler) -> None:
    source = Source(queue)
    for message in await provider.receive(source, math.ceil(rate / 3), 5, None):
        await asyncio.sleep(random.uniform(0.5, 1.3) / rate)
        await provider.settle(source, [message], handle(message), None)


async def _fulfil(provider: EmbeddedProvider) -> None:
    if (lock := await provider.accept_session("orders", None, 5, None)) is None:
        return
    source = Source("orders", session=lock)
    for message in await provider.receive(source, 10, 0, None):
        await asyncio.sleep(random.uniform(0.1, 0.25))
        state = {"last_message": message.message_id, "step": message.subject}
        await provider.set_session_state(source, json.dumps(state).encode(), None)
        await provider.settle(source, [message], _COMPLETE, None)
    await provider.close_session(source, False, None)
