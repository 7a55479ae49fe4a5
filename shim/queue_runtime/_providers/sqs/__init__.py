"""The provider for `sqs://` URLs. Importing this package does not import boto3."""

from queue_runtime._providers.protocol import Provider, ProviderOptions
from queue_runtime._support.sdks import install_command
from queue_runtime.errors import Unsupported


async def open_provider(url: str, options: ProviderOptions) -> Provider:
    try:
        from queue_runtime._providers.sqs.api import Api
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"sqs:// needs the module {error.name}: {install_command('aws')}"
        ) from error
    from queue_runtime._providers.sqs.broker_backed import BrokerBackedSqsProvider
    from queue_runtime._providers.sqs.direct import DirectSqsProvider

    api = await Api.open(url, options)
    if options.state is None:
        return DirectSqsProvider(api)
    return BrokerBackedSqsProvider(api, options.state)
