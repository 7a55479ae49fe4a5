"""Shared access signatures, and what the ones put on a connection allow."""

import base64
import hmac
import math
import re
import time
from dataclasses import dataclass
from urllib.parse import unquote

from queue_runtime.errors import Unauthorized
from queue_runtime_broker.engine.names import folded
from queue_runtime_broker.frontends.common.access import ANYONE, Access, Key, Right, same_secret
from queue_runtime_broker.frontends.servicebus.addresses import path_of

MAX_TOKEN_LENGTH = 4_096
MAX_CLAIMS = 10_000

_PREFIX = "SharedAccessSignature "
_HOST_AND_PORT = re.compile(r"[^/]+:[0-9]+(/|$)")


class WrongSignature(Unauthorized):
    """No key that was tried signed the token."""


@dataclass(frozen=True, slots=True)
class Claim:
    """A key's rights, on the paths under `scope`, until a time."""

    key: Key
    scope: str = ""
    expires_at: float = math.inf

    def covers(self, path: str) -> bool:
        return not self.scope or f"{folded(path)}/".startswith(f"{self.scope}/")


def verify(access: Access, token: str, path: str) -> Claim:
    """The claim that `token` proves. Raises `Unauthorized` unless it covers `path`."""
    if access.open:
        return Claim(ANYONE)
    fields = _fields(token)
    key = access.find(unquote(fields["skn"]))
    # The resource is signed as the client spelled it, and SDKs differ in how they escape it.
    signed = f"{fields['sr']}\n{fields['se']}".encode()
    digest = hmac.digest((key or ANYONE).secret.encode(), signed, "sha256")
    if not same_secret(unquote(fields["sig"]), base64.b64encode(digest).decode()) or key is None:
        raise WrongSignature("the token's key name or signature is wrong")
    claim = Claim(key, _scope(unquote(fields["sr"])), int(fields["se"]))
    if claim.expires_at <= time.time():
        raise Unauthorized("the token has expired")
    if not claim.covers(path):
        raise Unauthorized(f"the token is for {claim.scope!r}, not {path!r}")
    return claim


def _scope(resource: str) -> str:
    # The JavaScript SDK may sign a bare `host:port`. No queue's name has a colon.
    bare = _HOST_AND_PORT.match(resource)
    return folded(path_of(f"//{resource}" if bare else resource))


def _fields(token: str) -> dict[str, str]:
    if not token.startswith(_PREFIX):
        raise Unauthorized(
            "this broker needs a shared access signature, not a Microsoft Entra token: "
            "use the connection string that `qrt env` prints"
        )
    if token.isascii() and len(token) <= MAX_TOKEN_LENGTH:
        pairs = (pair.partition("=") for pair in token.removeprefix(_PREFIX).split("&"))
        fields = {name: value for name, _, value in pairs}
        expiry = fields.get("se", "")
        if fields.keys() >= {"sr", "sig", "skn"} and expiry.isdigit() and len(expiry) < 20:
            return fields
    raise Unauthorized("the shared access signature is malformed: it needs sr, sig, se and skn")


class Claims:
    """The verified claims of one connection."""

    def __init__(self, access: Access) -> None:
        self._by_scope: dict[str, dict[str, Claim]] = {}
        self._count = 0
        if access.open:
            self.add(Claim(ANYONE))

    def __bool__(self) -> bool:
        return bool(self._by_scope)

    def add(self, claim: Claim) -> None:
        if claim.key.name not in self._by_scope.get(claim.scope, ()):
            if self._count >= MAX_CLAIMS:
                self._drop_expired()
            if self._count >= MAX_CLAIMS:
                raise Unauthorized(f"a connection may hold {MAX_CLAIMS:,} tokens")
            self._count += 1
        self._by_scope.setdefault(claim.scope, {})[claim.key.name] = claim

    def _held(self) -> list[Claim]:
        return [claim for claims in self._by_scope.values() for claim in claims.values()]

    def any_withdrawn(self) -> bool:
        return any(claim.key.withdrawn for claim in self._held())

    def covers(self, queue: str) -> bool:
        """Whether any of the connection's keys may know of the queue."""
        return any(claim.key.covers(queue) for claim in self._held())

    def _drop_expired(self) -> None:
        now = time.time()
        held = self._held()
        self._by_scope, self._count = {}, 0
        for claim in held:
            if claim.expires_at > now:
                self.add(claim)

    def for_path(self, path: str) -> list[Claim]:
        """The unexpired claims that cover `path`, longest-lived first. Raises if there are none."""
        parts, now = folded(path).split("/"), time.time()
        scopes = ("/".join(parts[:length]) for length in range(len(parts) + 1))
        claims = [claim for scope in scopes for claim in self._by_scope.get(scope, {}).values()]
        live = [claim for claim in claims if claim.expires_at > now and not claim.key.withdrawn]
        if not live:
            problem = "has expired" if claims else "was not put on this connection"
            raise Unauthorized(f"a token for {path!r} {problem}")
        return sorted(live, key=lambda claim: -claim.expires_at)

    def require(self, right: Right | None, path: str, queue: str) -> Claim:
        claims = self.for_path(path)
        for claim in claims:
            if claim.key.covers(queue) and (right is None or right in claim.key.rights):
                return claim
        claims[0].key.require(right, queue, path.partition("/$")[0])
        return claims[0]
