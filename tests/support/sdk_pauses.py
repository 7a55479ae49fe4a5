"""Shortens the fixed sleeps with which Azure's asynchronous SDK opens and closes a link.

It sleeps 50 ms after each frame of a handshake, and up to a second as it closes. What it sends and
receives stays the same.
"""

import asyncio
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

_MODULES = (
    "aio._servicebus_sender_async",
    "aio._servicebus_receiver_async",
    "aio._session_browser_async",
    "_pyamqp.aio._client_async",
)


class _QuickAsyncio:
    def __getattr__(self, name):
        return getattr(asyncio, name)

    @staticmethod
    async def sleep(seconds):
        await asyncio.sleep(0 if seconds < 1 else 0.02)


@contextmanager
def short_sdk_pauses():
    with ExitStack() as stack:
        for module in _MODULES:
            stack.enter_context(patch(f"azure.servicebus.{module}.asyncio", _QuickAsyncio()))
        yield
