"""STS's GetCallerIdentity, from which Terraform and other tools learn the account."""

from typing import NamedTuple

from aiohttp import web

from queue_runtime_broker.frontends.aws.account import Account, partition_of
from queue_runtime_broker.frontends.aws.api import Api
from queue_runtime_broker.frontends.aws.query_protocol import QueryNames
from queue_runtime_broker.frontends.aws.shapes import Reply, Shape
from queue_runtime_broker.frontends.common.access import ANYONE, Key


class _Caller(NamedTuple):
    key: Key
    account_id: str
    region: str


async def _get_caller_identity(caller: _Caller, params: Shape) -> Reply:
    return {
        "UserId": caller.account_id if caller.key is ANYONE else caller.key.name,
        "Account": caller.account_id,
        "Arn": f"arn:{partition_of(caller.region)}:iam::{caller.account_id}:root",
    }


class StsApi(Api):
    name = "sts"
    version = "2011-06-15"
    query_names = QueryNames(
        namespace="https://sts.amazonaws.com/doc/2011-06-15/",
        lists={},
        maps={},
        item_elements={},
        pair_elements={},
        aliases={},
    )

    def __init__(self, account: Account) -> None:
        self._account = account
        self.actions = {"GetCallerIdentity": (Shape, _get_caller_identity)}

    def request(self, key: Key, http_request: web.BaseRequest, action: str) -> _Caller:
        return _Caller(key, self._account.id, self._account.region_of(http_request))
