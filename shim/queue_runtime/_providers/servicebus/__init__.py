"""The provider for `servicebus://` URLs and Azure connection strings."""

from queue_runtime._providers.protocol import Provider, ProviderOptions
from queue_runtime.errors import Unsupported


async def open_provider(url: str, options: ProviderOptions) -> Provider:
    try:
        from queue_runtime._providers.servicebus.provider import ServiceBus
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"Service Bus needs the module {error.name}: pip install 'queue-runtime[azure]'"
        ) from error

    provider = await ServiceBus.open(url, options)
    if options.state is not None:
        # Service Bus needs none; ignoring it lets a program written for SQS run unchanged.
        await options.state.close()
    return provider
