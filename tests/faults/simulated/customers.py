"""Customers who are erased while their messages are published, handled and forwarded."""

import re
from functools import partial

from msgspec.structs import replace

from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime._model.messages import Message
from queue_runtime_broker.core.settings import Settings
from tests.faults.history import Erasure, PersonalData

_TOPIC = "topic:people"
_INBOX = "people/subscriptions/inbox"
_DEAD_LETTERS = "people-dead-letters"
_CUSTOMERS = ("ann", "bob", "cy")
_VALUE = re.compile(rb"personal-\d+;")


class Customers:
    def __init__(self, weather, history, cluster, settings):
        self._weather = weather
        self._history = history
        self._cluster = cluster
        self._settings = settings
        self._by_value = {}

    async def create(self, provider):
        engine = provider.engine
        inbox = replace(self._settings, sessions=True, forward_dead_letters_to=_DEAD_LETTERS)
        await engine.create_queue(_DEAD_LETTERS, self._settings)
        await engine.topics.create(_TOPIC, Settings())
        await engine.topics.subscribe(_TOPIC, "inbox", inbox)

    def _new_data(self, session, *, is_message):
        value = f"personal-{len(self._by_value)};"
        message_id = f"p{len(self._by_value)}" if is_message else None
        data = self._by_value[value] = PersonalData(
            self._history.begin(), value, session, message_id
        )
        self._history.personal_data.append(data)
        return data

    async def send(self, client):
        weather = self._weather
        data = self._new_data(weather.choice(_CUSTOMERS), is_message=True)
        message = Message(
            data.value + weather.choice(("", "x" * 3_000)),
            message_id=data.message_id,
            session_id=data.session,
            delay=weather.choice((None, None, 1)),
        )
        await client.call(data.call, lambda p, request: p.send(_TOPIC, [message], request))

    async def consume(self, client):
        def call(work):
            return client.call(self._history.begin(), work)

        if not (held := await call(lambda p, request: p.accept_session(_INBOX, None, 0, request))):
            return
        source, read = Source(_INBOX, session=held), self._history.begin()
        for message in await call(lambda p, request: p.receive(source, 2, 0, request)):
            value = _VALUE.match(message.body)[0].decode()
            self._by_value[value].reads.append(read)
            action = self._weather.choice((Action.COMPLETE, Action.DEAD_LETTER))
            settlement = Settlement(action, 0, "a reason", value)
            await call(lambda p, r, m=message, s=settlement: p.settle(source, [m], s, r))
        state = self._new_data(held.session_id, is_message=False)
        value = state.value.encode()
        await client.call(state.call, lambda p, r: p.set_session_state(source, value, r))
        await call(lambda p, request: p.close_session(source, False, request))

    async def erase(self, client):
        weather = self._weather
        sent = [data.message_id for data in self._history.personal_data if data.message_id]
        erasure = Erasure(self._history.begin(), weather.choice(_CUSTOMERS))
        if sent and weather.random() < 0.4:
            erasure.session, erasure.message_id = None, weather.choice(sent)
        await self._erase(erasure, partial(client.call, erasure.call))
        weather.struck["erasures acknowledged"] += 1

    async def erase_everyone(self):
        """This also finishes the erasures that a fault cut off."""
        for customer in _CUSTOMERS:
            erasure = Erasure(self._history.begin(), customer)
            await self._erase(erasure, lambda work: self._cluster.call(lambda p: work(p, None)))
            self._history.finish(erasure.call)

    async def _erase(self, erasure, call):
        self._history.erasures.append(erasure)
        name = self._weather.choice((_TOPIC, _INBOX))
        await call(lambda p, _: p.erase(name, erasure.message_id, erasure.session))
        for stored in self._cluster.database.streams.values():
            rows = [row for revisions in stored.bodies.values() for row in revisions]
            for row in (*rows, *(row.shared for row in rows if row.shared)):
                erasure.still_stored.update(value.decode() for value in _VALUE.findall(row.data))
            erasure.emptied.update(
                row.message_id for row in rows if row.message_id and not row.data
            )
