"""Seeded random histories: the core must agree with the model, with any snapshot of itself plus
the rest of the log, and with itself after a roll-back."""

import random

import msgspec
import pytest

from queue_runtime._model.arguments import Action
from queue_runtime.errors import QueueError
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decide import decide
from queue_runtime_broker.core.decisions.administration import Purge, Redrive
from queue_runtime_broker.core.decisions.expiry import expire
from queue_runtime_broker.core.events import AnyEvent, RunsEnabled
from queue_runtime_broker.core.evolve import evolve
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state import table
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.snapshot import capture, differences, restore_slice
from tests.broker.core.model import Model, Refused

STATES = ("ready", "locked", "delayed", "scheduled", "deferred")
SESSIONS = ("a", "b", "c", "")


@pytest.fixture(autouse=True)
def tiny_chunks(monkeypatch):
    """So that short histories split, pack and drop chunks."""
    monkeypatch.setattr(table, "_CHUNK_RECORDS", 4)
    monkeypatch.setattr(table, "_OPEN_CHUNKS", 2)


def restored(slices):
    state = QueueState()
    for data in slices:
        restore_slice(state, data)
    return state


class History:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.model = model = Model(
            sessions=pick.random() < 0.5,
            lock=pick.choice((20, 100)),
            max_deliveries=pick.choice((1, 2, 5)),
            ttl=pick.choice((None, None, 150)),
            window=pick.choice((None, 60)),
            keep_expired=pick.random() < 0.7,
            capacity=pick.choice((12, 200)),
            now=1_000,
        )
        self.state, self.log, self.tokens, self.held = QueueState(), [], [], []
        settings = Settings(
            sessions=model.sessions,
            lock_ms=model.lock,
            max_delivery_count=model.max_deliveries,
            ttl_ms=model.ttl,
            duplicate_window_ms=model.window,
            dead_letter_on_expiry=model.keep_expired,
            max_messages=model.capacity,
        )
        self.core(cmd.Configure(settings))
        if seed % 4:
            self.apply([RunsEnabled()])

    def apply(self, events):
        for event in events:
            evolve(self.state, event, self.model.now)
            self.log.append((self.model.now, msgspec.json.encode(event)))

    def core(self, command):
        caller = cmd.Actor("test", self.random.randbytes(16))
        decision = decide(self.state, command, self.model.now, caller)
        self.apply(decision.events)
        return decision.reply

    def both(self, command, expectation):
        """The two replies; or None, None once both have refused alike."""
        try:
            expected = expectation()
        except Refused as refusal:
            with pytest.raises(QueueError) as raised:
                self.core(command)
            assert type(raised.value).__name__ == refusal.args[0]
            return None, None
        return self.core(command), expected

    def step(self):
        pick = self.random
        self.model.advance(self.model.now + pick.choice((0, 0, 0, 1, 5, 30)))
        while events := expire(self.state, self.model.now):
            self.apply(events)
        self.compare()
        actions = [self.send, self.receive, self.settle] * 4 + [self.renew, self.administer]
        pick.choice(actions + [self.accept, self.accept, self.close] * self.model.sessions)()

    def compare(self):
        for dead in (False, True):
            entries = [grant.entry for grant in self.core(cmd.Peek(1000, dead=dead))]
            picture = [(e.sequence, STATES[e.status], e.deliveries) for e in entries]
            assert picture == self.model.picture(dead)
        summary, live = self.core(cmd.Describe()), [s for _, s, _ in self.model.picture(False)]
        assert (summary.active, summary.locked) == (live.count("ready"), live.count("locked"))
        assert sum(summary.reasons.values()) == summary.dead_lettered
        assert summary.size == len(self.model.line)
        if self.model.sessions:
            in_use = {m.session for m in self.model.line if not m.dead} | set(self.model.holders)
            assert {info.session_id for info in self.core(cmd.ListSessions())} == in_use

    def send(self):
        pick = self.random
        batch = [
            (
                f"id{pick.randrange(25)}",
                pick.choice(SESSIONS) if self.model.sessions else None,
                pick.choice((None, None, 40, 400)),
                pick.choice((0, 0, 0, 10, 45)),
            )
            for _ in range(pick.choice((1, 1, 3, 7)))
        ]
        new_messages = [cmd.NewMessage(b"", 1, *fields) for fields in batch]
        reply, expected = self.both(cmd.Send(new_messages), lambda: self.model.send(batch))
        assert expected == (reply and [(sent.sequence, sent.duplicate) for sent in reply])

    def receive(self):
        pick, model = self.random, self.model
        command = cmd.Receive(pick.choice((1, 2, 6)), dead=pick.random() < 0.15)
        if model.sessions and not command.dead:
            if not self.held:
                return
            command.session = pick.choice(self.held[-3:])
        session = command.session and command.session.session_id
        deferred = [m.number for m in model.line if m.state == "deferred"]
        if deferred and not command.dead and pick.random() < 0.3:
            command.deferred = [pick.choice(deferred)]

        def expectation():
            if command.session:
                model.check_holder(session, command.session.token)
            if command.deferred:
                return [model.deferred(command.deferred[0], session)]
            return model.servable(session, command.dead)[: command.max_messages]

        grants, expected = self.both(command, expectation)
        if grants is not None:
            model.lock_messages(expected, [grant.token for grant in grants], session)
            got = [(grant.entry.sequence, grant.entry.deliveries) for grant in grants]
            assert got == [(message.number, message.deliveries) for message in expected]
            self.tokens += [grant.token for grant in grants]

    def settle(self):
        pick, recent = self.random, self.tokens[-5:]
        if recent:
            tokens = pick.sample(recent, min(len(recent), pick.choice((1, 1, 2))))
            action, delay = pick.choice([*Action, Action.ABANDON]), pick.choice((0, 25))
            command = cmd.Settle(tokens, action, delay, cmd.Amendment(b"", pick.choice("xy")))
            self.both(command, lambda: self.model.settle(tokens, action.value, delay))

    def renew(self):
        if self.tokens:
            token = self.random.choice(self.tokens[-5:])
            self.both(cmd.Renew([token]), lambda: self.model.renew(token))

    def accept(self):
        model, named = self.model, self.random.choice((None, None, *SESSIONS))
        allowed = model.free_sessions() if named is None else {named} - set(model.holders)
        held = self.core(cmd.AcceptSession(named))
        assert held.key.session_id in allowed if held else not allowed
        if held:
            model.holders[held.key.session_id] = held.key.token, model.now + model.lock
            self.held.append(held.key)

    def close(self):
        if self.held:
            key, failed = self.random.choice(self.held[-3:]), self.random.random() < 0.5
            self.core(cmd.CloseSession(key, failed))
            if self.model.holders.get(key.session_id, (None,))[0] == key.token:
                self.model.close(key.session_id, failed)

    def administer(self):
        pick, model = self.random, self.model
        number, dead = model.count - pick.randrange(4), pick.random() < 0.7
        command, expectation = pick.choice(
            [(Redrive(), model.redrive)] * 2
            + [(cmd.CancelScheduled([number]), lambda: model.cancel(number))] * 2
            + [(Purge(dead), lambda: model.purge(dead))]
        )
        reply, expected = self.both(command, expectation)
        assert reply == expected


def replay(state, log):
    for now, encoded in log:
        evolve(state, msgspec.json.decode(encoded, type=AnyEvent), now)
    return state


@pytest.mark.parametrize("seed", range(40))
def test_the_core_agrees_with_the_model_and_with_every_snapshot_plus_its_tail(seed):
    history, snapshots = History(seed), []
    for step in range(250):
        history.step()
        if step % 25 == seed % 25:
            # Left unread until the end: later changes must not leak into a capture.
            snapshots.append((capture(history.state), len(history.log)))
    assert differences(replay(QueueState(), history.log), history.state) == []
    for slices, position in snapshots:
        assert differences(replay(restored(slices), history.log[position:]), history.state) == []


@pytest.mark.parametrize("seed", range(15))
def test_rolling_back_restores_the_state_exactly(seed):
    history = History(seed)
    for _ in range(100):
        history.step()
    before = restored(capture(history.state))
    savepoint = history.state.savepoint()
    for _ in range(60):
        history.step()
    assert differences(before, history.state) != []
    history.state.rollback_to(savepoint)
    assert differences(before, history.state) == []
