"""A client that gives the engine the commands that the SQS and AMQP front ends give it."""

import asyncio
import math
from contextlib import suppress

from queue_runtime._model.arguments import Action
from queue_runtime.errors import OutcomeUnknown, TransientError
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.operations.decoding import send_command
from queue_runtime_broker.operations.replies import received_of
from tests.faults import history as seen
from tests.faults.simulated.clients import (
    LOCK_SECONDS,
    Client,
    Failed,
    LockWasLost,
    lock_times,
)
from tests.faults.simulated.cluster import Unanswered, true_time

_LOCK_LENGTHS = (None, 0, 0.1, 0.1, 0.5, 4)
_ACTIONS = [Action.COMPLETE] * 5 + [Action.ABANDON] * 2 + [Action.RELEASE, None]


def _milliseconds(seconds):
    return None if seconds is None else round(seconds * 1000)


class FrontEndClient(Client):
    """Few of its commands carry a request, so a retry is a command of its own."""

    async def _run(self, call, queue, command):
        async def work(provider, _):
            return await (await provider.queue(queue)).run(command)

        return await self.call(call, work, remembered=False)

    def _receive_with(self, queue, command, wait):
        async def work(provider):
            return await (await provider.queue(queue)).receive(command, wait)

        return self._cluster.call(work, wait)

    # As SQS does

    async def consume_visible(self, source, wait, grouped):
        """Receives with a lock length of its own, and may settle or renew after the lock's end."""
        weather, call = self._weather, self._history.begin()
        most, length = weather.choice((1, 2, 5)), weather.choice(_LOCK_LENGTHS)
        has_attempt_id = grouped and weather.random() < 0.5

        def once(request):
            command = cmd.Receive(most, _milliseconds(length), grouped=grouped)
            command.request = request if has_attempt_id else None
            return self._receive_with(source.queue, command, wait)

        received = await self._retry(call, once, unheard_in=source.queue, remembered=False)
        held = []
        for one in received:
            message = received_of(one)
            times = lock_times(message, LOCK_SECONDS if length is None else length)
            delivery = self._delivery(call, source, message, call if grouped else None, **times)
            delivery.grouped = grouped
            delivery.granted_within = (
                true_time(one.entry.first_received_at / 1000),
                self._cluster.latest_time(),
            )
            held.append((one.token, delivery))
            self._history.deliveries.append(delivery)
        for token, delivery in held:
            with suppress(Failed):
                await self._work_late(token, delivery)

    async def _work_late(self, token, delivery):
        weather, action = self._weather, self._weather.choice(_ACTIONS)
        await asyncio.sleep(weather.choice((0, 0, 0.05, 0.3, weather.delay())))
        # Only SQS renews late and only AMQP releases, so no lock sees both.
        if action is not Action.RELEASE and weather.random() < 0.25:
            await self._renew_late(token, delivery)
            await asyncio.sleep(weather.choice((0, 0.3)))
        if action is None:
            return
        call, late = self._history.begin(), action is not Action.RELEASE
        delivery.endings.append((action.value, call))
        expired = delivery.until < self._cluster.latest_time()
        try:
            await self._run(call, delivery.queue, cmd.Settle([token], action, late=late))
        except LockWasLost:
            if late and call.outcome == seen.REFUSED:
                delivery.refused_late = call
                weather.struck["late settlements refused"] += 1
        else:
            weather.struck["late settlements accepted"] += expired

    async def _renew_late(self, token, delivery):
        length = self._weather.choice((0.1, 1, 4))
        # An unanswered renewal may have made the lock shorter.
        delivery.until = min(delivery.until, delivery.granted_within[0] + length)
        command = cmd.Renew([token], _milliseconds(length), late=True)
        until = await self._run(self._history.begin(), delivery.queue, command)
        delivery.until = true_time(until / 1000)

    # As AMQP does

    async def send_pipelined(self, queue):
        """Starts several sends on one node without waiting for answers, and retries none."""
        history, sends, messages = self._history, [], []
        for _ in range(5):
            [message], [send] = self._compose(
                history.begin(), queue, sessions=True, timed=False, counts=(1,)
            )
            message.session_id = send.session = "s0"
            send.pipelined_after = list(sends)
            sends.append(send)
            messages.append(message)

        async def work(provider):
            handle, started = provider.engine.queue(queue, "simulation"), []
            for message in messages:
                command = send_command([message], None, provider.engine.now())
                started.append(asyncio.create_task(handle.run(command)))
                await asyncio.sleep(self._weather.choice((0, self._weather.moment(), 0.3, 0.3)))
            return await asyncio.gather(*started, return_exceptions=True)

        with suppress(Unanswered, TransientError):
            for send, reply in zip(sends, await self._cluster.call(work), strict=True):
                if not isinstance(reply, Exception):
                    history.finish(send.call)
                    send.duplicate = reply[0].duplicate
                    self._weather.struck["messages sent in a pipeline"] += 1
                elif not isinstance(reply, TransientError):
                    history.surprises.append(f"a pipelined send was told {reply!r}")
                elif not isinstance(reply, OutcomeUnknown):
                    history.finish(send.call, seen.REFUSED)

    async def receive_and_delete(self, source, wait, holder=None):
        history, most = self._history, self._weather.choice((1, 2))
        held, call = source.session, history.begin()
        key = held and cmd.SessionLock(held.session_id, bytes.fromhex(held.token))

        def once(_):
            command = cmd.Receive(most, dead=source.dead_letters, session=key, consume=True)
            return self._receive_with(source.queue, command, wait)

        try:
            received = await self._retry(call, once, unheard_in=source.queue, remembered=False)
        finally:
            removal = seen.Removal(seen.Call(call.start), source.queue, most)
            history.removals += [removal] * self.doubts
        self._weather.struck["received and deleted"] += len(received)
        times = {"granted_by": self._cluster.latest_time(), "until": -math.inf}
        for one in received:
            delivery = self._delivery(call, source, received_of(one), holder, **times)
            delivery.endings.append((seen.COMPLETE, call))
            history.deliveries.append(delivery)

    async def delete_from_session(self, queue, wait):
        if accepted := await self._accept(queue, wait):
            source, lock = accepted
            with suppress(Failed):
                for _ in range(2):
                    await self.receive_and_delete(source, 0, lock)
            await self._close(source, lock, [])
