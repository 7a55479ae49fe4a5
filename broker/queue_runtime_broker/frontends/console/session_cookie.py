"""The sign-in cookie, which names an access key and is signed with that key's secret.

Every server that has the key accepts the cookie, also after a restart. Changing the secret signs
out everybody who used the key.
"""

import hmac
import re
import secrets
import time

from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.engine.expiring_names import CONSOLE_SIGN_OUTS
from queue_runtime_broker.frontends.common.access import ANYONE, Access, Key, same_secret

LIFETIME_SECONDS = 12 * 3600

_CLAIM = re.compile(r"[^~]+~(?P<expiry>[0-9]{1,18})~[0-9a-f]{32}")


class SessionCookies:
    def __init__(self, access: Access) -> None:
        self._access = access

    def issue(self, key: Key) -> str:
        claim = f"{key.name}~{int(time.time()) + LIFETIME_SECONDS}~{secrets.token_hex(16)}"
        return f"{claim}~{_signature(key, claim)}"

    def key_of(self, cookie: str) -> Key | None:
        if self._access.open:
            return ANYONE
        claim, _, signature = cookie.rpartition("~")
        key = self._access.find(claim.partition("~")[0])
        if not same_secret(signature, _signature(key or ANYONE, claim)):
            return None
        found = _CLAIM.fullmatch(claim)
        return key if found and int(found["expiry"]) > time.time() else None


async def sign_out(engine: Engine, cookie: str) -> None:
    """Every server on the database refuses this cookie from now on. It must be a valid one."""
    key_name, expiry, nonce, _ = cookie.split("~")
    await CONSOLE_SIGN_OUTS.add(engine.store, key_name, nonce, int(time.time()), int(expiry))


async def is_signed_out(engine: Engine, cookie: str) -> bool:
    key_name, _, nonce, _ = cookie.split("~")
    return await CONSOLE_SIGN_OUTS.has(engine.store, key_name, nonce, int(time.time()))


def _signature(key: Key, claim: str) -> str:
    text = f"queue-runtime console 1\n{claim}".encode(errors="backslashreplace")
    return hmac.new(key.secret.encode(), text, "sha256").hexdigest()
