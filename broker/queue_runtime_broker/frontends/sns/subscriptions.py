"""Actions on subscriptions. SNS sees only those that it made, each of which feeds an SQS queue."""

import re
from collections.abc import Mapping
from contextlib import suppress

from queue_runtime._model.definitions import checked_queue_name
from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound
from queue_runtime_broker.core.decisions.topics import (
    ChangeSubscription,
    ListSubscriptions,
    SubscriptionView,
)
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.aws import sns_data
from queue_runtime_broker.engine.names import Dialect, has_suffix, is_subscription_path
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE
from queue_runtime_broker.frontends.aws.errors import AwsError, echo
from queue_runtime_broker.frontends.aws.shapes import Reply
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sns import errors, pages, shapes
from queue_runtime_broker.frontends.sns import subscription_attributes as attributes
from queue_runtime_broker.frontends.sns.request import SnsRequest, Topic, arn_elements
from queue_runtime_broker.frontends.sqs.names import in_arn

_OTHER_PROTOCOLS = re.compile("https?|email(-json)?|sms|lambda|firehose|application")


async def subscribe(
    request: SnsRequest, params: shapes.Subscribe, *, overwrite: bool = False
) -> Reply:
    """With `overwrite`, a subscription that exists is changed to match, in one commit."""
    topic = await request.topic_at(params.topic_arn, Right.MANAGE)
    endpoint_name = _endpoint_name(topic, params)
    queue = await _queue(request, endpoint_name, "SQS endpoint ARN")
    name = sns_data.subscription_name(endpoint_name, await topic.handle.stream_id())
    base_url = request.service.base_url(request.http_request)
    data = sns_data.SubscriptionData(
        version=1, topic_arn=topic.arn, endpoint=params.endpoint, base_url=base_url
    )
    plain = sns_data.with_subscription_data(
        Subscription(name, queue, format=sns_data.WRAPPED), data
    )
    try:
        given = {each: attributes.checked(each, value) for each, value in params.attributes.items()}
        fallback = await _fallback(request, given, params.endpoint)
        wanted = attributes.applied(SubscriptionView(plain, (DEFAULT_RULE,)), given, fallback)
    except AwsError as error:
        raise errors.among_attributes(error) from None
    try:
        await request.engine.topics.subscribe_queue(
            topic.handle.name, wanted.subscription, wanted.rules, request.actor
        )
    except QueueExists:
        existing = await _find(topic, name)
        changed = attributes.applied(existing, given, fallback)
        if overwrite:
            await topic.handle.run(ChangeSubscription(name, lambda _: wanted))
        elif attributes.configured(changed) != attributes.configured(existing):
            reason = "Subscription already exists with different attributes"
            raise errors.invalid(f"Attributes Reason: {reason}") from None
    return {"SubscriptionArn": f"{topic.arn}:{name}"}


def _endpoint_name(topic: Topic, params: shapes.Subscribe) -> str:
    if _OTHER_PROTOCOLS.fullmatch(params.protocol):
        reason = f"This broker delivers only to SQS queues, and not by {params.protocol}"
        raise errors.invalid(f"Protocol Reason: {reason}")
    if params.protocol != "sqs":
        raise errors.invalid(
            f"Amazon SNS does not support this protocol string: {echo(params.protocol)}"
        )
    if (name := in_arn(params.endpoint)) is None:
        raise errors.invalid("SQS endpoint ARN")
    if has_suffix(name) and not topic.fifo:
        # AWS doubles the prefix here.
        raise errors.invalid(
            "Invalid parameter: Endpoint Reason: "
            "FIFO SQS Queues can not be subscribed to standard SNS topics"
        )
    return name


async def _queue(request: SnsRequest, sqs_name: str, parameter: str) -> str:
    """The broker's name for a queue, which need not exist, if the key may send to it."""
    try:
        checked_queue_name(sqs_name)
    except InvalidArgument:
        raise errors.invalid(parameter) from None
    if is_subscription_path(sqs_name):
        raise errors.invalid(f"{parameter} Reason: A subscription's queue is fed by its own topic")
    request.key.require(Right.SEND, sqs_name)
    found = await request.engine.directory.find(sqs_name, Dialect.SQS)
    name = sqs_name if found is None else found.name
    request.key.require(Right.SEND, name, sqs_name)
    return name


async def _fallback(request: SnsRequest, given: Mapping[str, str], endpoint: str) -> str | None:
    if not (policy := given.get("RedrivePolicy")):
        return None
    return await _queue(request, attributes.dead_letter_queue(policy, endpoint), "RedrivePolicy")


async def confirm_subscription(request: SnsRequest, params: shapes.OnTopic) -> Reply:
    """A queue's subscription is confirmed at once, so no token is ever valid."""
    await request.topic_at(params.topic_arn, None)
    raise errors.invalid("Token")


async def unsubscribe(request: SnsRequest, params: shapes.OnSubscription) -> None:
    with suppress(QueueNotFound):
        topic, name = await _named_in(request, params, Right.MANAGE)
        await _find(topic, name)
        await request.engine.topics.unsubscribe(topic.handle.name, name, request.actor)


async def get_subscription_attributes(request: SnsRequest, params: shapes.OnSubscription) -> Reply:
    try:
        topic, name = await _named_in(request, params, None)
        view = await _find(topic, name)
    except QueueNotFound:
        raise errors.no_such_subscription() from None
    _, partition, _, _, account, _ = topic.arn.split(":")
    fixed = {
        "SubscriptionPrincipal": f"arn:{partition}:iam::{account}:root",
        "PendingConfirmation": "false",
        "ConfirmationWasAuthenticated": "true",
    }
    return {"Attributes": _listed(request, topic, view) | fixed | attributes.configured(view)}


async def set_subscription_attributes(
    request: SnsRequest, params: shapes.SetSubscriptionAttributes
) -> None:
    try:
        topic, name = await _named_in(request, params, Right.MANAGE)
        subscription = (await _find(topic, name)).subscription
        request.key.require(Right.SEND, subscription.queue, topic.handle.name)
        value = attributes.checked(params.attribute_name, params.attribute_value)
        given = {params.attribute_name: value}
        endpoint = sns_data.subscription_data(subscription).endpoint
        fallback = await _fallback(request, given, endpoint)
        await topic.handle.run(
            ChangeSubscription(name, lambda view: _changed(view, given, fallback))
        )
    except QueueNotFound:
        raise errors.no_such_subscription() from None


def _changed(
    view: SubscriptionView, given: Mapping[str, str], fallback: str | None
) -> SubscriptionView:
    try:
        return attributes.applied(view, given, fallback)
    except AwsError as error:
        # The engine takes any error that is not one of its own for a fault.
        raise InvalidArgument(errors.reason_of(error)) from None


async def list_subscriptions(request: SnsRequest, params: shapes.Page) -> Reply:
    last_topic, _, last_name = pages.last_given(params.next_token).partition(":")
    rest: dict[str, Reply] = {}
    for name in await request.topic_names():
        if name >= last_topic and len(rest) <= pages.SIZE:
            with suppress(QueueNotFound):
                topic = await request.topic_named(name, None)
                rest |= await _listed_after(request, topic, last_name if name == last_topic else "")
    return pages.page("Subscriptions", rest)


async def list_subscriptions_by_topic(
    request: SnsRequest, params: shapes.ListSubscriptionsByTopic
) -> Reply:
    topic = await request.topic_at(params.topic_arn, None)
    _, _, last_name = pages.last_given(params.next_token).partition(":")
    return pages.page("Subscriptions", await _listed_after(request, topic, last_name))


async def _listed_after(request: SnsRequest, topic: Topic, last_name: str) -> dict[str, Reply]:
    views = [view for view in await subscriptions_of(topic) if view.subscription.name > last_name]
    return {
        f"{topic.name}:{view.subscription.name}": _listed(request, topic, view)
        for view in views[: pages.SIZE + 1]
    }


def _listed(request: SnsRequest, topic: Topic, view: SubscriptionView) -> dict[str, str]:
    return {
        "SubscriptionArn": f"{topic.arn}:{view.subscription.name}",
        "Owner": request.service.account.id,
        "Protocol": "sqs",
        "Endpoint": sns_data.subscription_data(view.subscription).endpoint,
        "TopicArn": topic.arn,
    }


async def subscriptions_of(topic: Topic) -> list[SubscriptionView]:
    views = await topic.handle.run(ListSubscriptions())
    return [view for view in views if sns_data.is_from_sns(view.subscription)]


async def _named_in(
    request: SnsRequest, params: shapes.OnSubscription, right: Right | None
) -> tuple[Topic, str]:
    topic, _, name = arn_elements(params.subscription_arn, "SubscriptionArn")[-1].partition(":")
    if not name:
        raise errors.invalid("SubscriptionId")
    return await request.topic_named(topic, right), name


async def _find(topic: Topic, name: str) -> SubscriptionView:
    (view,) = await topic.handle.run(ListSubscriptions(name))
    if not sns_data.is_from_sns(view.subscription):
        raise QueueNotFound(f"subscription {name!r} was not made through SNS")
    return view
