import json
from urllib.request import urlopen

import queue_runtime as qr
from tests.support.clocks import HOUR, SteppingClock
from tests.support.server import ServerThread


async def test_health_tells_of_a_step_for_a_day_and_stays_healthy():
    clock = SteppingClock()
    with ServerThread(clock=clock) as server:

        def probe():
            with urlopen(f"http://127.0.0.1:{server.port}/healthz") as response:
                return json.load(response)

        async with qr.connect(server.url) as client:
            assert (await client.health()).clock_warning is None
            clock.step(-HOUR)
            health = await client.health()
            assert health.healthy
            assert "the clock stepped back by 3,600 s" in health.clock_warning
            assert probe() == {"status": "ok", "clock": health.clock_warning}
            clock.advance(24 * HOUR)
            assert probe() == {"status": "ok"}
