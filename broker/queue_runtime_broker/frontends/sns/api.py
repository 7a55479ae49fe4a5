"""SNS as one of the AWS front end's services: its actions, and its names on the wire."""

from aiohttp import web

from queue_runtime.errors import QueueError
from queue_runtime_broker.engine.aws.signing import CERTIFICATE_PATH
from queue_runtime_broker.frontends.aws.api import Action, Api
from queue_runtime_broker.frontends.aws.errors import AwsError
from queue_runtime_broker.frontends.aws.query_protocol import QueryNames
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.sns import (
    errors,
    permissions,
    publishing,
    shapes,
    subscriptions,
    tags,
    topics,
)
from queue_runtime_broker.frontends.sns.request import SnsRequest
from queue_runtime_broker.frontends.sqs.service import Service

_ACTIONS: dict[str, Action] = {
    "AddPermission": (shapes.AddPermission, permissions.add_permission),
    "ConfirmSubscription": (shapes.OnTopic, subscriptions.confirm_subscription),
    "CreateTopic": (shapes.CreateTopic, topics.create_topic),
    "DeleteTopic": (shapes.OnTopic, topics.delete_topic),
    "GetSubscriptionAttributes": (shapes.OnSubscription, subscriptions.get_subscription_attributes),
    "GetTopicAttributes": (shapes.OnTopic, topics.get_topic_attributes),
    "ListSubscriptions": (shapes.Page, subscriptions.list_subscriptions),
    "ListSubscriptionsByTopic": (
        shapes.ListSubscriptionsByTopic,
        subscriptions.list_subscriptions_by_topic,
    ),
    "ListTagsForResource": (shapes.OnResource, tags.list_tags_for_resource),
    "ListTopics": (shapes.Page, topics.list_topics),
    "Publish": (shapes.Publish, publishing.publish),
    "PublishBatch": (shapes.PublishBatch, publishing.publish_batch),
    "RemovePermission": (shapes.RemovePermission, permissions.remove_permission),
    "SetSubscriptionAttributes": (
        shapes.SetSubscriptionAttributes,
        subscriptions.set_subscription_attributes,
    ),
    "SetTopicAttributes": (shapes.SetTopicAttributes, topics.set_topic_attributes),
    "Subscribe": (shapes.Subscribe, subscriptions.subscribe),
    "TagResource": (shapes.TagResource, tags.tag_resource),
    "Unsubscribe": (shapes.OnSubscription, subscriptions.unsubscribe),
    "UntagResource": (shapes.UntagResource, tags.untag_resource),
}
_LISTS = {name: name for name in ("Tags", "TagKeys", "AWSAccountId", "ActionName")}


class SnsApi(Api):
    name = "sns"
    version = "2010-03-31"
    query_names = QueryNames(
        namespace="http://sns.amazonaws.com/doc/2010-03-31/",
        lists=_LISTS | {"PublishBatchRequestEntries": "Entries"},
        maps={name: name for name in ("Attributes", "MessageAttributes")},
        item_elements={},
        pair_elements={},
        aliases={},
        flattened=False,
    )
    actions = _ACTIONS

    def __init__(self, service: Service) -> None:
        self._service = service
        self.public_files = {CERTIFICATE_PATH: self._certificate}

    async def _certificate(self) -> web.Response:
        return web.Response(text=await self._service.context.engine.signer.certificate())

    def request(self, key: Key, http_request: web.BaseRequest, action: str) -> SnsRequest:
        return SnsRequest(self._service, key, http_request)

    def translated(self, error: QueueError) -> AwsError:
        return errors.translated(error)

    def too_large(self, action: str, limit: int) -> AwsError:
        return AwsError("InvalidParameter", "Invalid parameter: Message too long", status=413)
