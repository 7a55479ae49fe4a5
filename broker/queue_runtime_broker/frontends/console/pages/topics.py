"""Topics, their subscriptions and their rules."""

from collections.abc import Callable

from aiohttp import web

from queue_runtime._model.definitions import checked_queue_name
from queue_runtime.errors import InvalidArgument, QueueNotFound
from queue_runtime_broker.core.decisions.topics import (
    ChangeSubscription,
    ListSubscriptions,
    SubscriptionView,
)
from queue_runtime_broker.core.filters.rules import Rule, SqlAction, SqlFilter, check_rule
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription, subscription_id
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.aws.sns_data import is_from_sns
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.common.declared_rules import declared_rule_names
from queue_runtime_broker.frontends.console.page_request import (
    FORM_REFUSALS,
    TOPIC,
    PageRequest,
    page,
)
from queue_runtime_broker.frontends.console.pages.queues import (
    COUNTS_TIMEOUT_SECONDS,
    QUEUES_PER_PAGE,
    recent_events,
)
from queue_runtime_broker.frontends.console.rendering import PREFIX, queue_url, redirect

RULES_PER_PAGE = 100


@page("GET", f"{PREFIX}/topics")
async def topics(request: PageRequest, refusal: Exception | None = None) -> web.Response:
    search, start = request.query.get("q", "").strip().lower(), request.number("start")
    covered = [q for q in await request.engine.list_entities() if request.covers(q.name)]
    found = [
        q
        for q in covered
        if q.settings.is_topic and search in names.without_topic_prefix(q.name).lower()
    ]
    shown = {topic.name: topic.stream for topic in found[start : start + QUEUES_PER_PAGE]}
    return request.render_form(
        "topics",
        refusal,
        tracks=await request.monitor.look(shown, COUNTS_TIMEOUT_SECONDS),
        total=len(found),
        start=start,
        step=QUEUES_PER_PAGE,
        search=search,
    )


@page("POST", f"{PREFIX}/topics")
async def create_topic(request: PageRequest) -> web.Response:
    name = request.form.get("name", "").strip()
    try:
        with request.checking("name"):
            name = names.with_topic_prefix(checked_queue_name(name))
            request.signed_in_key.require(Right.MANAGE, name)
            await request.engine.topics.create(name, Settings(), request.actor)
    except FORM_REFUSALS as error:
        return await topics(request, error)
    return redirect(queue_url(name, done="topic_created"))


@page("GET", TOPIC)
async def topic(request: PageRequest, refusal: Exception | None = None) -> web.Response:
    start = request.number("start")
    everyone = await request.handle.run(ListSubscriptions())
    visible = [view for view in everyone if request.covers(view.subscription.queue)]
    views = visible[start : start + QUEUES_PER_PAGE]
    queues = [await request.engine.find_queue(view.subscription.queue) for view in views]
    streams = {queue.name: queue.stream for queue in queues if queue}
    return request.render_form(
        "topic",
        refusal,
        views=views,
        tracks=await request.monitor.look(streams, COUNTS_TIMEOUT_SECONDS),
        total=len(visible),
        hidden=len(everyone) - len(visible),
        start=start,
        step=QUEUES_PER_PAGE,
        events=await recent_events(request),
    )


@page("POST", f"{TOPIC}/subscribe", Right.MANAGE)
async def subscribe(request: PageRequest) -> web.Response:
    name, topic_name = request.form.get("name", "").strip(), request.queue.name
    try:
        rule = _submitted_rule(request, DEFAULT_RULE.name)
        with request.checking("name"):
            request.signed_in_key.require(Right.MANAGE, names.subscription_queue(topic_name, name))
            settings = Settings(sessions="sessions" in request.form)
            await request.engine.topics.subscribe(topic_name, name, settings, [rule], request.actor)
    except FORM_REFUSALS as error:
        return await topic(request, error)
    return request.redirect_to(done="subscribed")


@page("GET", f"{TOPIC}/rules", Right.LISTEN)
async def rules(request: PageRequest, refusal: Exception | None = None) -> web.Response:
    view, start = await _subscription(request), request.number("start")
    declared = await _declared_rules(request, view.subscription)
    return request.render_form(
        "rules", refusal, view=view, declared=declared, start=start, step=RULES_PER_PAGE
    )


async def _declared_rules(request: PageRequest, subscription: Subscription) -> list[str]:
    """The rules that a restart would bring back."""
    own = subscription_id(subscription.name)
    if any(own in each.subscriptions for each in await request.declarations()):
        return declared_rule_names(subscription)
    return []


@page("POST", f"{TOPIC}/rules/add", Right.MANAGE)
async def add_rule(request: PageRequest) -> web.Response:
    try:
        rule = _submitted_rule(request, request.form.get("name", "").strip())
    except InvalidArgument as error:
        return await rules(request, error)
    with request.checking("name"):
        return await _change_rules(request, lambda old: (*old, rule), "rule_added")


@page("POST", f"{TOPIC}/rules/remove", Right.MANAGE)
async def remove_rule(request: PageRequest) -> web.Response:
    name = request.form.get("rule", "")
    view = await _subscription(request)
    if name in await _declared_rules(request, view.subscription):
        raise InvalidArgument("the configuration declares this rule, so remove it there")
    if "confirmed" not in request.form:
        return request.render("confirm_rule", view=view, name=name)
    return await _change_rules(
        request, lambda old: tuple(rule for rule in old if rule.name != name), "rule_removed"
    )


async def _subscription(request: PageRequest) -> SubscriptionView:
    name = request.query.get("subscription", "")
    (view,) = await request.handle.run(ListSubscriptions(name))
    if not request.covers(view.subscription.queue):
        raise QueueNotFound(f"the topic has no subscription named {name[:300]!r}")
    return view


def _submitted_rule(request: PageRequest, name: str) -> Rule:
    condition, action = (request.form.get(field, "").strip() for field in ("filter", "action"))
    with request.checking("name"):
        check_rule(Rule(name))
    sql_filter = SqlFilter(condition) if condition else None
    sql_action = SqlAction(action) if action else None
    with request.checking("filter"):
        check_rule(Rule(name, filter=sql_filter))
    with request.checking("action"):
        check_rule(Rule(name, action=sql_action))
    return Rule(name, filter=sql_filter, action=sql_action)


async def _change_rules(
    request: PageRequest, change: Callable[[tuple[Rule, ...]], tuple[Rule, ...]], done: str
) -> web.Response:
    subscription = (await _subscription(request)).subscription
    try:
        if is_from_sns(subscription):
            raise InvalidArgument("change this subscription's filter policy through SNS")
        await request.handle.run(
            ChangeSubscription(
                subscription.name, lambda old: SubscriptionView(old.subscription, change(old.rules))
            )
        )
    except FORM_REFUSALS as error:
        return await rules(request, error)
    return request.redirect_to("rules", subscription=subscription.name, done=done)
