"""Request ids and message ids."""

import itertools
import os
import time


class Ids:
    """Unique ids in the form of a version 4 UUID. They rise, which keeps the id index compact."""

    def __init__(self) -> None:
        random = os.urandom(7).hex()
        start = f"{int(time.time()):08x}-{random[:4]}-4{random[4:7]}-8{random[7:10]}"
        self._prefix = f"{start}-{random[10:12]}"
        self._numbers = itertools.count()

    def next(self) -> str:
        return f"{self._prefix}{next(self._numbers):010x}"
