"""A run decided as one must leave the same state and replies as its commands one by one."""

import random

import pytest

from queue_runtime._model.arguments import Action, Request
from queue_runtime.errors import QueueError
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.batching import batch_key, decide_batch
from queue_runtime_broker.core.decide import decide
from queue_runtime_broker.core.evolve import evolve
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.snapshot import differences

NOW = 1000


def applied(state, decision):
    for event in decision.events:
        evolve(state, event, NOW)
    return decision.reply


def singly(state, command, caller):
    try:
        return applied(state, decide(state, command, NOW, caller))
    except QueueError as error:
        return type(error)


def a_run(pick, turn, tokens):
    kind = pick.choice(("send", "receive", "settle") if tokens else ("send", "receive"))
    for _ in range(pick.randint(2, 5)):
        if kind == "send":
            ids = [f"id{pick.randrange(150)}" for _ in range(pick.randint(1, 3))]
            command = cmd.Send(
                [cmd.NewMessage(b"", pick.choice([1] * 30 + [99]), id) for id in ids]
            )
        elif kind == "receive":
            command = cmd.Receive(pick.randint(1, 4))
        else:
            command = cmd.Settle([pick.choice(tokens[-12:])], Action.COMPLETE)
        command.request = pick.choice((None, Request(f"slot{pick.randrange(30)}", turn // 2)))
        yield command, cmd.Actor("test", pick.randbytes(16))


@pytest.mark.parametrize("seed", range(20))
def test_together_equals_one_by_one(seed):
    pick, one, other, tokens, merged = random.Random(seed), QueueState(), QueueState(), [], 0
    for state in (one, other):
        settings = Settings(duplicate_window_ms=500, max_message_bytes=9, max_messages=60)
        singly(state, cmd.Configure(settings), cmd.Actor())
    for turn in range(60):
        asks = list(a_run(pick, turn, tokens))
        expected = [singly(one, *ask) for ask in asks]
        decision = decide_batch(other, asks, [batch_key(*ask)[1] for ask in asks], NOW)
        replies = applied(other, decision) if decision else []
        merged += len(replies)
        assert replies + [singly(other, *ask) for ask in asks[len(replies) :]] == expected
        assert differences(one, other) == []
        if type(asks[0][0]) is cmd.Receive:
            tokens += [grant.token for grants in expected for grant in grants]
    assert merged > 20
