"""The sign-in cookie, which names an access key and is signed with that key's secret.

Every server that has the key accepts the cookie, also after a restart. Changing the secret signs
out everybody who used the key.
"""

import hmac
import secrets
import time

from queue_runtime_broker.frontends.common.access import ANYONE, Access, Key, same_secret

LIFETIME_SECONDS = 12 * 3600

_MAX_REVOKED = 10_000


class SessionCookies:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._revoked: dict[str, None] = {}

    def issue(self, key: Key) -> str:
        claim = f"{key.name}~{int(time.time()) + LIFETIME_SECONDS}~{secrets.token_hex(16)}"
        return f"{claim}~{_signature(key, claim)}"

    def key_of(self, cookie: str) -> Key | None:
        if self._access.open:
            return ANYONE
        claim, _, signature = cookie.rpartition("~")
        key = self._access.find(claim.partition("~")[0])
        if not same_secret(signature, _signature(key or ANYONE, claim)) or cookie in self._revoked:
            return None
        expiry = claim.partition("~")[2].partition("~")[0]
        is_number = expiry.isascii() and expiry.isdigit() and len(expiry) < 20
        return key if is_number and int(expiry) > time.time() else None

    def revoke(self, cookie: str) -> None:
        """Refuse the cookie from now on. Only this server knows, and only until it restarts."""
        self._revoked[cookie] = None
        if len(self._revoked) > _MAX_REVOKED:
            del self._revoked[next(iter(self._revoked))]


def _signature(key: Key, claim: str) -> str:
    text = f"queue-runtime console 1\n{claim}".encode(errors="backslashreplace")
    return hmac.new(key.secret.encode(), text, "sha256").hexdigest()
