"""The values that the client, the providers and the broker share. Nothing here does I/O."""
