"""Runs are only a way of storing state: a queue that uses them behaves like one that does not."""

from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from queue_runtime._model.arguments import Action, Request
from queue_runtime.errors import LockLost, QueueError
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core import evolve as evolving
from queue_runtime_broker.core import tokens
from queue_runtime_broker.core.batching import batch_key, decide_batch
from queue_runtime_broker.core.decide import decide
from queue_runtime_broker.core.decisions import expiry
from queue_runtime_broker.core.decisions.administration import Purge, Redrive
from queue_runtime_broker.core.decisions.erasing import Erase
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state import runs, table
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.snapshot import capture, differences, restore_slice
from queue_runtime_broker.engine.persistence.log import events_of, row_after
from queue_runtime_broker.history.events import history_events
from queue_runtime_broker.store.protocol import EMPTY_HEAD


class Queue:
    """A state, its log, and the secrets that it has handed out."""

    def __init__(self, settings, *, uses_runs):
        self.state, self.now, self.rows, self.salts = QueueState(), 1_000, [], count()
        self.tokens, self.sessions = [], []
        self.run(cmd.Configure(settings))
        if uses_runs:
            self.apply([ev.RunsEnabled()])

    def apply(self, events):
        for event in events:
            evolving.evolve(self.state, event, self.now)
        if events:
            self.rows.append(row_after(1, EMPTY_HEAD, self.now, b"", events))

    def actor(self):
        return cmd.Actor("test", b"%d" % next(self.salts))

    def run(self, command):
        decision = decide(self.state, command, self.now, self.actor())
        self.apply(decision.events)
        return decision.reply

    def run_together(self, commands):
        batch = [(command, self.actor()) for command in commands]
        decision = decide_batch(self.state, batch, [batch_key(*one)[1] for one in batch], self.now)
        self.apply(decision.events if decision else [])
        return [ref for reply in decision.reply for ref in reply] if decision else []

    def send(self, sizes, **fields):
        return self.run(cmd.Send([cmd.NewMessage(b"", size, "id", **fields) for size in sizes]))

    def wait(self, ms):
        self.now += ms
        while events := expiry.expire(self.state, self.now):
            self.apply(events)

    def records(self):
        return self.state.messages.heads.count


def restored(state, only=None):
    copy = QueueState()
    for data in capture(state):
        restore_slice(copy, data, only)
    return copy


def replayed(state, rows):
    for row in rows:
        for event in events_of(row):
            evolving.evolve(state, event, row.time)
    return state


# Steps. Each is a function and its arguments, and is taken on both queues.


def send(queue, batches):
    messages = []
    for sizes, session, ttl, delay, tenant, repeats, replaces in batches:
        for size in sizes:
            number = queue.state.totals.next_sequence + len(messages)
            message = cmd.NewMessage(b"", size, f"{number % 5 if repeats else number}", session)
            replaced = max(0, number - replaces) if replaces else 0
            messages.append(
                replace(message, ttl_ms=ttl, delay_ms=delay, tenant=tenant, replaces=replaced)
            )
    return queue.run(cmd.Send(messages))


def receive(queue, most, kind, slot):
    command = cmd.Receive(most, dead=kind == "dead", max_bytes=12 if kind == "small" else 999)
    if queue.state.settings.sessions and not command.dead:
        command.grouped = kind == "grouped" or not queue.sessions
        command.session = None if command.grouped else queue.sessions[-1]
    if kind == "deferred":
        command.deferred = [entry.sequence for entry in queue.state.scan() if entry.deferred][:most]
    command.chained = kind == "grouped" and not command.grouped
    command.request = Request(slot, 1) if slot and not command.chained else None
    return queue.run(command)


def receive_together(queue, counts):
    return queue.run_together([cmd.Receive(most) for most in counts])


def picked(items, picks):
    """Stretches of the latest items, in any order."""
    chosen = [item for back, length in picks for item in items[-back:][:length]]
    return list(dict.fromkeys(chosen))


def settle(queue, picks, action, delay, with_note, late):
    note = cmd.Amendment(b"", "why") if with_note else None
    return queue.run(cmd.Settle(picked_tokens(queue, picks), action, delay, note, late))


def renew(queue, picks):
    return queue.run(cmd.Renew(picked_tokens(queue, picks), 70))


def picked_tokens(queue, picks):
    return [queue.tokens[index] for index in picked(range(len(queue.tokens)), picks)]


def accept(queue):
    if held := queue.run(cmd.AcceptSession()):
        queue.sessions.append(held.key)
    return held


def close(queue, failed):
    return queue.sessions and queue.run(cmd.CloseSession(queue.sessions.pop(), failed))


def administer(queue, what, picks):
    sequences = picked(range(1, queue.state.totals.next_sequence), picks)
    settings = queue.state.settings
    commands = {
        "purge": Purge(sequences=sequences),
        "erase": Erase(sequences),
        "redrive": Redrive(),
        "cancel": cmd.CancelScheduled(sequences),
        "peek": cmd.Peek(4, min(sequences, default=0)),
        "extend": cmd.Configure(replace(settings, ttl_ms=settings.ttl_ms and settings.ttl_ms + 40)),
    }
    return queue.run(commands[what])


def one_of(*values):
    return st.sampled_from(values)


def step(function, *arguments):
    return st.tuples(st.just(function), *arguments)


PICKS = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 6)), min_size=1, max_size=2)
BATCH = st.tuples(
    st.lists(st.integers(0, 9), min_size=1, max_size=8),
    one_of("a", "a", "b"),
    one_of(None, None, None, 50),
    one_of(0, 0, 0, 0, 20),
    one_of(None, None, None, None, "x", "y"),
    one_of(False, False, True),
    one_of(0, 0, 3, 6),
)
SEND = step(send, st.lists(BATCH, min_size=1, max_size=2))
RECEIVE = step(
    receive,
    st.integers(1, 9),
    one_of("", "", "", "grouped", "dead", "small", "deferred"),
    one_of("", "", "slot"),
)
SETTLE = step(settle, PICKS, one_of(*Action), one_of(0, 25), st.booleans(), st.booleans())
OTHER = st.one_of(
    step(receive_together, st.lists(st.integers(1, 4), min_size=2, max_size=4)),
    step(renew, PICKS),
    step(accept),
    step(close, st.booleans()),
    step(administer, one_of("purge", "erase", "redrive", "cancel", "peek", "extend"), PICKS),
)
WAIT = step(Queue.wait, one_of(0, 1, 1, 10, 45))
ROUNDS = st.lists(st.tuples(SEND, WAIT, RECEIVE, SETTLE, OTHER, OTHER), min_size=2, max_size=8)
SETTINGS = st.builds(
    lambda kind, **fields: Settings(sessions=kind > 1, halt_sessions=kind > 2, **fields),
    one_of(0, 1, 2, 3),
    lock_ms=one_of(40, 200),
    max_delivery_count=one_of(1, 2, 10),
    ttl_ms=one_of(None, 55),
    duplicate_window_ms=one_of(None, 30),
    dead_letter_on_expiry=st.booleans(),
)


def outcome(queue, function, *arguments):
    """The reply or the error, without the secrets, which differ when a lock is shared."""
    try:
        reply = function(queue, *arguments)
    except QueueError as error:
        return type(error), str(error)
    if not (isinstance(reply, list) and reply and isinstance(reply[0], cmd.MessageRef)):
        return reply
    queue.tokens += [ref.token for ref in reply if ref.token]
    return [(replace(ref.entry, lock=0), len(ref.token), ref.locked_until) for ref in reply]


def picture(queue):
    views = [cmd.Peek(1_000), cmd.Peek(1_000, dead=True), cmd.PeekNext(1_000)]
    views += cmd.Describe(), cmd.ListSessions()
    return [outcome(queue, Queue.run, view) for view in views], queue.state.next_deadline()


def history(queue):
    return [event for row in queue.rows for event in history_events(row, 0)]


@pytest.fixture
def tiny_limits(monkeypatch):
    """So that short histories fill runs, chunks and steps of expiry."""
    for module in (runs, evolving):
        monkeypatch.setattr(module, "LONGEST_RUN", 6)
    monkeypatch.setattr(table, "_CHUNK_RECORDS", 4)
    monkeypatch.setattr(table, "_OPEN_CHUNKS", 2)
    monkeypatch.setattr(expiry, "_TIMERS_PER_STEP", 5)


@settings(max_examples=120, deadline=None, suppress_health_check=list(HealthCheck))
@given(SETTINGS, ROUNDS, st.integers(0, 1), st.integers(0, 12))
def test_any_commands_give_the_same_replies_and_history_with_runs_as_without(
    tiny_limits, queue_settings, rounds, upgrade_at, save_at
):
    plain, with_runs = (Queue(queue_settings, uses_runs=False) for _ in range(2))
    steps = [one for each in rounds for one in each]
    for index, one in enumerate([*steps, (Queue.wait, 300)]):
        if index == upgrade_at * 3:
            with_runs.apply([ev.RunsEnabled()])
        if index == save_at:
            saved, rows = restored(with_runs.state), len(with_runs.rows)
            before, savepoint = restored(saved), with_runs.state.savepoint()
        assert outcome(with_runs, *one) == outcome(plain, *one)
        assert picture(with_runs) == picture(plain)
    assert history(with_runs) == history(plain)
    assert differences(replayed(QueueState(), with_runs.rows), with_runs.state) == []
    assert differences(replayed(saved, with_runs.rows[rows:]), with_runs.state) == []
    with_runs.state.rollback_to(savepoint)
    assert differences(before, with_runs.state) == []


@pytest.mark.parametrize(
    "queue_settings",
    [Settings(), Settings(sessions=True), Settings(ttl_ms=9_000), Settings(duplicate_window_ms=9)],
    ids=["plain", "sessions", "ttl", "duplicates"],
)
def test_single_sends_of_any_size_at_different_times_form_one_run(queue_settings):
    queue = Queue(queue_settings, uses_runs=True)
    for size in range(100):
        queue.wait(10)
        queue.send([size], session_id="a")
    assert (queue.records(), queue.state.ready_index.count) == (1, 1)
    found = [(entry.size, entry.enqueued_at) for entry in queue.state.scan()]
    assert found == [(size, 1_010 + 10 * size) for size in range(100)]


def test_a_run_splits_when_its_messages_part_ways():
    queue = Queue(Settings(), uses_runs=True)
    queue.send(range(100))
    refs = queue.run(cmd.Receive(10))
    assert (queue.records(), queue.state.timers.count) == (2, 1)
    queue.run(cmd.Settle([refs[4].token], Action.COMPLETE))
    assert list(queue.state.messages.ranges(2, 50)) == [(2, 5), (6, 11), (11, 50)]


def test_memory_follows_what_is_live():
    queue = Queue(Settings(), uses_runs=True)
    for _ in range(5):
        queue.send(range(1_000))
        queue.run(cmd.Settle([r.token for r in queue.run(cmd.Receive(1_000))[1:]], Action.COMPLETE))
    assert (queue.records(), queue.state.messages.followers.values) == (5, {})


def test_reading_only_the_messages_of_a_snapshot_finds_all_of_a_run():
    queue = Queue(Settings(), uses_runs=True)
    queue.send([1, 2, 3])
    assert restored(queue.state, ("messages",)).find(3).size == 3


def test_without_runs_nothing_needs_format_level_2():
    queue = Queue(Settings(), uses_runs=False)
    queue.send([1, 2, 3])
    queue.run(cmd.Receive(3))
    assert {ev.format_level_of(event) for row in queue.rows for event in events_of(row)} == {1}
    assert b"followers" not in b"".join(capture(queue.state))


class TestSharedLocks:
    @pytest.fixture
    def queue(self):
        queue = Queue(Settings(), uses_runs=True)
        queue.send([1] * 70)
        queue.tokens = [ref.token for ref in queue.run(cmd.Receive(70))]
        return queue

    def test_a_receive_logs_one_lock(self, queue):
        (locked,) = events_of(queue.rows[-1])
        assert (len(locked.locks), list(locked.counts)) == (1, [70])
        assert ev.format_level_of(locked) == 2

    def test_each_receipt_has_its_own_secret(self, queue):
        assert {len(token) for token in queue.tokens} == {16}
        assert len({token[6:] for token in queue.tokens}) == 70

    @pytest.mark.parametrize("beside", [0, 1], ids=["alone", "after a true receipt"])
    def test_a_receipt_that_is_not_the_messages_own_is_refused(self, queue, beside):
        first, second = queue.tokens[:2]
        lock = queue.state.find(2).lock
        wrong = [second[:6] + first[6:], second[:6] + lock.to_bytes(10), second + second[6:]]
        wrong += [second[:at] + bytes([second[at] ^ 1]) + second[at + 1 :] for at in range(6, 16)]
        for token in [*wrong, second[:15], tokens.chained_token(2, lock)]:
            with pytest.raises(LockLost, match="message 2 "):
                queue.run(cmd.Settle([first] * beside + [token], Action.COMPLETE))

    def test_chained_receipts_after_a_shared_lock_have_their_own_secrets(self, queue):
        queue.wait(30_000)
        assert len({ref.token[6:] for ref in queue.run(cmd.Receive(70, chained=True))}) == 70

    @pytest.mark.parametrize("uses_runs", [False, True], ids=["across an upgrade", "after one"])
    def test_a_repeated_receive_gets_the_same_receipts(self, uses_runs):
        queue = Queue(Settings(), uses_runs=uses_runs)
        queue.send([1] * 5)
        command = cmd.Receive(5, request=Request("slot", 1))
        first = [ref.token for ref in queue.run(command)]
        queue.apply([ev.RunsEnabled()])
        assert [ref.token for ref in queue.run(command)] == first

    def test_a_repeated_receive_does_not_shorten_a_renewed_lock(self):
        queue = Queue(Settings(), uses_runs=True)
        queue.send([1] * 2)
        command = cmd.Receive(2, lock_ms=1_000, request=Request("slot", 1))
        first, _ = queue.run(command)
        queue.run(cmd.Renew([first.token], 60_000))
        queue.run(command)
        queue.wait(2_000)
        assert [ref.entry.sequence for ref in queue.run(cmd.Receive(2))] == [2]

    @pytest.mark.parametrize("uses_runs", [False, True])
    def test_each_of_several_deferred_messages_gets_a_receipt(self, uses_runs):
        queue = Queue(Settings(), uses_runs=uses_runs)
        queue.send([1] * 3)
        queue.run(cmd.Settle([ref.token for ref in queue.run(cmd.Receive(3))], Action.DEFER))
        refs = queue.run(cmd.Receive(deferred=[3, 1, 2]))
        assert [ref.entry.sequence for ref in refs] == [3, 1, 2]
        queue.run(cmd.Settle([ref.token for ref in refs], Action.COMPLETE))
        assert not list(queue.state.scan())
