"""Log rows, bodies and snapshots: how they are written, checked and read back."""
