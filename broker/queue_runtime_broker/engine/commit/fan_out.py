"""Carries out a routing plan: delivers a topic's new messages and logs where each went."""

from collections import defaultdict
from collections.abc import Sequence

from queue_runtime.errors import QueueError
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import (
    Actor,
    CopyRoute,
    FanOut,
    NewMessage,
    RulesChanged,
    SendReply,
)
from queue_runtime_broker.core.decisions.publishing import Deliver
from queue_runtime_broker.core.state.records import READY
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.aws.notifications import UnnumberedMessage
from queue_runtime_broker.engine.commit.round import Round
from queue_runtime_broker.engine.content import encode_amendment

_SESSION_IS_MISSING = encode_amendment(
    "Session id is null.", "The subscription has sessions, and the message has no session id."
)
_TOO_LARGE = encode_amendment("MessageTooLarge", "Too large for the subscription's queue.")


def fan_out(
    rounds: dict[str, Round],
    topic: str,
    plans: Sequence[tuple[FanOut, Sequence[SendReply]]],
    actor: Actor,
) -> None:
    """`plans` pairs each call's plan with the replies that the topic gave to its messages."""
    state = rounds[topic].state
    router = state.router()
    if any(plan.router is not router for plan, _ in plans):
        raise RulesChanged("the topic's subscriptions or rules have changed")
    # A duplicate is left out, and so is a message that is not due, or that was published already.
    # Two copies of one request may be in the batch, and then the first one's plan counts.
    plan_of: dict[int, FanOut] = {}
    for plan, replies in plans:
        for index in plan.routed:
            if not replies[index].duplicate:
                plan_of.setdefault(replies[index].sequence, plan)
    waiting = state.entries(list(plan_of))
    published = {e.sequence: plan_of[e.sequence] for e in waiting if e.status == READY}
    if not published:
        return

    messages: dict[str, list[NewMessage]] = defaultdict(list)
    sources: dict[str, list[tuple[CopyRoute, int]]] = defaultdict(list)
    for plan, replies in plans:
        for index, route, message in plan.copies:
            reply = replies[index]
            if not reply.duplicate and published.get(reply.sequence) is plan:
                sources[route.queue].append((route, reply.sequence))
                if isinstance(message, UnnumberedMessage):
                    message = message.numbered(reply.sequence)
                if message is not None:
                    messages[route.queue].append(message)

    results: dict[CopyRoute, ev.Routed] = {}
    for queue, its_sources in sources.items():
        copies: Sequence[SendReply] = ()
        if queue:
            deliver = Deliver(
                messages[queue], if_session_is_missing=_SESSION_IS_MISSING, if_too_large=_TOO_LARGE
            )
            try:
                copies = rounds[queue].execute(deliver, actor)
            except QueueError as error:
                name = its_sources[0][0].subscription
                # A key for the topic covers its subscriptions' own queues, but no other queue.
                is_own = queue == names.subscription_queue(topic, name)
                where = (
                    f"subscription {name!r}" if is_own else f"subscribed {names.described(queue)}"
                )
                error.args = (f"{where}: {error}",)
                raise
        for place, (route, sequence) in enumerate(its_sources):
            if (result := results.get(route)) is None:
                result = results[route] = ev.Routed(
                    route.subscription, route.queue, route.rules, [], [], route.error
                )
            result.sequences.append(sequence)
            if copies:
                result.copies.append(copies[place].sequence)
    rounds[topic].record([ev.Published(list(published), list(results.values()), by=actor.name)])
