"""The TLS settings that libpq and other clients have, and asyncpg lacks."""

import logging
import os
import ssl
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from queue_runtime.errors import InvalidArgument

log = logging.getLogger("queue_runtime.client")

_VARIABLES = {
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcert": "PGSSLCERT",
    "sslkey": "PGSSLKEY",
    "sslcrl": "PGSSLCRL",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
}
_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_MODE_SYNONYMS = {
    **dict.fromkeys(("true", "1", "no-verify"), "require"),
    **dict.fromkeys(("false", "0"), "disable"),
}


def with_libpq_mode(keywords: Mapping[str, str]) -> dict[str, str]:
    """Turn `ssl=` (asyncpg, JDBC, Node) and `sslaccept=` (Prisma) into `sslmode=`."""
    found = dict(keywords)
    if mode := found.get("sslmode") or found.get("ssl"):
        found["sslmode"] = _MODE_SYNONYMS.get(mode.lower(), mode.replace("_", "-"))
        if found["sslmode"] not in _MODES:
            raise InvalidArgument(f"sslmode must be one of {', '.join(_MODES)}")
    if found.get("sslaccept") == "strict" and found.get("sslmode") != "disable":
        found["sslmode"] = "verify-full"
        if "sslcert" in found and "sslkey" not in found:  # Prisma's name for the authority.
            found.setdefault("sslrootcert", found.pop("sslcert"))
        found.setdefault("sslrootcert", "system")
    return found


def verifying_context(keywords: Mapping[str, str], label: str) -> ssl.SSLContext | None:
    """A context that checks the certificate and the name, or None to leave TLS to the driver."""
    found = {name: value for name, key in _VARIABLES.items() if (value := os.environ.get(key))}
    found |= keywords
    binding = found.get("channel_binding", "prefer")
    if binding not in ("disable", "prefer", "require"):
        raise InvalidArgument("channel_binding must be disable, prefer or require")
    mode, root = found.get("sslmode", "prefer"), found.get("sslrootcert", "system")
    if binding != "require" and found.get("sslrootcert") != "system":
        if mode.startswith(("require", "verify")) and root != "system":
            _require_file("sslrootcert", root)
        return None
    if mode == "disable":
        asked = "channel_binding=require" if binding == "require" else "sslrootcert=system"
        raise InvalidArgument(f"{asked} needs TLS, which sslmode=disable turns off")
    try:
        context = _context(found, None if root == "system" else root)
    except (OSError, KeyError) as error:
        raise InvalidArgument(f"cannot use the TLS settings for {label}: {error}") from None
    if binding == "require":
        _explain_binding(label, "the system's authorities" if root == "system" else root)
    return context


def _context(found: Mapping[str, str], authorities: str | None) -> ssl.SSLContext:
    for name in ("sslrootcert", "sslcrl", "sslcert", "sslkey"):
        if found.get(name, "system") != "system":
            _require_file(name, found[name])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["postgresql"])
    if authorities is None:
        context.load_default_certs()
    else:
        context.load_verify_locations(authorities)
    if revoked := found.get("sslcrl") or _in_home("root.crl"):
        context.load_verify_locations(revoked)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if certificate := found.get("sslcert") or _in_home("postgresql.crt"):
        key = found.get("sslkey") or _in_home("postgresql.key")
        context.load_cert_chain(certificate, key, lambda: found.get("sslpassword", ""))
    if lowest := found.get("ssl_min_protocol_version"):
        context.minimum_version = ssl.TLSVersion[lowest.replace(".", "_")]
    if highest := found.get("ssl_max_protocol_version"):
        context.maximum_version = ssl.TLSVersion[highest.replace(".", "_")]
    return context


def _require_file(name: str, path: str) -> None:
    if not os.path.isfile(path):
        raise InvalidArgument(f"{name} names {path!r}, and there is no such file")


def _in_home(name: str) -> Path | None:
    path = Path(os.path.expanduser("~"), ".postgresql", name)
    return path if os.path.isfile(path) else None


@cache
def _explain_binding(label: str, authorities: str) -> None:
    log.warning(
        "the driver cannot bind the channel, so for channel_binding=require the certificate and "
        "name of %s are verified against %s instead",
        label,
        authorities,
        extra={"event": "channel_binding_replaced"},
    )
