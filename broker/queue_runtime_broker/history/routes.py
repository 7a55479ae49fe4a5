"""What became of a message at each of a topic's subscriptions, in history or in a dry run."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from queue_runtime._model.routes import Route
from queue_runtime_broker.core.commands import CopyRoute
from queue_runtime_broker.core.decisions.topics import SubscriptionView
from queue_runtime_broker.core.subscriptions import subscription_id
from queue_runtime_broker.history.log_reader import Covers
from queue_runtime_broker.history.rule_text import filter_text

MAX_FILTERS = 10
MAX_FILTER_LENGTH = 200

Copies = list[tuple[CopyRoute, int | None]]
"""A message's copies, each with its sequence number if it was delivered."""


def routes_of(views: Iterable[SubscriptionView], copies: Copies, covers: Covers) -> list[Route]:
    """A route for each copy, and one for each subscription that got none, in the order of `views`.

    A subscription is left out unless the reader may know of every queue that its route names.
    """
    by_subscription: dict[str, Copies] = defaultdict(list)
    for copy in copies:
        by_subscription[subscription_id(copy[0].subscription)].append(copy)
    routes = []
    for view in views:
        subscription = view.subscription
        if not covers(subscription.queue):
            continue
        found = []
        if not (own := by_subscription[subscription_id(subscription.name)]):
            found.append(Route(subscription.name, "no_match", filters=_filters(view, None)))
        for route, sequence in own:
            if not route.queue or covers(route.queue):
                found.append(route_of(route, sequence, _filters(view, route.rules)))
        if not subscription.owns_queue:
            found = [replace(each, subscribed_queue=subscription.queue) for each in found]
        routes += found
    return routes


def route_of(route: CopyRoute, sequence: int | None, filters: dict[str, str]) -> Route:
    return Route(
        route.subscription,
        "failed" if route.error else "matched",
        list(route.rules),
        filters,
        route.queue or None,
        sequence,
        route.error or None,
    )


def _filters(view: SubscriptionView, only: tuple[str, ...] | None) -> dict[str, str]:
    rules = (rule for rule in view.rules if only is None or rule.name in only)
    return {rule.name: _shortened(filter_text(rule)) for rule in islice(rules, MAX_FILTERS)}


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_FILTER_LENGTH else text[: MAX_FILTER_LENGTH - 1] + "…"
