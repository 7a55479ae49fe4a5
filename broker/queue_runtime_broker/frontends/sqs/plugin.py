"""How the SQS front end plugs into the server."""

from queue_runtime_broker.frontends.common.context import Context, Endpoint, Frontend, Plugin
from queue_runtime_broker.frontends.sqs.config import DEFAULT_REGION, SqsSection


def _create(context: Context, section: SqsSection) -> Frontend:
    from queue_runtime_broker.frontends.sqs.frontend import SqsFrontend

    return SqsFrontend(context, section)


def _environment(endpoint: Endpoint, section: SqsSection) -> dict[str, str]:
    region = section.region or DEFAULT_REGION
    variables = {
        "AWS_ENDPOINT_URL": endpoint.url,
        "AWS_ENDPOINT_URL_SQS": endpoint.url,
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
