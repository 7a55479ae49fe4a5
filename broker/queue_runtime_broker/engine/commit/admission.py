"""Admits calls to their streams, and bounds how many calls and bytes are pending."""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import Any

from queue_runtime.errors import ConnectionFailed
from queue_runtime_broker.core.commands import (
    AcceptSession,
    Actor,
    Command,
    Describe,
    Linked,
    R,
    Receive,
    Send,
    SetSessionState,
    Transaction,
)
from queue_runtime_broker.engine.commit.call import Call
from queue_runtime_broker.engine.commit.link_scheduler import LinkScheduler
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.persistence.bodies import size_of
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.engine.runtime import Runtime


@cache
def _needs(kind: type) -> tuple[bool, bool]:
    """Whether such a command may store bytes, and whether it needs a salt.

    The core has no randomness, so a command that makes lock tokens brings its own random bytes.
    """
    stores = issubclass(kind, Send | Linked | SetSessionState)
    return stores, issubclass(kind, Receive | AcceptSession | Transaction)


def closed() -> ConnectionFailed:
    return ConnectionFailed("the broker is shutting down")


def _bytes_to_store(command: Command[Any], payload_ids: set[int]) -> int:
    if isinstance(command, Send):
        return size_of(command.new_messages, payload_ids)
    if isinstance(command, Linked):
        size = sum([_bytes_to_store(step.command, payload_ids) for step in command.steps])
        for plan in command.fan_outs.values():
            size += size_of([copy.message for copy in plan.copies if copy.message], payload_ids)
        return size
    return len(command.state or b"") if isinstance(command, SetSessionState) else 0


class Admission:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, links: LinkScheduler) -> None:
        self._runtime = runtime
        self._disk = runtime.disk
        self._scheduler = scheduler
        self._links = links
        self.long_polls = 0
        options, overloaded = runtime.options, "the broker is overloaded: {used:,}"
        self._calls = Quota(options.max_pending_calls, f"{overloaded} calls are under way")
        self._bytes = Quota(options.max_pending_bytes, f"{overloaded} bytes await a commit")
        # Open transactions get half the room, so that idle ones cannot keep out every other send.
        self.buffered_bytes = Quota(
            options.max_pending_bytes // 2, f"{overloaded} bytes are in open transactions"
        )

    def submit(self, name: str, command: Command[Any], actor: str, wait: bool = False) -> Call:
        """Queue the command behind all submitted before it. The caller must call `finish`."""
        call = self._admit(command, actor, wait)
        self._scheduler.submit(self._runtime.stream(name), call)
        return call

    async def run(self, name: str, command: Command[R], actor: str) -> R:
        call = self.submit(name, command, actor)
        try:
            reply: R = await call.future
        finally:
            self.finish(call)
        return reply

    async def run_linked(self, linked: Linked, actor: str) -> list[Any]:
        """Linked calls have no order among themselves or with other calls that are under way."""
        call = self._admit(linked, actor, wait=False)
        self._links.submit(call, linked)
        try:
            replies: list[Any] = await call.future
        finally:
            self.finish(call)
        return replies

    def _admit(self, command: Command[Any], actor: str, wait: bool) -> Call:
        runtime, calls = self._runtime, self._calls
        if runtime.closing:
            raise closed()
        stores, needs_salt = _needs(type(command))
        size = _bytes_to_store(command, set()) if stores else 0
        salt = runtime.random(16) if needs_salt else b""
        # Long polls get half the room, so that they cannot keep out the sends that would end them.
        if calls.used >= (calls.limit // 2 if wait else calls.limit):
            raise calls.refusal()
        if size:
            self._bytes.check(size + self.buffered_bytes.used)
            self._disk.admit(size, self._bytes.used)
            self._bytes.add(size)
        calls.add(1)
        return Call(command, Actor(actor, salt), runtime.loop.create_future(), size, wait)

    def finish(self, call: Call) -> None:
        self._calls.give()
        if not call.size:
            return
        self._bytes.give(call.size)
        self._disk.wrote(call.size)
        if call.future.cancelled():
            # A cancelled call stays pending until its stream's next round. It no longer counts
            # against the bound, so it must let go of its bodies.
            call.command = Describe()

    def submit_detached(self, name: str, command: Command[Any], actor: str) -> None:
        """Submit a release that nobody awaits. It is never refused. If it fails, locks expire."""
        future = self._runtime.loop.create_future()
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._scheduler.submit(self._runtime.stream(name), Call(command, Actor(actor), future, 0))

    def stop_waiting(self, name: str, call: Call) -> None:
        """Give a long poll one last try, against the latest state."""
        call.may_wait = False
        if call.wait_list is not None:
            stream = self._runtime.stream(name)
            stream.waiters.unpark(call)
            if not call.future.done():
                self._scheduler.submit(stream, call)

    async def wait_for(
        self,
        name: str,
        command: Command[Any],
        actor: str,
        wait: float,
        stop: asyncio.Future[Any] | None,
        on_undelivered: Callable[[Call], None],
    ) -> Call:
        """Run a command that takes locks; if it is cancelled, `on_undelivered` releases them."""
        call = self.submit(name, command, actor, wait > 0)
        call.on_undelivered = on_undelivered

        def end_wait(_: object = None) -> None:
            self.stop_waiting(name, call)

        timer = self._runtime.loop.call_later(wait, end_wait) if wait > 0 else None
        if stop is not None:
            stop.add_done_callback(end_wait)
        self.long_polls += wait > 0
        try:
            await call.future
        except asyncio.CancelledError:
            end_wait()
            call.release_undelivered()
            raise
        finally:
            self.long_polls -= wait > 0
            self.finish(call)
            if timer is not None:
                timer.cancel()
            if stop is not None:
                stop.remove_done_callback(end_wait)
        return call
