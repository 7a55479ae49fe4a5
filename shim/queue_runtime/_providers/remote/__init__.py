"""The provider for `http://` and `https://`: a broker reached over one WebSocket."""

from queue_runtime._providers.remote.provider import open_provider

__all__ = ["open_provider"]
