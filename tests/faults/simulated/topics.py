"""A topic whose subscriptions and rules change while clients publish to it."""

from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from queue_runtime.errors import QueueExists, QueueNotFound
from queue_runtime_broker.core.decisions.topics import ChangeSubscription
from queue_runtime_broker.core.filters.rules import Rule, SqlAction, SqlFilter
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from tests.faults.history import Call, Rules, Selection
from tests.faults.simulated.clients import COLOURS

TOPIC = "topic:news"

_EVERYTHING = "news/subscriptions/everything"
"""It gets every message, so the checker judges a publish as a send that is forwarded there."""
_CHANGING = "news/subscriptions/changing"
"""Its rules change."""
_LATE = "news/subscriptions/late"
"""It is created while clients publish, and read only in the drain."""
_BRIEF = "news/subscriptions/brief"
"""It is created and deleted again and again. Nobody reads it, but it must disturb no publish."""
_BORROWED = "borrowed"
"""An ordinary queue that is subscribed and unsubscribed, as on SNS."""
_TWO_COLOURS = COLOURS[:2]
_HOUR = 3_600_000


def _name(queue):
    return queue.rpartition("/")[2]


def _rules(colours, action=None):
    """Rules without actions make one copy between them, even where they overlap."""
    listed = ", ".join(f"'{colour}'" for colour in colours)
    rules = [Rule("any", filter=SqlFilter(f"colour IN ({listed})"), action=action)]
    return rules if action else [*rules, Rule("one", filter=SqlFilter(f"colour = '{colours[0]}'"))]


class Topic:
    def __init__(self, weather, history, settings):
        self._weather = weather
        self._history = history
        self._detects_duplicates = weather.random() < 0.3
        ordered = weather.random() < 0.3
        self._settings = replace(settings, sessions=True, max_delivery_count=None)
        if not ordered:
            self._settings = settings
        self.traits = {"sessions": ordered, "timed": not ordered and weather.random() < 0.6}
        self.queues = dict.fromkeys((_EVERYTHING, _CHANGING, _BORROWED), self._settings)
        """Those that clients can read."""

    async def create(self, provider):
        engine, history, settings = provider.engine, self._history, self._settings
        window = _HOUR if self._detects_duplicates else None
        await engine.topics.create(TOPIC, Settings(duplicate_window_ms=window))
        await engine.topics.subscribe(TOPIC, _name(_EVERYTHING), settings)
        await engine.topics.subscribe(TOPIC, _name(_CHANGING), settings, _rules(_TWO_COLOURS))
        await engine.create_queue(_BORROWED, settings)
        await self._borrow(engine)
        rules = Rules(settings.max_delivery_count, ordered=settings.sessions)
        history.rules[TOPIC] = Rules(None, self._detects_duplicates, rules.ordered, is_topic=True)
        history.rules[_EVERYTHING] = Rules(rules.max_deliveries, fed_by=TOPIC)
        for queue, colours in {_CHANGING: _TWO_COLOURS, _BORROWED: COLOURS, _LATE: ()}.items():
            history.rules[queue] = rules
            history.selections[queue] = [Selection.from_the_start(colours)]

    async def change(self, client):
        weather = self._weather
        colours = weather.sample(COLOURS, weather.choice((1, 2)))
        rules = _rules(colours, weather.choice((None, SqlAction("SET marked = TRUE"))))
        queue, selected, work = weather.choice(
            [
                *[(_CHANGING, colours, partial(self._set_rules, rules))] * 2,
                (_BORROWED, COLOURS, self._borrow),
                (_BORROWED, (), partial(self._unsubscribe, _BORROWED)),
                (_LATE, _TWO_COLOURS, partial(self._subscribe, _LATE)),
                *[(_BRIEF, (), partial(self._subscribe, _BRIEF))] * 2,
                *[(_BRIEF, (), partial(self._unsubscribe, _BRIEF))] * 2,
            ]
        )
        selections, call = self._history.selections.get(queue, []), self._history.begin()
        selections.append(Selection(call, selected))
        await client.call(call, lambda provider, _: work(provider.engine))
        weather.struck["subscriptions and rules changed"] += 1
        if client.doubts:
            # It has no request, so an unanswered attempt may take effect after the answered one.
            selections.append(Selection(Call(call.start), selected))

    async def prepare_to_drain(self, provider):
        self._history.selections[_LATE].append(Selection(self._history.begin(), _TWO_COLOURS))
        await self._subscribe(_LATE, provider.engine)
        self.queues[_LATE] = self._settings

    async def delete_unread(self, provider):
        await self._unsubscribe(_BRIEF, provider.engine)

    async def _set_rules(self, rules, engine):
        command = ChangeSubscription(_name(_CHANGING), partial(replace, rules=tuple(rules)))
        await engine.queue(TOPIC).run(command)

    async def _borrow(self, engine):
        with suppress(QueueExists):
            subscription = Subscription(_BORROWED, _BORROWED)
            await engine.topics.subscribe_queue(TOPIC, subscription, _rules(COLOURS))

    async def _subscribe(self, queue, engine):
        with suppress(QueueExists):
            await engine.topics.subscribe(TOPIC, _name(queue), self._settings, _rules(_TWO_COLOURS))

    async def _unsubscribe(self, queue, engine):
        with suppress(QueueNotFound):
            await engine.topics.unsubscribe(TOPIC, _name(queue))
