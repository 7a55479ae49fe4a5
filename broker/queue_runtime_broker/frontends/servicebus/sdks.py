"""What particular SDKs need of the broker, where giving it to all would harm the others."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Sdk:
    merges_outcomes: bool = False
    """Consecutive deliveries that it settles together all get the first one's outcome."""
    reads_no_ttl_as_zero: bool = False
    """It is shown the longest TTL instead, or a message would seem to have expired. Python and
    JavaScript would give that TTL to a message that they send on."""
    clears_state_with_empty: bool = False
    """It sends an empty session state where the application gave none."""
    learns_not_found_from_token: bool = False
    """It has an error code for a missing entity only if that is why its token was refused."""


_OTHER = Sdk()
_BY_PRODUCT = {
    "MSJSClient": Sdk(merges_outcomes=True),
    "azure-messaging-servicebus": Sdk(reads_no_ttl_as_zero=True),  # Java's.
    "MSGolangClient": Sdk(
        reads_no_ttl_as_zero=True, clears_state_with_empty=True, learns_not_found_from_token=True
    ),
}


def sdk_of(connection_properties: dict[Any, Any]) -> Sdk:
    product = connection_properties.get("product")
    return _BY_PRODUCT.get(product, _OTHER) if isinstance(product, str) else _OTHER
