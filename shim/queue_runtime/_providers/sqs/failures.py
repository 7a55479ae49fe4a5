"""botocore's errors, and the failed entries of a batch, as ours."""

from collections.abc import Mapping
from typing import Any

from botocore import exceptions as sdk

from queue_runtime import errors
from queue_runtime.errors import QueueError


class AccessDenied(errors.Unauthorized):
    """SQS accepted the credentials, but they lack the right."""


class PurgedRecently(errors.Throttled):
    """SQS allows one purge a minute."""


_CODES: Mapping[type[QueueError], str] = {
    errors.QueueNotFound: "NonExistentQueue QueueDoesNotExist ResourceNotFoundException "
    "NotFound ResourceNotFound",
    errors.QueueExists: "QueueAlreadyExists QueueNameExists",
    errors.LockLost: "ReceiptHandleIsInvalid MessageNotInflight",
    errors.MessageTooLarge: "BatchRequestTooLong RequestEntityTooLarge",
    errors.Unsupported: "UnsupportedOperation InvalidAction",
    errors.Throttled: "RequestThrottled Throttling ThrottlingException TooManyRequestsException "
    "OverLimit QueueDeletedRecently KmsThrottled KMS.ThrottlingException "
    "Throttled KMSThrottling ConcurrentAccess",
    errors.ConnectionFailed: "InternalError InternalFailure ServiceUnavailable RequestTimeout "
    "RequestTimeoutException",
    errors.Unauthorized: "InvalidClientTokenId UnrecognizedClientException SignatureDoesNotMatch "
    "InvalidSignatureException IncompleteSignature MissingAuthenticationToken InvalidSecurity",
    errors.CredentialsExpired: "ExpiredToken ExpiredTokenException RequestExpired "
    "TokenRefreshRequired",
    AccessDenied: "AccessDenied AccessDeniedException AuthorizationError",
    errors.InvalidArgument: "TopicLimitExceeded SubscriptionLimitExceeded "
    "FilterPolicyLimitExceeded",
    PurgedRecently: "PurgeQueueInProgress",
}
_KIND_OF_CODE = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
_KIND_OF_STATUS: Mapping[int, type[QueueError]] = {
    401: errors.Unauthorized,
    403: errors.Unauthorized,
    408: errors.ConnectionFailed,
    413: errors.MessageTooLarge,
    429: errors.Throttled,
}
_CREDENTIAL_ERRORS = (
    sdk.NoCredentialsError,
    sdk.PartialCredentialsError,
    sdk.NoAuthTokenError,
    sdk.SSOError,
)
# Signing in again, in another terminal, ends these.
_EXPIRED_SIGN_IN = (sdk.UnauthorizedSSOTokenError, sdk.TokenRetrievalError)
_BAD_SETTINGS = (
    sdk.ParamValidationError,
    sdk.ProfileNotFound,
    sdk.ConfigNotFound,
    sdk.ConfigParseError,
    sdk.BaseEndpointResolverError,
    sdk.ValidationError,
    sdk.InvalidRegionError,
    sdk.InvalidConfigError,
)


def label(action: str) -> str:
    service, _, name = action.rpartition(":")
    return f"{service.upper() or 'SQS'} {name}"


def of_call(action: str, error: Exception) -> QueueError:
    if isinstance(error, sdk.ClientError):
        detail = error.response.get("Error", {})
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
        return _refusal(action, detail.get("Code") or "", detail.get("Message") or "", status)
    if isinstance(error, _EXPIRED_SIGN_IN):
        return errors.CredentialsExpired(f"no usable AWS credentials: {error}")
    if isinstance(error, _CREDENTIAL_ERRORS):
        return errors.Unauthorized(f"no usable AWS credentials: {error}")
    if isinstance(error, _BAD_SETTINGS):
        return errors.InvalidArgument(f"{label(action)}: {error}")
    # What is left is the network, a credential service, or a reply that could not be read.
    return errors.ConnectionFailed(f"{label(action)} failed: {error}")


def of_entry(action: str, entry: Mapping[str, Any]) -> QueueError:
    status = 400 if entry.get("SenderFault") else 500
    return _refusal(action, entry.get("Code", ""), entry.get("Message", ""), status)


def _refusal(action: str, code: str, text: str, status: int) -> QueueError:
    kind = _kind(code.removeprefix("AWS.SimpleQueueService."), text.lower(), status)
    if kind is errors.LockLost:
        # SQS's own text quotes the receipt handle.
        text = "the lock has expired, or the message was already settled"
    return kind(f"{label(action)}: {text or f'HTTP status {status}'} ({code})")


def _kind(code: str, text: str, status: int) -> type[QueueError]:
    if _KIND_OF_CODE.get(code) is errors.Unauthorized and "expired" in text:
        return errors.CredentialsExpired  # As for a request signed before the machine slept.
    if code in _KIND_OF_CODE:
        return _KIND_OF_CODE[code]
    if code.startswith("InvalidParameterValue"):
        # One code covers many mistakes, and only the text tells them apart.
        if "receipthandle" in text.replace(" ", "") or "total visibilitytimeout" in text:
            return errors.LockLost
        if "must be shorter than" in text:
            return errors.MessageTooLarge
    if code == "InvalidParameter" and "message too long" in text:
        return errors.MessageTooLarge
    if code.lower().startswith("kms"):
        return errors.Unauthorized
    if status >= 500:
        return errors.ConnectionFailed
    return _KIND_OF_STATUS.get(status, errors.InvalidArgument)
