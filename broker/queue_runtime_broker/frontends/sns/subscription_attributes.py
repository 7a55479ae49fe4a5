"""A subscription's attributes, and the rule, format and fallback queue that they stand for."""

from collections.abc import Mapping
from typing import cast

from msgspec.structs import replace

from queue_runtime._model.filters import expressions, policies
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.decisions.topics import SubscriptionView
from queue_runtime_broker.core.filters.rules import PolicyFilter
from queue_runtime_broker.engine.aws import sns_data
from queue_runtime_broker.engine.names import has_suffix
from queue_runtime_broker.engine.topics.administration import DEFAULT_RULE
from queue_runtime_broker.frontends.sns import errors
from queue_runtime_broker.frontends.sns.topic_attributes import boolean, check_text, document
from queue_runtime_broker.frontends.sqs.names import in_arn

_DEFAULT_SCOPE = "MessageAttributes"
_NAMES = (
    "RawMessageDelivery",
    "FilterPolicy",
    "FilterPolicyScope",
    "RedrivePolicy",
    "DeliveryPolicy",
)


def checked(name: str, value: str) -> str:
    """The value as it reads back. An empty one restores the default."""
    if name == "ReplayPolicy":
        raise errors.invalid("ReplayPolicy: This broker does not replay through SNS")
    if name not in _NAMES:
        raise errors.invalid("AttributeName")
    if name == "RawMessageDelivery":
        return boolean(name, value)
    check_text(name, value)
    if name == "DeliveryPolicy" and value:
        document(name, value)
    return value


def dead_letter_queue(policy: str, endpoint: str) -> str:
    """The SQS name of the queue that a `RedrivePolicy` names."""
    arn = document("RedrivePolicy", policy).get("deadLetterTargetArn")
    name = in_arn(arn) if isinstance(arn, str) else None
    if name is None:
        raise errors.invalid("RedrivePolicy: deadLetterTargetArn is an invalid arn")
    if has_suffix(endpoint) and not has_suffix(name):
        raise errors.invalid("RedrivePolicy: must use a FIFO queue as DLQ for a FIFO Subscription.")
    return name


def applied(
    view: SubscriptionView, given: Mapping[str, str], fallback: str | None
) -> SubscriptionView:
    """`fallback` is the broker's name for the queue in `given`'s `RedrivePolicy`."""
    subscription, rules = view.subscription, view.rules
    data = sns_data.subscription_data(subscription)
    stored = {**data.attributes, **given}
    if raw := stored.pop("RawMessageDelivery", None):
        form = sns_data.RAW if raw == "true" else sns_data.WRAPPED
        subscription = replace(subscription, format=form)
    if "RedrivePolicy" in given:
        subscription = replace(subscription, fallback_queue=fallback)
    if "FilterPolicy" in given or "FilterPolicyScope" in given:
        policy = stored.pop("FilterPolicy", _policy_of(view))
        scope = cast(policies.Scope, stored.get("FilterPolicyScope") or _DEFAULT_SCOPE)
        rules = (replace(DEFAULT_RULE, filter=_filter(policy, scope)),)
    data = replace(data, attributes={name: value for name, value in stored.items() if value})
    return SubscriptionView(sns_data.with_subscription_data(subscription, data), rules)


def _filter(policy: str, scope: policies.Scope) -> PolicyFilter | None:
    try:
        condition = policies.parse_policy(policy or "{}", scope)
    except InvalidArgument as error:
        raise errors.invalid(str(error)) from None
    return None if condition is expressions.ALWAYS else PolicyFilter(policy, scope)


def _policy_of(view: SubscriptionView) -> str:
    filters = (rule.filter for rule in view.rules)
    return next((each.policy for each in filters if isinstance(each, PolicyFilter)), "")


def configured(view: SubscriptionView) -> dict[str, str]:
    """The attributes that can be set."""
    shown = dict(sns_data.subscription_data(view.subscription).attributes)
    shown["RawMessageDelivery"] = str(view.subscription.format == sns_data.RAW).lower()
    scope = shown.pop("FilterPolicyScope", _DEFAULT_SCOPE)
    if policy := _policy_of(view):
        shown |= {"FilterPolicy": policy, "FilterPolicyScope": scope}
    return shown
