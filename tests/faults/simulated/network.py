"""The connections between nodes. Like TCP, one delivers its bytes in order, or breaks."""

import asyncio
from collections import deque


class Network:
    def __init__(self, weather):
        self.weather = weather
        self.loop = asyncio.get_running_loop()
        self.listening = {}
        """Nodes by address."""
        self._healed_at = {}

    def partition(self, one, other, seconds):
        """Holds back what the two addresses send each other."""
        self._healed_at[frozenset((one, other))] = self.loop.time() + seconds

    def transit(self, one, other):
        """How long from now until something sent arrives."""
        weather = self.weather
        delay = weather.delay() if weather.strikes("node's frames are delayed") else 0
        held = self._healed_at.get(frozenset((one.address, other.address)), 0) - self.loop.time()
        return max(held, 0) + delay + (0 if weather.calm else weather.moment())

    async def dial(self, caller, peer, tls, protocol):
        node = self.listening.get(peer.address)
        await asyncio.sleep(self.transit(caller, node or caller))
        if caller.crashed or node is None or node.crashed or node.store.closed:
            raise ConnectionRefusedError
        near, far = _End(self, caller), _End(self, node)
        near.other, far.other = far, near
        far.arrive(lambda: far.open(node.engine.accept()), 0)
        near.open(protocol)


class _End(asyncio.Transport):
    def __init__(self, network, node):
        super().__init__()
        self.other = None
        self._network = network
        self._node = node
        self._protocol = None
        self._arriving = deque()
        self._last_arrival = 0
        self._closed = False
        node.connections.append(self)

    def open(self, protocol):
        self._protocol = protocol
        protocol.connection_made(self)

    def arrive(self, event, delay):
        """It happens in this end's process, so it waits while that is frozen."""
        loop = self._network.loop
        self._arriving.append(event)
        self._last_arrival = max(self._last_arrival, loop.time() + delay)
        loop.call_at(self._last_arrival, self._next, context=self._node.context.copy())

    def _next(self):
        self._arriving.popleft()()

    def _to_other(self, event):
        self.other.arrive(event, self._network.transit(self._node, self.other._node))

    def write(self, data):
        if self._closed or self._node.crashed:
            return
        data = bytes(data)
        if self._network.weather.strikes("connection between nodes is cut"):
            data = data[: self._network.weather.choice((0, len(data) // 2, len(data)))]
            self._to_other(lambda: self.other._receive(data))
            self.abort()
        else:
            self._to_other(lambda: self.other._receive(data))

    def _receive(self, data):
        if data and not (self._closed or self._node.crashed):
            self._protocol.data_received(data)

    def close(self):
        """What was written still arrives, as it may after an abort too."""
        if not self._closed:
            self._closed = True
            self._network.loop.call_soon(self._report_loss, context=self._node.context.copy())
            if not self._node.vanished:
                self._to_other(self.other.close)

    abort = close

    def _report_loss(self):
        if self._protocol is not None:
            self._protocol.connection_lost(None)

    def is_closing(self):
        return self._closed

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def get_write_buffer_size(self):
        return 0
