"""The provider for `servicebus://` URLs and Azure connection strings.

Start at `provider`. It administers queues through `queue_admin`, sends through `sending`, and
receives through `receiving` and `sessions`. `delays`, `purge`, `redrive` and `relaying` emulate
what Service Bus lacks. `links` pools the SDK's senders and receivers, and `sdk_internals` holds
every use of the SDK's private API. `envelope`, `codec` and `sdk_message` convert messages.
"""

from queue_runtime._providers.protocol import Provider, ProviderOptions
from queue_runtime._support.sdks import install_command
from queue_runtime.errors import Unsupported


async def open_provider(url: str, options: ProviderOptions) -> Provider:
    try:
        from queue_runtime._providers.servicebus.provider import ServiceBusProvider
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"Service Bus needs the module {error.name}: {install_command('azure')}"
        ) from error

    provider = await ServiceBusProvider.open(url, options)
    if options.state is not None:
        # Service Bus needs no state store. Accepting one lets a program for SQS run unchanged.
        await options.state.close()
    return provider
