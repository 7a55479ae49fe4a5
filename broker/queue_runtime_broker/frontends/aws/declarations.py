"""What the AWS services share to apply their tables of the configuration, by their own actions."""

from collections.abc import Iterator
from contextlib import contextmanager

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.aws.errors import AwsError
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.common.declarations import CONFIG_ACTOR, naming

CONFIG_KEY = Key(CONFIG_ACTOR, "unused")


def attribute_name(field: str) -> str:
    return field.title().replace("_", "")


@contextmanager
def errors_naming(place: str) -> Iterator[None]:
    """`naming`, for the errors of AWS too."""
    with naming(place):
        try:
            yield
        except AwsError as error:
            raise InvalidArgument(error.message) from None
