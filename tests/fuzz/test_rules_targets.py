"""The rule fuzzer's targets on seeded mutations, so that they run wherever the tests do."""

import random

from tests.fuzz import rules


def test_mutated_rules_break_no_invariant():
    chance = random.Random(4)
    for seed in rules.seeds():
        rules.run_one(seed)
        for _ in range(200):
            data = bytearray(seed)
            at, source = chance.randrange(1, len(seed)), chance.randrange(1, len(seed))
            data[at : at + chance.randint(0, 2)] = seed[source : source + chance.randint(0, 3)]
            rules.run_one(bytes(data))
