"""The native front end as the server lists it."""

from urllib.parse import quote

from queue_runtime_broker.frontends.common.context import Context, Endpoint, Frontend, Plugin
from queue_runtime_broker.frontends.native.load import NativeSection


def _create(context: Context, section: NativeSection) -> Frontend:
    from queue_runtime_broker.frontends.native.frontend import NativeFrontend

    return NativeFrontend(context, section)


def _environment(endpoint: Endpoint, section: NativeSection) -> dict[str, str]:
    url = endpoint.url
    if (key := endpoint.key) is not None:
        url = url.replace("://", f"://{key.name}:{quote(key.secret, safe='')}@")
    variables = {"QUEUE_RUNTIME_URL": url}
    if endpoint.tls and endpoint.ca_file is not None:
        variables["QUEUE_RUNTIME_CA_FILE"] = str(endpoint.ca_file)
    return variables


PLUGIN = Plugin("native", NativeSection, _create, _environment)
