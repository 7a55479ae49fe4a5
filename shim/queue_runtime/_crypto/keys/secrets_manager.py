"""Keys in one AWS Secrets Manager secret."""

import logging
import os
import threading
from contextvars import ContextVar
from typing import Any

from queue_runtime._crypto.errors import KeyStoreUnavailable
from queue_runtime._crypto.keys.document_store import Change, KeyStore, encode
from queue_runtime._crypto.keys.key_set import KeySet
from queue_runtime._model import validation
from queue_runtime._support.sdks import install_command
from queue_runtime.errors import InvalidArgument, QueueError, Unauthorized, Unsupported

_DRAFT_STAGE = "QRT_DRAFT"
_DENIED = {
    "AccessDeniedException",
    "DecryptionFailure",
    "InvalidSignatureException",
    "UnrecognizedClientException",
}
_INVALID = {"InvalidParameterException", "InvalidRequestException", "ValidationException"}

_handling_keys = ContextVar("handling_keys", default=False)


def _has_no_keys(record: logging.LogRecord) -> bool:
    return not _handling_keys.get()


class _NoSuchSecret(InvalidArgument):
    pass


class SecretsManagerKeyProvider(KeyStore):
    """`secret` is a name or an ARN. `credential` is a boto3 session, by default boto3's own."""

    def __init__(
        self,
        secret: str,
        *,
        region: str | None = None,
        endpoint: str | None = None,
        credential: Any = None,
    ) -> None:
        self._secret = validation.text("secret", secret, 2048, empty=False)
        self._region = region
        self._endpoint = endpoint
        self._session = credential
        self._client: Any = None
        self._process = os.getpid()  # A forked child must not use its parent's connections.
        self._connecting = threading.Lock()
        self.location = f"Secrets Manager secret {secret!r}"

    def _read(self) -> KeySet | None:
        return self._read_version()[0]

    def _read_version(self) -> tuple[KeySet | None, str | None]:
        try:
            reply = self._call("get_secret_value", SecretId=self._secret, VersionStage="AWSCURRENT")
        except _NoSuchSecret:
            return None, None
        document = reply.get("SecretString") or reply.get("SecretBinary", b"")
        return self._decode(document), reply["VersionId"]

    def _update(self, change: Change) -> KeySet:
        stored, version = self._read_version()
        keys = change(stored)
        if version is None:
            self._write_first(encode(keys))
        else:
            self._write_over(version, encode(keys))
        return keys

    def _write_first(self, document: str) -> None:
        try:
            self._call("describe_secret", SecretId=self._secret)
        except _NoSuchSecret:
            self._call("create_secret", Name=self._secret, SecretString=document)
        else:  # Provisioning tools create a secret with no value.
            self._call("put_secret_value", SecretId=self._secret, SecretString=document)

    def _write_over(self, version: str, document: str) -> None:
        # Moving AWSCURRENT fails if `version` no longer has it, so no other writer's key is lost.
        draft = self._call(
            "put_secret_value",
            SecretId=self._secret,
            SecretString=document,
            VersionStages=[_DRAFT_STAGE],
        )
        self._call(
            "update_secret_version_stage",
            SecretId=self._secret,
            VersionStage="AWSCURRENT",
            MoveToVersionId=draft["VersionId"],
            RemoveFromVersionId=version,
        )

    def _call(self, operation: str, **arguments: Any) -> Any:
        try:
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError:
            raise Unsupported(f"Secrets Manager needs: {install_command('aws')}") from None
        token = _handling_keys.set(True)
        try:
            return getattr(self._connected(), operation)(**arguments)
        except ClientError as error:
            detail = error.response.get("Error", {})
            code = detail.get("Code", "")
            if "expired" in f"{code} {detail.get('Message')}".lower():
                with self._connecting:
                    self._client = None  # boto3 reads a credentials file only for a new session.
                code = f"the credentials have expired ({code})"
            problem = self._error_for(operation, code)
        except BotoCoreError as error:
            kind = type(error).__name__
            failure = InvalidArgument if kind == "NoRegionError" else KeyStoreUnavailable
            problem = failure(f"cannot reach {self.location}: {kind}")
        finally:
            _handling_keys.reset(token)
        raise problem

    def _error_for(self, operation: str, code: str) -> QueueError:
        # The service's own text is left out, because a validation error can quote the value.
        text = f"{operation} failed on {self.location}: {code}"
        if code == "ResourceNotFoundException":
            return _NoSuchSecret(text)
        if code in _DENIED:
            return Unauthorized(text)
        if code == "InvalidParameterException" and operation == "update_secret_version_stage":
            return KeyStoreUnavailable(f"{self.location} was changed meanwhile: try again")
        return InvalidArgument(text) if code in _INVALID else KeyStoreUnavailable(text)

    def _connected(self) -> Any:
        import boto3
        from botocore.config import Config

        with self._connecting:
            if self._client is None or self._process != os.getpid():
                self._process = os.getpid()
                # At DEBUG these two log whole requests and replies.
                for name in ("botocore.endpoint", "botocore.parsers"):
                    logging.getLogger(name).addFilter(_has_no_keys)
                self._client = (self._session or boto3.Session()).client(
                    "secretsmanager",
                    region_name=self._region,
                    endpoint_url=self._endpoint,
                    config=Config(
                        connect_timeout=3,
                        read_timeout=10,
                        retries={"mode": "standard", "total_max_attempts": 2},
                    ),
                )
            return self._client
