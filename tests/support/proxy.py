"""A TCP proxy on loopback that loses or delays what a test tells it to."""

import asyncio
from contextlib import suppress


class Fault:
    """Strikes once, at the next request that contains `marker`, and hangs up on the client."""

    def __init__(self, marker, *, delivered):
        self.marker = marker
        self.struck = asyncio.Event()
        self.deliver = asyncio.Event()
        """The request goes on to the server once this is set."""
        self.answered = asyncio.Event()
        self.starts_outage = False
        """The other connections end too, and new ones are refused."""
        if delivered:
            self.deliver.set()


class Proxy:
    """Runs on the test's event loop: `async with Proxy(port) as proxy`, then use `proxy.port`."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.refusing = False
        """New connections are closed at once."""
        self.silent = False
        """Bytes vanish in both directions."""
        self.requests = []
        """What clients sent, a read at a time."""
        self.connections = 0
        """How many there have been."""
        self.reply_held = asyncio.Event()
        self._replies_flow = asyncio.Event()
        self._replies_flow.set()
        self._faults = []
        self._links = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self.cut()

    def route(self, url):
        return url.replace(f":{self.target_port}", f":{self.port}", 1)

    def drop_reply(self, marker):
        """The server acts on the request and answers, but the client never hears."""
        self._faults.append(Fault(marker, delivered=True))
        return self._faults[-1]

    def delay_request(self, marker):
        """The client is cut off first, and its request arrives on `fault.deliver.set()`."""
        self._faults.append(Fault(marker, delivered=False))
        return self._faults[-1]

    def hold_replies(self):
        """Stop reading from the server. `reply_held` is set once it has written something."""
        self._replies_flow.clear()

    def pass_replies(self):
        self._replies_flow.set()

    async def cut(self):
        """End every open connection."""
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    def _accept(self, reader, writer):
        self.connections += 1
        link = asyncio.create_task(self._link(reader, writer))
        self._links.add(link)
        link.add_done_callback(self._links.discard)
        link.add_done_callback(lambda _: writer.transport.abort())

    async def _link(self, from_client, to_client):
        if self.refusing:
            return
        with suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target_port)
            replies = asyncio.create_task(self._pass_replies(from_server, to_client))
            try:
                while request := await from_client.read(2**20):
                    self.requests.append(request)
                    if fault := next((f for f in self._faults if f.marker in request), None):
                        self._faults.remove(fault)
                        replies.cancel()
                        await self._strike(fault, request, to_client, from_server, to_server)
                        return
                    if not self.silent:
                        to_server.write(request)
            finally:
                replies.cancel()
                to_server.transport.abort()

    async def _pass_replies(self, from_server, to_client):
        with suppress(OSError):
            while reply := await from_server.read(2**20):
                if not self._replies_flow.is_set():
                    self.reply_held.set()
                    await self._replies_flow.wait()
                if not self.silent:
                    to_client.write(reply)
        to_client.close()

    async def _strike(self, fault, request, to_client, from_server, to_server):
        fault.struck.set()
        if fault.starts_outage:
            self.refusing = True
            for link in self._links - {asyncio.current_task()}:
                link.cancel()
        if not fault.deliver.is_set():
            to_client.transport.abort()
        await asyncio.sleep(0)  # Lets the cancelled reader of replies go.
        await fault.deliver.wait()
        to_server.write(request)
        await from_server.read(1)
        fault.answered.set()
