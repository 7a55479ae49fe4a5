"""AWS Signature Version 4, from the Authorization header or from a presigned URL."""

import functools
import hashlib
import hmac
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from aiohttp import web

from queue_runtime_broker.frontends.aws.errors import AwsError, echo

ALGORITHM = "AWS4-HMAC-SHA256"

_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
_MAX_SIGNED_HEADERS = 64
_LONGEST_PRESIGNED_SECONDS = 7 * 86400
_CREDENTIAL = re.compile(r"([^/]+)/(([0-9]{8})/([A-Za-z0-9_-]{0,64})/([^/]+)/aws4_request)")
_FIELD = re.compile(r"(Credential|SignedHeaders)=([^,]+)")


class Signer(NamedTuple):
    """The part of a signature that stays the same from one request of a client to the next."""

    key_name: str
    day: str
    region: str
    service: str
    scope: str
    signed_headers: str
    header_names: tuple[str, ...]


@dataclass(slots=True)
class Signature:
    """What a request claims about itself."""

    signer: Signer
    value: str
    timestamp: str
    expires: str | None = None
    """Seconds for which a presigned URL is good; None if the signature is in a header."""


def read(request: web.BaseRequest) -> Signature:
    header = request.headers.get("Authorization")
    if header is not None:
        before, found, after = header.rpartition("Signature=")
        if not found:
            raise _incomplete(f"Authorization must be {ALGORITHM}, with a 'Signature' parameter.")
        value, _, remainder = after.partition(",")
        return Signature(
            _header_signer(before + remainder), value.strip(), _header_timestamp(request)
        )
    if "X-Amz-Algorithm" not in request.query:
        message = "Request is missing Authentication Token: sign it with Signature Version 4."
        raise AwsError("MissingAuthenticationToken", message, status=403)
    fields = {name.removeprefix("X-Amz-"): value for name, value in request.query.items()}
    value, timestamp, expires = (fields.get(name, "") for name in ("Signature", "Date", "Expires"))
    return Signature(_signer(fields["Algorithm"], fields), value, timestamp, expires)


@functools.lru_cache(maxsize=256)
def _header_signer(header: str) -> Signer:
    algorithm, _, remainder = header.partition(" ")
    return _signer(algorithm, {name: value.strip() for name, value in _FIELD.findall(remainder)})


def _signer(algorithm: str, fields: dict[str, str]) -> Signer:
    if algorithm != ALGORITHM:
        raise _incomplete(f"The only supported signing algorithm is {ALGORITHM}.")
    credential = _CREDENTIAL.fullmatch(fields.get("Credential", ""))
    if credential is None:
        raise _incomplete("Credential must have the form key/date/region/service/aws4_request.")
    if not (signed := fields.get("SignedHeaders")):
        raise _incomplete("Authorization requires the 'SignedHeaders' parameter.")
    if signed.count(";") >= _MAX_SIGNED_HEADERS:
        raise _incomplete(f"At most {_MAX_SIGNED_HEADERS} headers can be signed.")
    key_name, scope, day, region, service = credential.groups()
    return Signer(key_name, day, region, service, scope, signed, tuple(signed.split(";")))


def _header_timestamp(request: web.BaseRequest) -> str:
    stamp = request.headers.get("X-Amz-Date") or request.headers.get("Date", "")
    if " " not in stamp:
        return stamp
    try:
        return parsedate_to_datetime(stamp).astimezone(UTC).strftime(_TIME_FORMAT)
    except (ValueError, OverflowError):
        return ""


def service_of(request: web.BaseRequest) -> str:
    """The service for which a request claims to be signed. It is empty if there is no claim."""
    try:
        return read(request).signer.service
    except AwsError:
        return ""


def check_service(claim: Signature, service: str) -> None:
    if claim.signer.service != service:
        raise _mismatch(f"Credential should be scoped to correct service: '{service}'.")


def check_claims(claim: Signature, request: web.BaseRequest, now: float, skew: float) -> None:
    """Check everything that does not need the body, which has not been read yet."""
    signed = claim.signer.header_names
    if "host" not in signed:
        raise _mismatch("'Host' must be a 'SignedHeader' in the AWS Authorization.")
    # Otherwise a captured request could be replayed as another action with the same input.
    if "X-Amz-Target" in request.headers and "x-amz-target" not in signed:
        raise _mismatch("'X-Amz-Target' must be a 'SignedHeader' in the AWS Authorization.")
    signed_at = _seconds(claim.timestamp)
    if claim.signer.day != claim.timestamp[:8]:
        raise _mismatch("Date in Credential scope does not match the date of the request.")
    # SDKs recognise how these two messages begin, and correct their clocks by the Date header.
    lifetime = skew if claim.expires is None else _lifetime(claim.expires)
    if signed_at < now - lifetime:
        limit = _stamp(now - lifetime)
        raise _mismatch(f"Signature expired: {claim.timestamp} is now earlier than {limit}.")
    if signed_at > now + skew:
        limit = _stamp(now + skew)
        raise _mismatch(
            f"Signature not yet current: {claim.timestamp} is still later than {limit}."
        )


@functools.lru_cache(maxsize=64)
def _seconds(timestamp: str) -> float:
    try:
        return datetime.strptime(timestamp, _TIME_FORMAT).replace(tzinfo=UTC).timestamp()
    except ValueError:
        message = f"X-Amz-Date must look like 20260131T235959Z, not '{echo(timestamp)}'."
        raise _incomplete(message) from None


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(_TIME_FORMAT)


def _lifetime(expires: str) -> int:
    if not re.fullmatch("[0-9]{1,6}", expires) or int(expires) > _LONGEST_PRESIGNED_SECONDS:
        raise _incomplete(f"X-Amz-Expires must be from 0 to {_LONGEST_PRESIGNED_SECONDS} seconds.")
    return int(expires)


def verify(claim: Signature, request: web.BaseRequest, body: bytes, secret: str) -> None:
    scope = claim.signer.scope
    canonical = hashlib.sha256(_canonical_request(claim.signer, request, body)).hexdigest()
    expected = _keyed_hash(secret, scope).copy()
    expected.update(_raw(f"{ALGORITHM}\n{claim.timestamp}\n{scope}\n{canonical}"))
    if not hmac.compare_digest(expected.hexdigest().encode(), _raw(claim.value)):
        raise _mismatch(
            "The request signature we calculated does not match the signature you provided. "
            "Check your AWS Secret Access Key and signing method."
        )


@functools.lru_cache(maxsize=256)
def _keyed_hash(secret: str, scope: str) -> hmac.HMAC:
    """Callers copy this. That is cheaper than `hmac.digest`, which also releases the GIL."""
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


def _canonical_request(signer: Signer, request: web.BaseRequest, body: bytes) -> bytes:
    path, _, query = request.raw_path.partition("?")
    if path != "/":
        # A client that takes the broker for a proxy sends the whole URL.
        path = quote(_raw(request.rel_url.raw_path if "://" in path else path))
    lines = [request.method, path, query and _canonical_query(query)]
    values_of = request.headers.getall
    for name in signer.header_names:
        value = ",".join(values_of(name, ()))
        lines.append(f"{name}:{' '.join(value.split())}")
    lines += "", signer.signed_headers, hashlib.sha256(body).hexdigest()
    return _raw("\n".join(lines))


def _canonical_query(query: str) -> str:
    def normal(part: str) -> str:
        return quote(unquote_to_bytes(_raw(part.replace("+", " "))), safe="")

    fields = (field.partition("=") for field in query.split("&") if field)
    pairs = sorted((normal(name), normal(value)) for name, _, value in fields)
    return "&".join(f"{name}={value}" for name, value in pairs if name != "X-Amz-Signature")


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def unknown_key() -> AwsError:
    message = "The security token included in the request is invalid."
    return AwsError("InvalidClientTokenId", message, status=403)


def _incomplete(message: str) -> AwsError:
    return AwsError("IncompleteSignature", message)


def _mismatch(message: str) -> AwsError:
    return AwsError("SignatureDoesNotMatch", message, status=403)
