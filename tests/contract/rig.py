"""What a contract test works with: fresh queues, time, and patience with slow providers."""

import asyncio
import contextlib
import functools
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest

import queue_runtime as qr
from queue_runtime._client.connect import open_client

on_shared_loop = pytest.mark.asyncio(loop_scope="session")

PATIENCE = 90
"""Seconds to wait for something that must happen. SQS's counts may be a minute late."""


def needs(*features):
    """Where the provider lacks one of `features`, the test must end in `Unsupported` instead."""

    def decorate(test):
        @functools.wraps(test)
        async def checked(rig, **parameters):
            if all(map(rig.has, features)):
                return await test(rig, **parameters)
            with pytest.raises(qr.Unsupported, match=r"\w"):
                await test(rig, **parameters)

        return checked

    return decorate


def timed(scenario):
    """For a test that lets time pass. It takes `rig` alone, and may run beside the others."""

    async def test(run_timed):
        await run_timed(scenario)

    test.scenario = scenario
    test.__name__ = scenario.__name__
    return test


async def connect_to(target):
    clock = {"clock": target.clock} if target.clock else {}
    return await open_client(target.url, **clock, **target.options)


def texts(messages):
    return [message.text for message in messages]


def in_session(session_id, *bodies):
    return [qr.Message(body, session_id=session_id) for body in bodies]


class Rig:
    def __init__(self, target, client):
        self.client = client
        self._target = target
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await self._cleanup.aclose()

    def has(self, feature):
        return self.client.capabilities.supports(feature)

    def name(self, suffix=""):
        """A name that no queue has. A queue made with it is deleted after the test."""
        name = f"contract-{uuid.uuid4().hex[:16]}{suffix}"
        self._cleanup.push_async_callback(self._delete, name)
        return name

    async def _delete(self, name):
        with contextlib.suppress(qr.QueueNotFound):
            await self.client.delete_queue(name)

    async def queue(self, *messages, **settings):
        """A new queue holding `messages`. By default its locks outlast any test."""
        name = self.name()
        await self.client.create_queue(
            qr.QueueDefinition(name, **{"lock_duration": 240, **settings})
        )
        queue = self.client.queue(name)
        for message in messages:
            await queue.send(qr.Message(message) if isinstance(message, str) else message)
        return queue

    async def topic(self, *subscriptions, **settings):
        """A new topic, with subscriptions of these names that get every message."""
        name = f"contract-{uuid.uuid4().hex[:16]}"
        await self.client.create_topic(qr.TopicDefinition(name, **settings))
        self._cleanup.push_async_callback(self._delete_topic, name)
        topic = self.client.topic(name)
        for subscription in subscriptions:
            await self.subscribe(topic, subscription)
        return topic

    async def _delete_topic(self, name):
        with contextlib.suppress(qr.QueueNotFound):
            await self.client.delete_topic(name)

    async def subscribe(self, topic, name, *, filter=None, rules=None, **settings):
        definition = qr.QueueDefinition(name, **{"lock_duration": 240, **settings})
        await self.client.create_subscription(topic.name, definition, filter=filter, rules=rules)
        return topic.subscription(name)

    async def another_client(self):
        """A second connection to the same queues, where there can be one."""
        if not self._target.shared:
            return self.client
        client = await connect_to(self._target)
        self._cleanup.push_async_callback(client.close)
        return client

    def now(self):
        clock = self._target.clock
        return datetime.fromtimestamp(clock.now() if clock else time.time(), UTC)

    @property
    def slack(self):
        """How far, in seconds, the provider's idea of a moment may be from the test's."""
        return 0.001 if self._target.clock else 1 + self._target.lag

    async def reach(self, start, seconds):
        """Let time pass until `seconds` after `start`."""
        remaining = max(0, seconds - (self.now() - start).total_seconds())
        if self._target.clock:
            self._target.clock.advance(remaining)
        else:
            await asyncio.sleep(remaining)

    async def outlast(self, seconds):
        """Let time pass until a period of `seconds` that has begun is certainly over."""
        await self.reach(self.now(), seconds + self.slack)

    def assert_within(self, moment, start, *, plus=0):
        """`moment` is `plus` seconds after some time between `start` and now."""
        slack, offset = timedelta(seconds=self.slack), timedelta(seconds=plus)
        assert start - slack <= moment - offset <= self.now() + slack

    async def eventually(self, check):
        """Repeat `check` until its assertions hold. On an injected clock they must at once."""
        deadline = time.monotonic() + (0 if self._target.clock else PATIENCE)
        while True:
            try:
                return await check()
            except AssertionError:
                if time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(0.25)

    async def take(self, receiver, count):
        """Exactly `count` messages, in as many receives as the provider needs."""
        taken = []

        async def fill():
            while len(taken) < count:
                wanted = count - len(taken)
                batch = await receiver.receive(wanted, wait=0 if self._target.clock else 2)
                assert batch, f"received {len(taken)} of {count} messages"
                assert len(batch) <= wanted
                taken.extend(batch)

        await self.eventually(fill)
        return taken

    async def one(self, receiver):
        (message,) = await self.take(receiver, 1)
        return message

    async def accept(self, queue, session_id=None):
        """A session, closed after the test if it is still open."""

        async def accepted():
            session = await queue.accept_session(session_id, wait=0 if self._target.clock else 2)
            assert session is not None, "no session is free"
            return session

        session = await self.eventually(accepted)
        self._cleanup.push_async_callback(session.close)
        return session

    @contextlib.asynccontextmanager
    async def head(self, queue):
        """The next session and its first message. SQS holds a session for no longer than that."""
        async with await self.accept(queue) as session:
            yield session, await self.one(session)

    async def work_through(self, queue, count):
        """Complete `count` messages of a session queue, and return them as they came."""
        done = []
        while len(done) < count:
            async with self.head(queue) as (session, first):
                batch = [first]
                while batch:
                    await session.complete_batch(batch)
                    done.extend(batch)
                    batch = await session.receive(count - len(done)) if len(done) < count else []
        return done

    async def assert_nothing(self, receiver):
        assert await receiver.receive(10, wait=self._target.lag) == []

    async def assert_no_session(self, queue):
        assert await queue.accept_session(wait=self._target.lag) is None

    async def assert_counts(self, queue, **expected):
        """Only a provider without `exact_stats` may leave a count unknown."""

        async def agree():
            stats = await queue.stats()
            counts = {state: getattr(stats, state) for state in expected}
            if self.client.capabilities["exact_stats"] == "native":
                assert counts == expected
            else:
                known = {state: count for state, count in counts.items() if count is not None}
                assert known == {state: expected[state] for state in known}

        await self.eventually(agree)
