"""Faults in the engine's own code, which are logged and make its health check fail for a while."""

import asyncio
import logging

from queue_runtime.errors import ConnectionFailed

logger = logging.getLogger("queue_runtime.broker")

UNHEALTHY_SECONDS = 30


class Failures:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._latest = ""
        self._unhealthy_until = 0.0

    def report(self, what: str, error: BaseException) -> None:
        logger.error("%s failed unexpectedly", what, exc_info=error)
        # Health checks need no key, so they get the error's type and nothing of the users' data.
        self._latest = type(error).__name__
        self._unhealthy_until = self._loop.time() + UNHEALTHY_SECONDS

    def check(self) -> None:
        if self._loop.time() < self._unhealthy_until:
            raise ConnectionFailed(f"the engine has just failed with {self._latest}; see its log")
