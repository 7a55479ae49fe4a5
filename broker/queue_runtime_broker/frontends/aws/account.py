"""The one AWS account that the broker stands for, as it appears in ARNs."""

from dataclasses import dataclass

from aiohttp import web

from queue_runtime_broker.frontends.aws import signature
from queue_runtime_broker.frontends.aws.errors import AwsError

_PARTITIONS = {"cn-": "aws-cn", "us-gov-": "aws-us-gov"}


@dataclass(frozen=True, slots=True)
class Account:
    id: str
    region: str | None
    """If None, each request is in the region for which it was signed."""
    default_region: str

    def region_of(self, request: web.BaseRequest | None) -> str:
        return self.region or _signed_region(request) or self.default_region

    def arn_prefix(self, service: str, request: web.BaseRequest | None) -> str:
        """A resource's ARN, up to its name."""
        region = self.region_of(request)
        return f"arn:{partition_of(region)}:{service}:{region}:{self.id}:"


def partition_of(region: str) -> str:
    return next((name for start, name in _PARTITIONS.items() if region.startswith(start)), "aws")


def _signed_region(request: web.BaseRequest | None) -> str | None:
    try:
        return None if request is None else signature.read(request).signer.region
    except AwsError:
        return None
