import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.faults.simulated.simulation import simulate
from tests.faults.simulated.weather import FAULTS
from tests.support.stores import CHECKOUT

SEEDS_PER_TEST = 100
WORK = (
    "dead letters seen",
    "dead letters that halted a session",
    "duplicates dropped",
    "erasures acknowledged",
    "format levels raised",
    "grouped deliveries",
    "late settlements accepted",
    "late settlements refused",
    "logs pruned",
    "messages published",
    "messages published for later",
    "messages published in transactions",
    "messages published through the outbox",
    "messages sent in a pipeline",
    "messages streamed",
    "outbox rows committed",
    "outbox rows committed out of id order",
    "outbox rows rolled back",
    "received and deleted",
    "receives that carried completions",
    "short-lived processes",
    "subscriptions and rules changed",
    "times that a node changed a queue's owner",
    "times that nodes disagreed on an owner",
    "transactions committed",
    "transactions refused",
    "transactions unanswered",
)


@pytest.mark.parametrize("first", range(0, 2 * SEEDS_PER_TEST, SEEDS_PER_TEST))
def test_the_contract_holds_through_every_kind_of_fault(first):
    tally = Counter()
    for seed in range(first, first + SEEDS_PER_TEST):
        outcome = simulate(seed)
        assert not outcome.violations, f"replay: python -m tests.faults.simulated --first {seed}"
        tally += outcome.tally
    for happening in (*FAULTS, *WORK):
        assert tally[happening] > 5, happening


def test_short_runs_keep_the_contract_while_owners_change():
    tally = Counter()
    for seed in range(200):
        outcome = simulate(seed, short=True)
        replay = f"replay: python -m tests.faults.simulated --short --first {seed}"
        assert not outcome.violations, replay
        tally += outcome.tally
    for happening in ("owner freezes", "nodes are partitioned", "messages sent in a pipeline"):
        assert tally[happening] > 50, happening


def test_a_seed_replays_exactly_in_another_process():
    program = (
        "from tests.faults.simulated.simulation import simulate\n"
        "for seed in (3, 2, 1): print(simulate(seed))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=CHECKOUT,
        env=os.environ | {"PYTHONHASHSEED": "random"},
        text=True,
    )
    here = [repr(simulate(seed)) for seed in (1, 2, 3)]
    assert printed.splitlines()[::-1] == here
    assert len(set(here)) == 3
