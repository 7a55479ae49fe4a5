"""A queue's or topic's own access keys, in storage and in the administration API's XML."""

import base64
import secrets
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement

import msgspec
from msgspec.structs import replace

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.azure_settings import AUTHORIZATION_RULES
from queue_runtime_broker.frontends.common.access import Key, Right

MAX_RULES = 12

_RIGHTS = {right.value.title(): right for right in (Right.SEND, Right.LISTEN, Right.MANAGE)}


class AuthorizationRule(msgspec.Struct, frozen=True):
    """These are stored, so only add fields."""

    name: str
    rights: list[Right]
    primary_key: str
    secondary_key: str

    def __repr__(self) -> str:
        return f"<AuthorizationRule {self.name}>"


def of(settings: Settings) -> list[AuthorizationRule]:
    stored = settings.protocol_data.get(AUTHORIZATION_RULES)
    return msgspec.json.decode(stored, type=list[AuthorizationRule]) if stored else []


def stored_in(settings: Settings, rules: Sequence[AuthorizationRule] | None) -> Settings:
    """None leaves the rules as they are."""
    if rules is None:
        return settings
    data = {
        name: value for name, value in settings.protocol_data.items() if name != AUTHORIZATION_RULES
    }
    if rules:
        data[AUTHORIZATION_RULES] = msgspec.json.encode(rules)
    return replace(settings, protocol_data=data)


def parse(description: Element) -> list[AuthorizationRule]:
    rules = list(map(_parse_rule, description.findall("{*}AuthorizationRules/*")))
    if len(rules) > MAX_RULES:
        raise InvalidArgument(f"a queue or topic may have {MAX_RULES} authorization rules")
    if len({rule.name for rule in rules}) < len(rules):
        raise InvalidArgument("each authorization rule needs a KeyName of its own")
    return rules


def _parse_rule(element: Element) -> AuthorizationRule:
    name = element.findtext("{*}KeyName", "")
    primary, secondary = (
        element.findtext(tag) or base64.b64encode(secrets.token_bytes(32)).decode()
        for tag in ("{*}PrimaryKey", "{*}SecondaryKey")
    )
    for secret in (primary, secondary):
        Key(name, secret)  # This refuses a name or a secret that no connection string can hold.
    rights = dict.fromkeys(right.text or "" for right in element.findall("{*}Rights/*"))
    if not rights or not rights.keys() <= _RIGHTS.keys():
        raise InvalidArgument(f"authorization rule {name!r} needs Rights from {', '.join(_RIGHTS)}")
    return AuthorizationRule(name, [_RIGHTS[right] for right in rights], primary, secondary)


def add_to(parent: Element, rules: Sequence[AuthorizationRule]) -> None:
    for rule in rules:
        kind = {"i:type": "SharedAccessAuthorizationRule"}
        element = SubElement(parent, "AuthorizationRule", kind)
        SubElement(element, "ClaimType").text = "SharedAccessKey"
        SubElement(element, "ClaimValue").text = "None"
        rights = SubElement(element, "Rights")
        for right in rule.rights:
            SubElement(rights, "AccessRights").text = right.value.title()
        SubElement(element, "KeyName").text = rule.name
        SubElement(element, "PrimaryKey").text = rule.primary_key
        SubElement(element, "SecondaryKey").text = rule.secondary_key
