"""The `QUEUE_RUNTIME_` variables, as env files and container platforms leave them."""

import os
import re
from collections.abc import Mapping

PREFIX = "QUEUE_RUNTIME_"

# `docker run --env-file` and make's `include` pass on the quotes that a shell would remove.
_QUOTED = re.compile(r"\"[^\"]*\"|'[^']*'")
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://.*")
_SERVICE_DETAIL = r"PORT|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?|SERVICE_(HOST|PORT)(_\w+)?|NAME|ENV_\w+"


def own_variables(environment: Mapping[str, str] | None = None) -> dict[str, str]:
    """Each one's value, without the blanks, line ending or quotes around it."""
    found = {}
    for given, value in (os.environ if environment is None else environment).items():
        # An env file's byte order mark ends up in the name of its first variable.
        name, value = given.lstrip("\ufeff").strip(), value.strip()
        if name.startswith(PREFIX) and (name == given or name not in found):
            found[name] = value[1:-1].strip() if _QUOTED.fullmatch(value) else value
    # Kubernetes and Docker links describe a service called queue-runtime under the same prefix.
    services = [
        name.removesuffix("PORT")
        for name, value in found.items()
        if name.endswith("_PORT") and _SERVICE_ADDRESS.fullmatch(value)
    ]
    return {
        name: value
        for name, value in found.items()
        if not any(re.fullmatch(f"{re.escape(stem)}({_SERVICE_DETAIL})", name) for stem in services)
    }
