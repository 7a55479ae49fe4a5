"""Faults between a client's retries and its real provider, and waiting for outcomes."""

import asyncio
import inspect
import time
from collections import defaultdict

from queue_runtime._client.client import connection_of


class Faults:
    """Records every call that reaches the provider, and fails the ones it is told to."""

    def __init__(self, client):
        retrying = connection_of(client).retrying
        self._inner, retrying.inner = retrying.inner, self
        self._planned = defaultdict(list)
        self.calls = defaultdict(list)

    def fail(self, method, *errors, after_effect=False):
        self._planned[method] += [(error, after_effect) for error in errors]

    def heal(self):
        self._planned.clear()

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if not callable(member):
            return member

        async def call(*arguments):
            self.calls[name].append(arguments)
            if not self._planned[name]:
                return await member(*arguments)
            error, after_effect = self._planned[name].pop(0)
            if after_effect:
                await member(*arguments)
            raise error

        return call


async def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if await result if inspect.isawaitable(result) else result:
            return
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.02)
