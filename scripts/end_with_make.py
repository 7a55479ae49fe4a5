"""Runs a recipe's command, and sends it SIGTERM when make is told to stop or is killed.

Usage: end_with_make.py TARGET COMMAND...

make passes on SIGTERM only. After SIGINT or SIGHUP it waits for the command, which was told
nothing. It does delete the recipe's target first, so this creates that file and watches it.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_POLL_SECONDS = 0.1


def main(target: Path, *command: str) -> int:
    make = os.getppid()
    signals = []
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # What `nohup` has set to be ignored stays ignored.
        if signal.getsignal(stop) is not signal.SIG_IGN:
            signal.signal(stop, lambda number, frame: signals.append(number))
    target.touch()
    try:
        with subprocess.Popen(command) as child:
            while child.poll() is None:
                if signals or not target.exists() or os.getppid() != make:
                    child.terminate()
                    break
                time.sleep(_POLL_SECONDS)
    finally:
        target.unlink(missing_ok=True)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
