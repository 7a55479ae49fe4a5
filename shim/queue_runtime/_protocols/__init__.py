"""The formats that both the shim and the broker speak."""
