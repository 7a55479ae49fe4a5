"""How the AWS front end plugs into the server. The `[sqs]` table configures all its services."""

from __future__ import annotations

from typing import TYPE_CHECKING

from queue_runtime_broker.frontends.common.context import Context, Endpoint, Frontend, Plugin
from queue_runtime_broker.frontends.sns.config import SnsSection
from queue_runtime_broker.frontends.sqs.config import DEFAULT_REGION, SqsSection

if TYPE_CHECKING:
    from queue_runtime_broker.frontends.sqs.service import Service


def _service(context: Context, section: SqsSection) -> Service:
    from queue_runtime_broker.engine.quota import Quota
    from queue_runtime_broker.frontends.aws.account import Account
    from queue_runtime_broker.frontends.sqs.service import Service

    quota = Quota.for_setting("sqs.max_pending_bytes", section.max_pending_bytes)
    account = Account(section.account_id, section.region, DEFAULT_REGION)
    return Service(context, section, account, quota)


async def declare_sns_topics(context: Context, sqs: SqsSection, sns: SnsSection) -> None:
    """Run this after the front ends have declared their queues, which subscriptions name."""
    from queue_runtime_broker.frontends.sns.declared import declare_topics

    await declare_topics(_service(context, sqs), sns.topics)


def _create(context: Context, section: SqsSection) -> Frontend:
    from queue_runtime_broker.frontends.aws.frontend import AwsFrontend
    from queue_runtime_broker.frontends.sns.api import SnsApi
    from queue_runtime_broker.frontends.sqs.api import SqsApi
    from queue_runtime_broker.frontends.sts import StsApi

    service = _service(context, section)
    # SQS is first, because its older clients send other versions and may not sign.
    apis = [SqsApi(service), SnsApi(service), StsApi(service.account)]
    return AwsFrontend(context, apis, service.bytes, section.max_clock_skew)


def _environment(endpoint: Endpoint, section: SqsSection) -> dict[str, str]:
    region = section.region or DEFAULT_REGION
    variables = {
        "AWS_ENDPOINT_URL": endpoint.url,
        "AWS_ENDPOINT_URL_SQS": endpoint.url,
        "AWS_ENDPOINT_URL_SNS": endpoint.url,
        # SDKs insist on credentials even where the broker does not.
        "AWS_ACCESS_KEY_ID": endpoint.key.name if endpoint.key else "local",
        "AWS_SECRET_ACCESS_KEY": endpoint.key.secret if endpoint.key else "local",
        "AWS_REGION": region,
        "AWS_DEFAULT_REGION": region,
    }
    if endpoint.tls and endpoint.ca_file:
        variables["AWS_CA_BUNDLE"] = str(endpoint.ca_file)
    return variables


PLUGIN = Plugin(name="sqs", section=SqsSection, create=_create, environment=_environment)
