"""Spreads connections over workers that all accept from the same sockets.

Left to the kernel, whichever worker wakes first takes a whole burst, and these connections last
for hours. So each worker shows its count in shared memory, and one that is ahead of another waits
a moment before it accepts. It never waits longer, so a stuck worker keeps nobody out.
"""

import mmap

_ABSENT = 2**31 - 1


class ConnectionCounts:
    """Make it before the workers are forked."""

    def __init__(self, workers: int) -> None:
        self._counts = memoryview(mmap.mmap(-1, 4 * workers)).cast("i")
        for index in range(workers):
            self.show(index, None)

    def show(self, index: int, connections: int | None) -> None:
        """None is for a worker that is not accepting, so that nobody waits for it."""
        self._counts[index] = _ABSENT if connections is None else connections

    def is_ahead(self, connections: int) -> bool:
        # Workers with many connections need not be exactly level.
        return connections - connections // 16 > min(self._counts)
