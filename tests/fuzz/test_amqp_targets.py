"""The fuzzer's targets on seeded mutations, so that they run wherever the tests do."""

import random

from tests.fuzz import amqp, amqp_broker


def test_the_seeds_reach_a_commit_on_each_path():
    committing = [target for target, data in amqp_broker.seeds() if target(data)]
    assert set(committing) == set(amqp_broker.TARGETS)


def test_only_the_seeds_that_roll_back_commit_nothing():
    assert [target(data) for target, data in amqp_broker.seeds()] == [1, 0, 1, 0, 1, 1]


def test_mutated_inputs_break_no_invariant():
    chance = random.Random(4)
    for seed in amqp.seeds():
        amqp.run_one(seed)
        runs_a_broker = amqp.TARGETS[seed[0]] in amqp_broker.TARGETS
        for _ in range(10 if runs_a_broker else 400):
            data = bytearray(seed)
            for _ in range(chance.randint(1, 4)):
                at = chance.randrange(1, len(data))
                data[at : at + chance.choice([0, 1, 1, 1, 2])] = chance.randbytes(1)
            amqp.run_one(bytes(data))
