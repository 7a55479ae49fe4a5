"""Judges a history against the contract. It imports nothing of the product.

A rule is broken only if no order of the overlapping and unanswered calls would keep it.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, combinations, permutations
from typing import NamedTuple

from tests.faults.history import ABANDON, COMPLETE, DEAD_LETTER, OK, REFUSED, RELEASE, UNKNOWN, Call

_ROUNDING = 0.0005
_CLOCKS_DIFFER = 1.8


class Violation(NamedTuple):
    rule: str
    detail: str


def check(history):
    checker = _Checker(_with_copies_as_sends(history))
    return [Violation(rule, text) for rule in RULES for text in getattr(checker, rule)()]


RULES = (
    "lost",
    "invented",
    "torn_batch",
    "torn_transaction",
    "torn_publish",
    "misrouted",
    "came_back",
    "two_holders",
    "wrong_receipt",
    "out_of_order",
    "ran_past_halt",
    "not_erased",
    "wrongly_erased",
    "miscounted",
    "duplicated",
    "mistimed",
    "stale_state",
    "undrained",
    "unpruned",
    "surprise",
)


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _with_copies_as_sends(history):
    """A copy that reached a subscription is then held to the rules of any other message."""
    seen = {delivery.subject for delivery in history.deliveries}
    copies = [
        replace(send, queue=queue, body=subject, duplicate=None)
        for send in history.sends
        for queue in history.selections
        if (subject := history.subject(send.body, queue)) in seen
    ]
    return replace(history, sends=history.sends + copies)


def _may_follow(first, second):
    """Whether `first` can have been granted, and have ended, before `second` was granted."""
    if not first.call.may_precede(second.call):
        return False
    if first.until <= second.granted_by + _ROUNDING:
        return True
    return any(call.may_precede(second.call) for _, call in first.endings)


class _Checker:
    def __init__(self, history):
        self.history = history
        self.stands = history.stands
        self.sends = {send.body: send for send in history.sends}
        self.seen = _grouped(history.deliveries, lambda d: d.subject)
        self.standing = [d for d in history.deliveries if self.stands(d.call)]
        self.by_place = _grouped(self.standing, lambda d: (d.subject, d.queue, d.dead))
        self.by_id = _grouped(history.sends, lambda send: (send.queue, send.message_id))

    def _attempts(self, body, *actions):
        return [call for d in self.seen.get(body, ()) for call in d.attempts(*actions)]

    def _copies(self, send):
        """The sends of which the queue keeps one."""
        if not self.history.rules[send.queue].detects_duplicates:
            return [send]
        return [s for s in self.by_id[send.queue, send.message_id] if s.call.outcome != REFUSED]

    def lost(self):
        return self._unexplained(self._missing())

    def torn_batch(self):
        return self._unexplained(self._missing_from_batches())

    def _unexplained(self, missing):
        """Each unanswered receive-and-delete explains as many missing messages as it asked for."""
        room = Counter()
        for removal in self.history.removals:
            room[self.history.rules[removal.queue].fed_by or removal.queue] += removal.most
        gone = {self._copies(s)[0] for s, _ in chain(self._missing(), self._missing_from_batches())}
        needed = Counter(send.queue for send in gone)
        return [text for send, text in missing if needed[send.queue] > room[send.queue]]

    def _missing(self):
        for send in self.history.sends:
            if self.stands(send.call):
                kept = [send] if send.duplicate is False else self._copies(send)
                if not any(self._attempts(copy.body, COMPLETE) for copy in kept):
                    yield send, f"{send.body} was acknowledged and never completed"
        for body in dict.fromkeys(delivery.subject for delivery in self.standing):
            send = self.sends.get(body)
            if send and send.call.outcome != REFUSED and not self._attempts(body, COMPLETE):
                yield send, f"{body} was delivered, never completed, and is gone"

    def _missing_from_batches(self):
        for call, batch in _grouped(self.history.sends, lambda send: send.call).items():
            if call.outcome == UNKNOWN and any(
                self.stands(d.call) for send in batch for d in self.seen.get(send.body, ())
            ):
                for send in batch:
                    if not any(copy.body in self.seen for copy in self._copies(send)):
                        yield send, f"{send.body} did not arrive with the rest of its batch"

    def torn_transaction(self):
        for transaction in self.history.transactions:
            done = next(self._signs_of_commit(transaction), None)
            if done and (undone := next(self._signs_of_rollback(transaction), None)):
                yield f"in the transaction of {transaction.call.start:.3f}, {done} but {undone}"

    def _signs_of_commit(self, transaction):
        if self.stands(transaction.call):
            yield "the commit was acknowledged"
        for delivery in self._arrivals(transaction):
            yield f"{delivery.subject} arrived"
        for delivery in transaction.completed:
            others = set(self._attempts(delivery.subject, COMPLETE)) - {transaction.call}
            if self.stands(delivery.call) and not (others or self._may_be_unseen(delivery.queue)):
                yield f"{delivery.subject} was completed"
        for write in transaction.state_writes:
            if any(read.value == write.value for read in self._reads(write)):
                yield f"the state {write.value} was set"

    def _signs_of_rollback(self, transaction):
        call = transaction.call
        if call.outcome == REFUSED:
            yield "the commit was refused"
        for send in transaction.sends:
            arrived = any(copy.body in self.seen for copy in self._copies(send))
            if not (arrived or self._may_be_unseen(send.queue)):
                yield f"{send.body} never arrived"
        for delivery in transaction.completed:
            if self.stands(delivery.call) and self._was_delivered_again(delivery):
                yield f"{delivery.subject} was delivered again"
        proofs = [call, *(delivery.call for delivery in self._arrivals(transaction))]
        for write in transaction.state_writes:
            older = [None, *(w.value for w in self.history.state_writes if w.call.before(call))]
            for read in self._reads(write):
                if read.value in older and any(proof.before(read.call) for proof in proofs):
                    yield f"the state {write.value} was not set"

    def _arrivals(self, transaction):
        deliveries = (d for send in transaction.sends for d in self.seen.get(send.body, ()))
        return [delivery for delivery in deliveries if self.stands(delivery.call)]

    def _reads(self, write):
        return [
            read
            for read in self.history.state_reads
            if (read.queue, read.session) == (write.queue, write.session) and self.stands(read.call)
        ]

    def _may_be_unseen(self, queue):
        """Whether a message can have been left in the queue, or removed without being seen."""
        rules, removals = self.history.rules, self.history.removals
        return bool(self.history.leftovers) or any(
            queue in (removal.queue, rules[removal.queue].fed_by) for removal in removals
        )

    def _was_delivered_again(self, delivery):
        alike = self.by_place[delivery.subject, delivery.queue, delivery.dead]
        return any(
            delivery.call.before(other.call)
            or (other in alike and not _may_follow(other, delivery))
            for other in self.seen[delivery.subject]
            if other is not delivery and self.stands(other.call)
        )

    def torn_publish(self):
        for send, arrivals, selected in self._publishes():
            for queue, answers in selected.items():
                arrived = self.history.subject(send.body, queue) in self.seen
                if all(answers) and not (arrived or self._may_be_unseen(queue)):
                    yield f"{send.body} reached {arrivals[0].queue} but not {queue}"

    def misrouted(self):
        for send, arrivals, selected in self._publishes():
            for queue in dict.fromkeys(delivery.queue for delivery in arrivals):
                if not any(selected[queue]):
                    yield f"{send.body} reached {queue}, which did not select {send.colour} then"

    def _publishes(self):
        """Each published message that arrived somewhere, with its deliveries and, by queue, whether
        each set of rules that can have been in force selects it."""
        history = self.history
        published = [send for send in history.sends if history.rules[send.queue].is_topic]
        # Behind a scheduled message that is due, any other waits in the topic too.
        may_wait = any(send.scheduled_for for send in published)
        for send in published:
            subjects = [send.body, *(history.subject(send.body, q) for q in history.selections)]
            arrivals = [d for s in subjects for d in self.seen.get(s, ()) if self.stands(d.call)]
            if not arrivals or any(self._may_be_rewound(send, d) for d in arrivals):
                continue
            routed = Call(send.call.start, min(delivery.call.end for delivery in arrivals))
            if not (may_wait or send.through_outbox):
                routed.end = min(routed.end, send.call.end)
            selected = {
                q: [True] for q, rules in history.rules.items() if rules.fed_by == send.queue
            }
            for queue, selections in history.selections.items():
                in_force = self._possible(selections, routed)
                selected[queue] = [send.colour in selection.colours for selection in in_force]
            yield send, arrivals, selected

    def _may_be_rewound(self, send, delivery):
        return not self.stands(Call(send.call.start, min(send.call.end, delivery.call.end), OK))

    def _possible(self, writes, call):
        """The writes that can have been the latest at some time during the call."""
        done = [w.call for w in writes if self.stands(w.call) and w.call.before(call)]
        return [w for w in writes if w.call.may_precede(call) and not any(map(w.call.before, done))]

    def invented(self):
        for delivery in self.history.deliveries:
            send = self.sends.get(delivery.subject)
            if send is None or not send.call.may_precede(delivery.call):
                yield f"{delivery.subject} was delivered, but its send was refused or never made"
            elif send.session != delivery.session:
                yield f"{send.body} was sent in session {send.session}, not {delivery.session}"

    def came_back(self):
        for body, deliveries in _grouped(self.standing, lambda d: d.subject).items():
            for done, other in permutations(deliveries, 2):
                for call in filter(self.stands, done.successes(COMPLETE)):
                    if call.before(other.call):
                        yield f"{body} was delivered after it had been completed"
                    elif any(map(self.stands, other.successes(COMPLETE))):
                        yield f"{body} was completed twice"

    def two_holders(self):
        locks = [lock for lock in self.history.session_locks if self.stands(lock.call)]
        sessions = _grouped(locks, lambda lock: (lock.queue, lock.subject))
        groups = [*self.by_place.values(), *sessions.values()]
        pairs = [pair for group in groups for pair in combinations(group, 2)]
        # Two grouped receives may share a session, when a message comes back ahead of locked ones.
        for held in self.standing:
            if held.grouped:
                pairs += [(lock, held) for lock in sessions.get((held.queue, held.session), ())]
        for one, other in pairs:
            if not (_may_follow(one, other) or _may_follow(other, one)):
                times = f"{one.call.end:.3f} and {other.call.end:.3f}"
                yield f"the locks on {one.subject} in {one.queue} given at {times} overlap"

    def wrong_receipt(self):
        for (body, _, _), deliveries in self.by_place.items():
            for old, new in permutations(deliveries, 2):
                settled = filter(self.stands, old.successes(COMPLETE, ABANDON, RELEASE))
                if not _may_follow(new, old) and any(map(new.call.before, settled)):
                    yield f"{body} was settled with the receipt of an earlier delivery"
            for delivery in deliveries:
                if delivery.refused_late and not self._may_have_moved_on(delivery, deliveries):
                    yield f"{body} could not be settled late, though nobody had received it since"

    def _may_have_moved_on(self, delivery, deliveries):
        """Whether the message can have been received again or dead-lettered, or has a session."""
        send, most = (
            self.sends.get(delivery.subject),
            self.history.rules[delivery.queue].max_deliveries,
        )
        if send is None or send.expires or send.session or delivery.count == most:
            return True
        later = [d.call for d in deliveries if d is not delivery and _may_follow(delivery, d)]
        receives = later + self.history.unheard[delivery.queue]
        return any(call.may_precede(delivery.refused_late) for call in receives)

    def out_of_order(self):
        return self._overtakings(lambda rules: rules.ordered)

    def ran_past_halt(self):
        return self._overtakings(lambda rules: rules.halts)

    def _overtakings(self, applies):
        rules, sent = self.history.rules, self.history.sends
        queued = [
            send
            for send in sent
            if applies(rules[send.queue]) and self.stands(send.call) and send.body in self.seen
        ]
        sessions = _grouped(queued, lambda send: (send.queue, send.session))
        place = {
            item: n for items in (sent, self.history.deliveries) for n, item in enumerate(items)
        }
        for delivery in self.standing:
            later = self.sends.get(delivery.subject)
            if later is None or delivery.dead:
                continue
            for send in sessions.get((later.queue, later.session), ()):
                if send.through_outbox and not later.through_outbox:
                    continue
                in_batch = send.call is later.call and place[send] < place[later]
                in_pipeline = send in later.pipelined_after and self.stands(later.call)
                if (in_batch or in_pipeline or send.call.before(later.call)) and not (
                    self._may_be_gone(send, delivery) or self._held_first(send, delivery, place)
                ):
                    yield f"{later.body} overtook {send.body} in session {send.session}"

    def _may_be_gone(self, send, delivery):
        endings = self._attempts(send.body, COMPLETE)
        if not self.history.rules[send.queue].halts:
            endings += self._attempts(send.body, DEAD_LETTER)
        # A receive-and-delete cannot have taken a message that somebody went on to complete.
        if not any(d.successes(COMPLETE) for d in self.seen[send.body]):
            endings += [r.call for r in self.history.removals if r.queue == send.queue]
        return any(call.may_precede(delivery.call) for call in endings)

    def _held_first(self, send, delivery, place):
        return any(
            held.holder is delivery.holder
            and place[held] < place[delivery]
            and not any(
                self.stands(call) and call.before(delivery.call)
                for call in held.successes(ABANDON, RELEASE, DEAD_LETTER)
            )
            for held in self.seen[send.body]
        )

    def not_erased(self):
        for erasure in self.history.erasures:
            for data in filter(erasure.covers, self.history.personal_data):
                if self.stands(erasure.call) and data.call.before(erasure.call):
                    if data.value in erasure.still_stored:
                        yield f"{data.value} was still stored after it had been erased"
                    if any(map(erasure.call.before, data.reads)):
                        yield f"{data.value} was read after it had been erased"

    def wrongly_erased(self):
        erasures = self.history.erasures
        for data in self.history.personal_data:
            asked = [each.call.start for each in erasures if each.covers(data)]
            for erasure in erasures:
                if data.message_id in erasure.emptied and all(
                    at > erasure.call.end for at in asked
                ):
                    yield f"{data.value} was erased, though nobody had asked for that"

    def miscounted(self):
        for (body, queue, dead), deliveries in self.by_place.items():
            most = self.history.rules[queue].max_deliveries
            for delivery in deliveries:
                count = delivery.count
                if dead:
                    if delivery.reason == "MaxDeliveryCountExceeded" and count != most:
                        yield f"{body} was dead-lettered after {count} deliveries, not {most}"
                elif count > 1 and count > min(most or count, self._highest_count(delivery)):
                    yield f"{body} cannot have been delivered {count} times"
                elif count < (least := self._lowest_count(delivery, deliveries)):
                    yield f"{body} has the count {count} on what is at least delivery {least}"

    def _highest_count(self, delivery):
        used = [
            other.call
            for other in self.seen[delivery.subject]
            if not any(map(self.stands, other.successes(RELEASE))) or other is delivery
        ]
        calls = used + self.history.unheard[delivery.queue]
        return sum(call.may_precede(delivery.call) for call in calls)

    def _lowest_count(self, delivery, deliveries):
        redrives = self.history.redrives[delivery.queue]
        counts = [
            other.count + (not other.attempts(RELEASE))
            for other in deliveries
            if other.call.before(delivery.call)
            and not any(
                other.call.may_precede(r) and r.may_precede(delivery.call) for r in redrives
            )
        ]
        return max(counts, default=1)

    def duplicated(self):
        for (body, queue, _), deliveries in self.by_place.items():
            if len({delivery.sequence for delivery in deliveries} - {None}) > 1:
                yield f"{body} was enqueued more than once in {queue}"
        delivered = {delivery.subject for delivery in self.standing}
        for send in self.history.sends:
            others = [copy for copy in self._copies(send) if copy is not send]
            if send.duplicate and self.stands(send.call):
                if send.body in delivered or not any(o.call.may_precede(send.call) for o in others):
                    yield f"{send.body} was wrongly called a duplicate"
            elif send.body in delivered and any(other.body in delivered for other in others):
                yield f"{send.body} and another message with the id {send.message_id} got through"

    def mistimed(self):
        for delivery in self.standing:
            if (send := self.sends.get(delivery.subject)) is None:
                continue
            # Each queue keeps its own time, so that of one it was forwarded to proves nothing.
            # A subscription's time may likewise lag its topic's, by as much as clocks differ.
            lag = _CLOCKS_DIFFER if delivery.queue in self.history.selections else _ROUNDING
            if delivery.queue == send.queue and delivery.granted_by + lag < send.scheduled_for:
                yield f"{send.body} was delivered before its time"
            earliest, latest = delivery.granted_within
            if not earliest - _ROUNDING <= delivery.granted_by <= latest + _ROUNDING:
                yield f"{send.body} was not locked for the time that its receive asked for"
            if delivery.expired:
                yield f"{send.body} was delivered after its TTL"
            if delivery.reason == "TTLExpiredException" and not send.expires:
                yield f"{send.body} expired without a TTL"

    def stale_state(self):
        sessions = _grouped(self.history.state_writes, lambda write: (write.queue, write.session))
        for read in self.history.state_reads:
            writes = sessions.get((read.queue, read.session), ())
            was_set = any(self.stands(w.call) and w.call.before(read.call) for w in writes)
            possible = [None] * (not was_set) + [w.value for w in self._possible(writes, read.call)]
            if read.value not in possible:
                yield f"session {read.session} had the state {read.value}, not one of {possible}"

    def undrained(self):
        for queue, counts in self.history.leftovers.items():
            yield f"{queue} still holds {counts}"

    def unpruned(self):
        yield from self.history.unpruned

    def surprise(self):
        yield from self.history.surprises
