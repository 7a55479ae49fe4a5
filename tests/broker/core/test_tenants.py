"""Tenants of one queue take turns."""

import random

import msgspec
import pytest

from queue_runtime._model.arguments import Action
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decide import decide
from queue_runtime_broker.core.decisions.administration import Purge
from queue_runtime_broker.core.decisions.expiry import expire
from queue_runtime_broker.core.events import AnyEvent, format_level_of
from queue_runtime_broker.core.evolve import evolve
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.snapshot import capture, differences, restore_slice


class Queue:
    """A letter stands for a message of that tenant, and `-` for one without a tenant."""

    def __init__(self):
        self.state, self.now, self.log, self.sent = QueueState(), 1, [], {}
        self.run(cmd.Configure(Settings(max_delivery_count=None)))

    def apply(self, events):
        for event in events:
            evolve(self.state, event, self.now)
            self.log.append((self.now, event))

    def run(self, command):
        decision = decide(self.state, command, self.now, cmd.Actor("test", b"%d" % len(self.log)))
        self.apply(decision.events)
        return decision.reply

    def advance(self, ms):
        self.now += ms
        while events := expire(self.state, self.now):
            self.apply(events)

    def send(self, letters, delay=0):
        batch = [cmd.NewMessage(b"", 1, "m", delay_ms=delay, tenant=t.strip("-")) for t in letters]
        for reply, letter in zip(self.run(cmd.Send(batch)), letters, strict=True):
            self.sent[reply.sequence] = letter

    def take(self, count, action=Action.COMPLETE):
        refs = self.run(cmd.Receive(count))
        if refs:
            self.run(cmd.Settle([ref.token for ref in refs], action))
        return "".join(self.sent[ref.entry.sequence] for ref in refs)


@pytest.fixture
def queue():
    return Queue()


@pytest.mark.parametrize(("noisy", "quiet"), ["ab", "a-", "-b"])
def test_a_newcomer_takes_turns_with_a_backlog(queue, noisy, quiet):
    queue.send(noisy * 100)
    queue.take(40)
    queue.send(quiet * 3)
    assert queue.take(8) == (noisy + quiet) * 3 + noisy * 2


def test_a_redelivery_at_the_front_gives_a_newcomer_no_head_start(queue):
    queue.send("a" * 100)
    [held] = queue.run(cmd.Receive())
    queue.take(50)
    queue.run(cmd.Settle([held.token], Action.ABANDON))
    queue.send("b" * 50)
    assert queue.take(5) == "aabab"


def test_delayed_messages_take_turns_when_they_are_due(queue):
    queue.send("a" * 20, delay=5)
    queue.send("bb", delay=6)
    queue.advance(6)
    assert queue.take(5) == "ababa"


def test_a_purged_backlog_does_not_count_against_its_tenant(queue):
    queue.send("a" * 100)
    queue.run(Purge())
    queue.send("bbbaa")
    assert queue.take(5) == "babab"


def test_tenants_are_forgotten_once_they_have_been_served(queue):
    for letter in "abcdefghij":
        queue.send(letter)
        queue.take(1)
    queue.send("k", delay=5)
    queue.run(Purge())
    tenants = queue.state.tenants
    assert (tenants.ranks.count, tenants.by_rank.count, tenants.scheduled.count) == (1, 1, 0)


def test_only_a_tenant_puts_anything_of_tenants_into_the_log_or_a_snapshot(queue):
    def stored():
        level = max(format_level_of(event) for _, event in queue.log)
        return level, b"tenant" in msgspec.msgpack.encode([queue.log, *capture(queue.state)])

    queue.send("--", delay=1)
    queue.advance(1)
    queue.take(1)
    assert stored() == (1, False)
    queue.send("a")
    assert stored() == (2, True)


@pytest.mark.parametrize("seed", range(5))
def test_a_snapshot_and_the_rest_of_the_log_give_the_same_state(queue, seed):
    pick, copy = random.Random(seed), QueueState()
    for step in range(200):
        queue.send(pick.choices("aaaabc-", k=pick.randint(1, 4)), pick.choice((0, 0, 3)))
        queue.take(pick.randint(1, 4), pick.choice((Action.COMPLETE, Action.ABANDON)))
        queue.advance(1)
        if step == 100:
            position = len(queue.log)
            for data in capture(queue.state):
                restore_slice(copy, data)
    for now, event in queue.log[position:]:
        evolve(copy, msgspec.json.decode(msgspec.json.encode(event), type=AnyEvent), now)
    assert differences(copy, queue.state) == []
