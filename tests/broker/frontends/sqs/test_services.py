"""Several AWS services on one port, and STS."""

import pytest

from queue_runtime_broker.frontends.common.access import Key
from tests.support.sqs_frontend import KEYS, perform, query_request, refused, signed, sqs_client

STS_VERSION = {"Version": "2011-06-15"}


@pytest.mark.parametrize(("region", "partition"), [("eu-west-1", "aws"), ("cn-north-1", "aws-cn")])
def test_the_caller_is_in_the_account_and_partition_of_its_queues(open_server, region, partition):
    caller = sqs_client(open_server.url, region=region, service="sts").get_caller_identity()
    assert caller["Account"] == caller["UserId"] == "000000000000"
    assert caller["Arn"] == f"arn:{partition}:iam::000000000000:root"


def test_any_valid_key_may_ask_who_it_is(keyed_server):
    sts = sqs_client(keyed_server.url, KEYS["sender"], service="sts")
    assert sts.get_caller_identity()["UserId"] == "sender"


def test_a_wrong_secret_gets_no_identity(keyed_server):
    with refused("SignatureDoesNotMatch"):
        sqs_client(keyed_server.url, Key("sender", "wrong"), service="sts").get_caller_identity()


def test_other_sts_actions_are_refused(open_server):
    with refused("InvalidAction", "GetSessionToken"):
        sqs_client(open_server.url, service="sts").get_session_token()


def test_the_version_picks_the_service_and_the_action_does_not(open_server):
    def status(action, fields=()):
        return perform(query_request(open_server.url, action, fields)).status

    assert status("GetCallerIdentity", STS_VERSION) == 200
    assert status("GetCallerIdentity") == status("ListQueues", STS_VERSION) == 400


def test_without_a_known_version_the_signature_picks_the_service(keyed_server):
    request = query_request(keyed_server.url, "GetCallerIdentity", {"Version": ""})
    assert perform(signed(request, service="sts")).status == 200


def test_a_signature_for_one_service_is_refused_by_another(keyed_server):
    response = perform(signed(query_request(keyed_server.url, "ListQueues"), service="sts"))
    assert response.status == 403
    assert b"scoped to correct service: 'sqs'" in response.body
