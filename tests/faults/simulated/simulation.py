"""Carries out a seed's run on virtual time, and judges it."""

import gc
import logging
import math
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from queue_runtime._client import leases, unawaited
from queue_runtime._model import resilience
from queue_runtime_broker.history import log_reader
from tests.faults.checker import Violation, check
from tests.faults.history import OK, REFUSED, RELEASE, UNKNOWN, Call, History
from tests.faults.simulated.loop import Stuck, VirtualLoop
from tests.faults.simulated.owners import lost_receives_noted
from tests.faults.simulated.run import Run
from tests.faults.simulated.short_run import ShortRun
from tests.faults.simulated.weather import Weather


@dataclass
class Outcome:
    violations: list[Violation]
    history: History
    tally: Counter
    """Faults injected, and work done."""
    fingerprint: list[bytes]
    """The last checksum of each log, which covers all that was committed, and when."""


def simulate(seed, *, short=False):
    # Nearly all that a run allocates lives until its end, so collecting earlier only costs time.
    gc.disable()
    try:
        return _simulate(seed, ShortRun if short else Run)
    finally:
        gc.enable()


def _simulate(seed, kind):
    loop, weather = VirtualLoop(), Weather(seed)
    history = History(loop.time)
    run = kind(weather, history, seed)
    with (
        _errors_logged(history.surprises),
        lost_receives_noted(history),
        # A long read pauses by the processor's time, which would keep a seed from replaying.
        patch.object(log_reader, "_SLICE_SECONDS", math.inf),
        patch.object(resilience, "random", weather),
        # The faults excuse what a client logs about its lost locks.
        patch.object(leases.log, "disabled", True),
        patch.object(unawaited.log, "disabled", True),
    ):
        try:
            loop.run(run.main())
        except Stuck as error:
            history.surprises.append(str(error))
    history.surprises += loop.errors
    halting = [d for d in history.deliveries if history.rules[d.queue].halts]
    for delivery in halting:
        # The broker releases it, and tells nobody, if an earlier message is dead-lettered.
        if not delivery.dead:
            delivery.endings.append((RELEASE, Call(delivery.call.start)))
    logs = [stream.log for stream in run.cluster.database.streams.values() if stream.log]
    outbox = Counter(send.call.outcome for send in history.sends if send.through_outbox)
    transactions = Counter(transaction.call.outcome for transaction in history.transactions)
    published = [send for send in history.sends if send.colour]
    work = {
        "messages published": len(published),
        "messages published for later": sum(bool(send.scheduled_for) for send in published),
        "messages published in transactions": sum(
            bool(send.colour) for transaction in history.transactions for send in transaction.sends
        ),
        "messages published through the outbox": sum(send.through_outbox for send in published),
        "messages sent": len(history.sends),
        "deliveries": len(history.deliveries),
        "dead letters seen": sum(delivery.dead for delivery in history.deliveries),
        "dead letters that halted a session": sum(delivery.dead for delivery in halting),
        "duplicates dropped": sum(bool(send.duplicate) for send in history.sends),
        "grouped deliveries": sum(delivery.grouped for delivery in history.deliveries),
        "outbox rows committed": outbox[OK],
        "outbox rows rolled back": outbox[REFUSED],
        "transactions committed": transactions[OK],
        "transactions refused": transactions[REFUSED],
        "transactions unanswered": transactions[UNKNOWN],
        "logs pruned": sum(log[0].position > 1 for log in logs),
    }
    fingerprint = [log[-1].checksum for log in logs]
    return Outcome(check(history), history, weather.struck + Counter(work), fingerprint)


@contextmanager
def _errors_logged(errors):
    """The faults injected here excuse warnings, but no error."""
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(f"a node logged: {handler.format(record)}")
    logger = logging.getLogger("queue_runtime.broker")
    level = logger.level
    logger.setLevel(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
