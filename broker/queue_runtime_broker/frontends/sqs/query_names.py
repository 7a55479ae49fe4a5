"""The names that SQS uses in the Query protocol, where they differ from those in JSON."""

from queue_runtime_broker.frontends.aws.query_protocol import QueryNames

_LISTS = {
    "AttributeName": "AttributeNames",
    "MessageAttributeName": "MessageAttributeNames",
    "MessageSystemAttributeName": "MessageSystemAttributeNames",
    "TagKey": "TagKeys",
    "AWSAccountId": "AWSAccountIds",
    "ActionName": "Actions",
    "StringListValue": "StringListValues",
    "BinaryListValue": "BinaryListValues",
    "SendMessageBatchRequestEntry": "Entries",
    "DeleteMessageBatchRequestEntry": "Entries",
    "ChangeMessageVisibilityBatchRequestEntry": "Entries",
}
_MAPS = {
    "Attribute": "Attributes",
    "MessageAttribute": "MessageAttributes",
    "MessageSystemAttribute": "MessageSystemAttributes",
    "Tag": "Tags",
}
# Generators that ignore the model's singular names send the plural ones, which AWS accepts.
_LISTS |= {plural: plural for plural in _LISTS.values()}
_MAPS |= {plural: plural for plural in _MAPS.values()} | {"tags": "Tags"}

_ITEM_ELEMENTS = {
    "Messages": "Message",
    "QueueUrls": "QueueUrl",
    "queueUrls": "QueueUrl",
    "Failed": "BatchResultErrorEntry",
}
_PAIR_ELEMENTS = {
    "Attributes": ("Attribute", "Name"),
    "MessageAttributes": ("MessageAttribute", "Name"),
    "Tags": ("Tag", "Key"),
}

NAMES = QueryNames(
    namespace="http://queue.amazonaws.com/doc/2012-11-05/",
    lists=_LISTS,
    maps=_MAPS,
    item_elements=_ITEM_ELEMENTS,
    pair_elements=_PAIR_ELEMENTS,
    aliases={"Tags": "tags"},  # CreateQueue alone spells it in lower case.
)
