"""The Service Bus front end as the server lists it."""

import importlib
import os
import ssl
from contextlib import suppress
from pathlib import Path

from queue_runtime_broker.frontends.common.context import Context, Endpoint, Frontend, Plugin
from queue_runtime_broker.frontends.servicebus.config import ServiceBusSection
from queue_runtime_broker.frontends.servicebus.emulator import from_emulator_config


def _create(context: Context, section: ServiceBusSection) -> Frontend:
    from queue_runtime_broker.frontends.servicebus.frontend import ServiceBusFrontend

    return ServiceBusFrontend(context, section)


def _environment(endpoint: Endpoint, section: ServiceBusSection) -> dict[str, str]:
    name, secret = (endpoint.key.name, endpoint.key.secret) if endpoint.key else ("dev", "dev")
    parts = [
        f"Endpoint=sb://{endpoint.authority}",
        f"SharedAccessKeyName={name}",
        f"SharedAccessKey={secret}",
    ]
    if not endpoint.tls:
        parts.append("UseDevelopmentEmulator=true")  # Without this, the SDKs insist on TLS.
    variables = {"SERVICEBUS_CONNECTION_STRING": ";".join(parts)}
    if endpoint.ca_file is not None:
        bundle = str(_with_public_roots(endpoint.ca_file))
        variables["REQUESTS_CA_BUNDLE"] = variables["SSL_CERT_FILE"] = bundle
        variables["NODE_EXTRA_CA_CERTS"] = str(endpoint.ca_file)
    return variables


def _with_public_roots(certificate: Path) -> Path:
    """A bundle of our certificate and the usual roots, since Python's variables replace those."""
    bundle = certificate.with_name("bundle.pem")
    trusted = ssl.create_default_context()
    with suppress(KeyError, OSError):
        trusted.load_verify_locations(os.environ["REQUESTS_CA_BUNDLE"])
    with suppress(ImportError, OSError):  # On some systems Python has no other roots.
        trusted.load_verify_locations(importlib.import_module("certifi").where())
    roots = map(ssl.DER_cert_to_PEM_cert, trusted.get_ca_certs(binary_form=True))
    with suppress(OSError):
        temporary = bundle.with_suffix(f".{os.getpid()}")
        temporary.write_text("".join(dict.fromkeys([certificate.read_text(), *roots])))
        temporary.replace(bundle)
    return bundle if bundle.exists() else certificate


PLUGIN = Plugin("servicebus", ServiceBusSection, _create, _environment, from_emulator_config)
