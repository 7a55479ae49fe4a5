"""Decides where each call runs, by the nodes that this one can reach."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from queue_runtime._model.arguments import Request
from queue_runtime_broker.core.commands import Command, Describe
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.cluster.dialing import Dial
from queue_runtime_broker.engine.cluster.local import Local
from queue_runtime_broker.engine.cluster.operations import RELEASE, RUN, Operation, Release, size_of
from queue_runtime_broker.engine.cluster.options import NodeOptions
from queue_runtime_broker.engine.cluster.outgoing import Outgoing
from queue_runtime_broker.engine.cluster.ownership import owner_of
from queue_runtime_broker.engine.cluster.passed_call import PassedCall, Target
from queue_runtime_broker.engine.cluster.peers import Peers
from queue_runtime_broker.engine.cluster.proxy import Proxy
from queue_runtime_broker.engine.commit.admission import closed
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.engine.runtime import Runtime

_MAX_REMEMBERED_OWNERS = 100_000


class Router:
    def __init__(
        self,
        runtime: Runtime,
        local: Local,
        options: NodeOptions,
        dial: Dial,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the queues that this node owns may have changed."""
        self.local = local
        self.peers = Peers(runtime, options, dial, local, self)
        self.loop = runtime.loop
        self.times_waits_ended = 0
        self.longest_wait = options.call_seconds / 2
        self._runtime = runtime
        limits, overloaded = runtime.options, "the broker is overloaded: {used:,}"
        self._calls = Quota(limits.max_pending_calls, f"{overloaded} calls await other nodes")
        self._bytes = Quota(limits.max_pending_bytes, f"{overloaded} bytes await other nodes")
        self._options = options
        self._on_change = on_change
        self._call_ms = round(options.call_seconds * 1000)
        self._deadline, self._deadline_good_until = 0, -math.inf
        self._candidates: dict[str, Outgoing | None] = {}
        """The nodes that may own a queue, by name. None is this node. Empty if it is alone."""
        self._owners: dict[str, Outgoing | None] = {}
        self._proxies: dict[str, Proxy] = {}
        self._former_settings: dict[str, Settings] = {}
        """What a queue's former owner said. It is used while calls are under way, so that a front
        end does not wait for settings in some calls of a pipeline and not in later ones."""
        self._loading: set[str] = set()
        """The queues whose owners have been asked to load them, and have not answered yet."""
        self._free_slots: list[Request] = []

    # Owners

    def owner(self, queue: str) -> Outgoing | None:
        """None if calls run on this node."""
        if not self._candidates:
            return None
        try:
            return self._owners[queue]
        except KeyError:
            if len(self._owners) >= _MAX_REMEMBERED_OWNERS:
                self._owners.clear()
            owner = self._owners[queue] = self._candidates[owner_of(queue, self._candidates) or ""]
            return owner

    def target_of(self, queue: str) -> Target:
        return self.owner(queue) or self.local

    def owns(self, queue: str) -> bool:
        """Whether the queue's background work is this node's."""
        return self._options.owns and self.peers.joined and self.owner(queue) is None

    def owners_changed(self) -> None:
        peers, former = self.peers, list(filter(None, self._candidates.values()))
        self._candidates = {each.node.name: each for each in peers.reachable() if each.node.owns}
        if self._candidates and self._options.owns and not peers.leaving:
            self._candidates[peers.roster.node.name] = None
        self._owners = {}
        for connection in former:
            for queue, settings in connection.settings.items():
                self.loaded(connection, queue, settings)
        self._move_waits()
        for proxy in self._proxies.values():
            proxy.follow_owner()
        self._on_change()

    def _move_waits(self) -> None:
        """A long poll that ends early and empty is started again, at its queue's owner."""
        if self._candidates:
            self.local.end_waits(lambda queue: self.owner(queue) is not None)

    def tick(self) -> None:
        self._move_waits()
        self._proxies = {name: each for name, each in self._proxies.items() if not each.is_idle()}
        self._former_settings = {
            queue: settings
            for queue, settings in self._former_settings.items()
            if queue in self._proxies or self.local.is_busy(queue)
        }

    # Settings

    def loaded(self, connection: Outgoing, queue: str, settings: Settings | None) -> None:
        if connection is self.owner(queue):
            self._former_settings.pop(queue, None)
        elif settings is not None:
            self._former_settings[queue] = settings

    def settings(self, queue: str) -> Settings | None:
        """None unless the queue is in memory, here or at its owner."""
        if (owner := self.owner(queue)) is not None and queue in owner.settings:
            return owner.settings[queue]
        return self.local.settings(queue) or self._former_settings.get(queue)

    def have_owner_load(self, queue: str) -> None:
        """This node has changed the queue. If it is another's, that node may have work to do."""
        owner = self.owner(queue)
        if owner is None or queue in owner.settings or queue in self._loading:
            return
        if (call := self._pass_detached(RUN[Describe], queue, "", Describe())) is not None:
            self._loading.add(queue)
            call.future.add_done_callback(lambda _: self._loading.remove(queue))

    # Calls

    def proxy(self, queue: str) -> Proxy | None:
        """None if a call can go straight to this node's own handle."""
        if (proxy := self._proxies.get(queue)) is not None:
            return proxy if proxy.is_needed else None
        return None if self.owner(queue) is None else self._new_proxy(queue)

    def _new_proxy(self, queue: str) -> Proxy:
        target = self.local if self.local.is_busy(queue) else self.target_of(queue)
        proxy = self._proxies[queue] = Proxy(self._runtime, self, queue, target)
        proxy.follow_owner()
        return proxy

    def submit(
        self,
        proxy: Proxy,
        operation: Operation,
        queue: str,
        actor: str,
        command: Command[Any],
        wait: float = 0,
    ) -> PassedCall:
        """Pass the command behind all that were submitted before it. Await its `future`."""
        if self._runtime.closing:
            raise closed()
        # Long polls get half the room, so that they cannot keep out the sends that would end them.
        if self._calls.used >= (self._calls.limit // 2 if wait else self._calls.limit):
            raise self._calls.refusal()
        self._bytes.take(size := size_of(command))
        self._calls.add(1)
        call = self._new_call(proxy, operation, queue, actor, command)
        call.wait, call.size = wait, size
        proxy.submit(call)
        return call

    def _new_call(
        self, proxy: Proxy, operation: Operation, queue: str, actor: str, command: Command[Any]
    ) -> PassedCall:
        # Reading the log's clock for every call would cost more than the rest of this.
        if (now := self.loop.time()) > self._deadline_good_until:
            self._deadline = self._runtime.log_clock.now() + self._call_ms
            self._deadline_good_until = now + self._options.call_seconds / 1000
        future = self.loop.create_future()
        call = PassedCall(proxy, operation, queue, actor, command, self._deadline, future)
        if operation.changes and command.request is None:
            slots = self._free_slots
            last = slots.pop() if slots else Request(self._runtime.random(16).hex(), 0)
            call.slot = Request(last.slot, last.number + 1)
            call.command = replace(command, request=call.slot)
        return call

    def finished(self, call: PassedCall) -> None:
        if call.size is not None:
            self._calls.give()
            self._bytes.give(call.size)
        # The slot of a call in doubt is dropped, since its first owner may yet release under it.
        if call.slot is not None and not call.in_doubt:
            self._free_slots.append(call.slot)

    def release(self, queue: str, actor: str, release: Release) -> None:
        """It is never refused. If it fails, the locks expire."""
        self._pass_detached(RELEASE, queue, actor, release)

    def _pass_detached(
        self, operation: Operation, queue: str, actor: str, command: Command[Any]
    ) -> PassedCall | None:
        if self._runtime.closing:
            return None
        proxy = self._proxies.get(queue) or self._new_proxy(queue)
        call = self._new_call(proxy, operation, queue, actor, command)
        call.future.add_done_callback(lambda done: done.exception())
        proxy.submit(call)
        return call

    def end_waits(self) -> None:
        self.times_waits_ended += 1
        for proxy in self._proxies.values():
            proxy.end_waits()

    def is_idle(self) -> bool:
        return not any(proxy.has_calls for proxy in self._proxies.values())

    def close(self) -> None:
        for proxy in list(self._proxies.values()):
            proxy.close(closed())
        self.peers.close()
