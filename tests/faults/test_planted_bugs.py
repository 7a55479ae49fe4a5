"""Each of the checker's rules must catch a bug that is put into the real code."""

import asyncio

import pytest
from msgspec.structs import replace

from queue_runtime._model.arguments import Request
from queue_runtime.errors import Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core import decide, evolve
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.decisions import (
    idempotency,
    receiving,
    sending,
    settling,
    transactions,
)
from queue_runtime_broker.core.state.halts import Halts
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import READY
from queue_runtime_broker.embedded import EmbeddedProvider
from queue_runtime_broker.engine.background.housekeeping import Housekeeping
from queue_runtime_broker.engine.background.retention import Retention
from queue_runtime_broker.engine.cluster.proxy import Proxy
from queue_runtime_broker.engine.commit import linked, recovery
from queue_runtime_broker.engine.commit.deadline_timer import DeadlineTimer
from queue_runtime_broker.engine.commit.linked import LinkedRounds
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.topics.planning import Planner
from queue_runtime_broker.history.erasure import Erasure
from queue_runtime_broker.history.erasure_search import Selection
from queue_runtime_broker.store import verdicts
from queue_runtime_broker.store.memory import MemoryStore
from queue_runtime_broker.store.memory_outbox import MemoryOutbox
from queue_runtime_broker.store.protocol import Verdict
from tests.faults.checker import RULES
from tests.faults.simulated.simulation import simulate

BUGS = []
CHANGES = evolve._MESSAGE_CHANGES
real_send = EmbeddedProvider.send


def caught_as(rule, seed=0, *, short=False):
    """`seed` caught the bug when it was chosen. The test goes on to later seeds if need be, because
    any change to the engine's timing changes what a seed does."""
    return lambda plant: BUGS.append(pytest.param(rule, plant, seed, short, id=plant.__name__))


@caught_as("lost", seed=10)
def a_doubtful_commit_is_taken_for_done(patch):
    async def landed(*_):
        return Verdict.ACCEPTED

    patch.setattr(recovery, "commit_outcome", landed)


@caught_as("lost", seed=3)
def dead_lettering_drops_the_message(patch):
    patch.setitem(CHANGES, ev.DeadLettered, evolve._completed)


@caught_as("lost", seed=64)
def receive_and_delete_reads_bodies_after_removing(patch):
    receive = QueueHandle.receive

    async def remove_then_read(self, command, *rest):
        deliveries = await receive(self, command, *rest)
        if command.consume and deliveries:
            await self._runtime.store.read_bodies(await self.stream_id(), [1])
        return deliveries

    patch.setattr(QueueHandle, "receive", remove_then_read)


@caught_as("invented", seed=2)
def a_refused_send_is_kept(patch):
    async def send(self, queue, messages, request):
        results = await real_send(self, queue, messages, request)
        if len(messages) > 1:
            raise Throttled
        return results

    patch.setattr(EmbeddedProvider, "send", send)


@caught_as("torn_batch", seed=21)
def a_batch_is_sent_in_parts(patch):
    async def send(self, queue, messages, request):
        results = []
        for message in messages:
            results += await real_send(self, queue, [message], Request(message.body.hex(), 0))
        return results

    patch.setattr(EmbeddedProvider, "send", send)


@caught_as("torn_transaction", seed=57)
def a_doubtful_commit_is_resolved_one_stream_at_a_time(patch):
    commit_outcome = recovery.commit_outcome

    async def singly(transaction, link, catalog):
        for round in link.rounds:
            verdict = await commit_outcome(transaction, LinkedRounds([round]), catalog)
            # Other nodes get a turn before the next stream's outcome is known.
            await asyncio.sleep(len(link.rounds) - 1)
        return verdict

    patch.setattr(recovery, "commit_outcome", singly)


@caught_as("torn_transaction", seed=49)
def the_members_of_a_link_get_their_own_verdicts(patch):
    patch.setattr(verdicts, "worst_of_links", lambda _, own: list(own))


@caught_as("torn_transaction", seed=44)
def the_steps_before_a_refused_one_are_kept(patch):
    patch.setattr(Round, "rollback_to", lambda *_: None)


@caught_as("torn_publish", seed=2)
def a_publish_skips_a_subscription_that_is_not_loaded(patch):
    plan = Planner.plan

    async def only_loaded(planner, *arguments):
        planned, streams = await plan(planner, *arguments), planner._runtime.streams
        return planned._replace(copies=[c for c in planned.copies if c.route.queue in streams])

    patch.setattr(Planner, "plan", only_loaded)


@caught_as("torn_publish", seed=34)
def each_subscription_gets_its_own_verdict(patch):
    patch.setattr(verdicts, "worst_of_links", lambda _, own: list(own))


@caught_as("misrouted", seed=106)
def a_plan_outlasts_a_change_of_rules(patch):
    fan_out = linked.fan_out

    def unchecked(rounds, topic, plans, actor):
        router = rounds[topic].state.router()
        fan_out(rounds, topic, [(p._replace(router=router), sent) for p, sent in plans], actor)

    patch.setattr(linked, "fan_out", unchecked)


@caught_as("duplicated", seed=57)
def a_retried_transaction_runs_again(patch):
    patch.setattr(transactions, "earlier_replies", lambda *_: None)


@caught_as("invented", seed=6)
def the_drainer_sees_uncommitted_rows(patch):
    new_row = MemoryOutbox.new_row

    def visible_at_once(outbox, *arguments, **fields):
        row = new_row(outbox, *arguments, **fields)
        outbox.waiting[row.id] = row
        return row

    patch.setattr(MemoryOutbox, "new_row", visible_at_once)


@caught_as("lost", seed=14)
def the_drainer_keeps_an_id_cursor(patch):
    read = MemoryOutbox.read

    def after_cursor(outbox, *arguments):
        rows = read(outbox, *arguments)
        rows = [row for row in rows if row.id > getattr(outbox, "cursor", 0)]
        if rows:
            outbox.cursor = rows[0].id - 1
        return rows

    patch.setattr(MemoryOutbox, "read", after_cursor)


@caught_as("duplicated", seed=10)
def two_drainers_send_the_same_row(patch):
    append = MemoryStore._write

    def check_head(store, one):
        current = store.database.streams[one.stream].head == one.expected
        return Verdict.ACCEPTED if current else Verdict.CONFLICT

    def write(store, one):
        append(
            store, replace(one, outbox_ids=store.database.outbox.waiting.keys() & one.outbox_ids)
        )

    patch.setattr(MemoryStore, "_check", check_head)
    patch.setattr(MemoryStore, "_write", write)


@caught_as("out_of_order", seed=10)
def the_outbox_is_read_newest_first(patch):
    read = MemoryOutbox.read
    patch.setattr(MemoryOutbox, "read", lambda *arguments: read(*arguments)[::-1])


@caught_as("came_back")
def a_first_completion_only_unlocks(patch):
    def completed(state, entries, *rest):
        first = entries[0].deliveries == 1 and not entries[0].dead
        (evolve._lock_expired if first else evolve._completed)(state, entries, *rest)

    patch.setitem(CHANGES, ev.Completed, completed)


@caught_as("came_back", seed=3)
def receive_and_delete_removes_nothing(patch):
    def removed(state, entries, event, now):
        change = evolve._lock_expired if event.cause == "consumed" else evolve._removed
        change(state, entries, event, now)

    patch.setitem(CHANGES, ev.Removed, removed)


@caught_as("two_holders", seed=19)
def a_renewal_that_may_be_late_unlocks(patch):
    def renew(state, command, *rest):
        decision = settling.renew(state, command, *rest)
        if command.late:
            decision.events = [ev.LockExpired(event.sequences) for event in decision.events]
        return decision

    patch.setitem(decide.DECISIONS, cmd.Renew, renew)


@caught_as("wrong_receipt", seed=8)
def a_late_receipt_outlasts_the_next_delivery(patch):
    locked_by = settling._locked_by

    def careless(state, tokens, late):
        entries = state.entries([settling.sequence_of(token) for token in tokens])
        return entries if late and entries else locked_by(state, tokens, late)

    patch.setattr(settling, "_locked_by", careless)


@caught_as("wrong_receipt", seed=113)
def a_late_receipt_is_refused(patch):
    locked_by = settling._locked_by
    patch.setattr(settling, "_locked_by", lambda state, tokens, _: locked_by(state, tokens, False))


@caught_as("out_of_order", seed=55)
def a_grouped_receive_passes_locked_messages(patch):
    def across_sessions(state, step):
        for key in state.sessions.values:
            if not state.sessions.values[key].lock:
                yield from state.in_order(key, READY, step)

    patch.setattr(receiving, "_across_sessions", across_sessions)


@caught_as("ran_past_halt", seed=22)
def a_dead_letter_halts_nothing(patch):
    patch.setattr(Halts, "first", lambda *_: None)


@caught_as("ran_past_halt", seed=14)
def a_redriven_message_goes_to_the_back(patch):
    def redriven(state, entries, *rest):
        state.update_totals(entries, -1)
        for entry in entries:
            entry.rank += 1_000
        state.update_totals(entries, 1)
        evolve._redriven(state, entries, *rest)

    patch.setitem(CHANGES, ev.Redriven, redriven)


@caught_as("not_erased", seed=7)
def erasing_misses_a_sessions_states(patch):
    erase = MemoryStore.erase_content

    def only_messages(store, stream, numbers):
        return erase(store, stream, [number for number in numbers if number > 0])

    patch.setattr(MemoryStore, "erase_content", only_messages)


@caught_as("not_erased", seed=7)
def erasing_misses_forwarded_copies(patch):
    reach = Erasure._reach

    def without_forwarding(erasure, name, **options):
        return reach(erasure, None if name == "people-dead-letters" else name, **options)

    patch.setattr(Erasure, "_reach", without_forwarding)


@caught_as("wrongly_erased", seed=39)
def erasing_takes_other_sessions(patch):
    patch.setattr(Selection, "matches", lambda *_: True)


@caught_as("miscounted", seed=61)
def a_receive_dead_letters_nothing(patch):
    def next_to_deliver(state, subqueue, command):
        return receiving.upcoming(state, subqueue, command.max_messages, command.max_bytes), []

    patch.setattr(receiving, "_next_to_deliver", next_to_deliver)


@caught_as("mistimed", seed=2)
def the_lock_length_of_a_receive_is_ignored(patch):
    patch.setattr(receiving, "lock_end", lambda state, _, now: now + state.settings.lock_ms)


@caught_as("two_holders", seed=42)
def a_lock_ends_early(patch):
    def locked(state, entries, event, now):
        evolve._locked(state, entries, replace(event, until=event.until and now + 1_900), now)

    patch.setitem(CHANGES, ev.Locked, locked)


@caught_as("two_holders", seed=18)
def a_held_session_is_given_to_another(patch):
    accept = decide.DECISIONS[cmd.AcceptSession]

    def careless(state, command, *rest):
        if command.session_id is None:
            return accept(state, command, *rest)
        empty = QueueState()
        empty.settings = state.settings
        return accept(empty, command, *rest)

    patch.setitem(decide.DECISIONS, cmd.AcceptSession, careless)


@caught_as("out_of_order", seed=5)
def an_abandoned_message_goes_to_the_back(patch):
    def abandoned(state, entries, *rest):
        for entry in entries:
            entry.rank += 1_000
        evolve._abandoned(state, entries, *rest)

    patch.setitem(CHANGES, ev.Abandoned, abandoned)


@caught_as("miscounted", seed=4)
def abandoning_uses_no_delivery(patch):
    patch.setitem(CHANGES, ev.Abandoned, evolve._released)


@caught_as("miscounted", seed=19)
def releasing_uses_a_delivery(patch):
    patch.setitem(CHANGES, ev.Released, evolve._lock_expired)


@caught_as("duplicated", seed=15)
def message_ids_are_forgotten(patch):
    patch.setattr(sending, "_original", lambda *_: 0)


@caught_as("duplicated", seed=6)
def requests_are_forgotten(patch):
    patch.setattr(idempotency, "earlier_outcome", lambda *_: None)


@caught_as("mistimed", seed=4)
def a_schedule_is_ignored(patch):
    admit = sending._admit
    patch.setattr(sending, "_admit", lambda *arguments: replace(admit(*arguments), due=0))


@caught_as("mistimed", seed=3)
def a_ttl_is_ignored(patch):
    index = QueueState._index

    def without_ttls(state, entries, change):
        return index(state, [replace(entry, ttl=0) for entry in entries], change)

    patch.setattr(QueueState, "_index", without_ttls)


@caught_as("stale_state", seed=8)
def session_state_is_not_saved(patch):
    patch.setitem(decide.DECISIONS, cmd.SetSessionState, lambda *_: cmd.Decision([], None))


@caught_as("undrained", seed=32)
def deadlines_wake_nobody(patch):
    patch.setattr(DeadlineTimer, "set", lambda *_: None)


@caught_as("unpruned", seed=10)
def a_closing_process_does_no_housekeeping(patch):
    async def nothing(_):
        pass

    patch.setattr(Housekeeping, "before_closing", nothing)


@caught_as("surprise", seed=32)
def pruning_takes_unsettled_bodies(patch):
    drop = Retention._drop_settled_bodies

    def drop_all(retention, stream, base, state):
        state.find = lambda number: None
        return drop(retention, stream, base, state)

    patch.setattr(Retention, "_drop_settled_bodies", drop_all)


@caught_as("duplicated", seed=67, short=True)
def a_call_in_doubt_is_repeated_as_a_new_one(patch):
    lost = Proxy.lost

    def forgetting(proxy, calls, connection_id):
        for call in calls:
            call.command.request = None
        lost(proxy, calls, connection_id)

    patch.setattr(Proxy, "lost", forgetting)


@caught_as("out_of_order", seed=25, short=True)
def calls_in_doubt_are_repeated_newest_first(patch):
    lost = Proxy.lost
    patch.setattr(Proxy, "lost", lambda proxy, calls, *rest: lost(proxy, calls[::-1], *rest))


@caught_as("out_of_order", seed=597, short=True)
def calls_go_to_a_new_owner_before_the_old_one_has_answered(patch):
    async def nothing(_):
        pass

    patch.setattr(Proxy, "_finish_at_old_target", nothing)


@pytest.mark.parametrize(("rule", "plant", "first", "short"), BUGS)
def test_the_checker_catches(rule, plant, first, short, monkeypatch):
    plant(monkeypatch)
    for seed in range(first, first + (3_000 if short else 400)):
        violations = simulate(seed, short=short).violations
        if rule in [violation.rule for violation in violations]:
            assert simulate(seed, short=short).violations == violations
            return
    pytest.fail(f"no seed broke the rule {rule!r}")


def test_every_rule_has_a_bug():
    assert {bug.values[0] for bug in BUGS} == set(RULES)
