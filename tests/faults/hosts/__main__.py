"""Does faults between hosts, in network namespaces of its own. Exits 1 on any violation."""

import argparse
import asyncio
import logging
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter

import tests.conftest  # noqa: F401  It keeps the SDKs away from real accounts.
from tests.faults.hosts.network import FOLDER, is_isolated
from tests.faults.hosts.rig import FAULTS, UPGRADE
from tests.faults.hosts.trial import Pauses, format_pauses, trial
from tests.faults.real.traffic import print_results, series
from tests.support.offline import offline

_HEADING = f"{'Longest pause':<18}{'database':>10}{'senders':>10}{'workers':>10}"


def _parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=len(FAULTS), help="how many, in all")
    parser.add_argument("--kind", action="append", choices=FAULTS, help="default: each")
    parser.add_argument("--no-upgrade", action="store_true", help="start on this release")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults, not their timing")
    parser.add_argument("--asynchronous", action="store_true", help="the run should then fail")
    parser.add_argument("--logs", metavar="FOLDER", help="copy the hosts' logs there at the end")
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    return options


def _run(options):
    faults = series(options.kind or FAULTS, options.faults, random.Random(options.seed))
    if not options.no_upgrade:
        faults.insert(0, UPGRADE)
    start = time.monotonic()
    print(" " * 9 + _HEADING, flush=True)
    violations, tally, pauses = asyncio.run(
        trial(faults, options.seed, synchronous=not options.asynchronous)
    )
    print(f"\n{_HEADING}")
    for kind, count in sorted(Counter(each.fault for each in pauses).items()):
        longest = map(max, zip(*(each for each in pauses if each.fault == kind), strict=True))
        print(format_pauses(Pauses(*longest)), f"  in {count}")
    print(f"\nhosts: {len(violations)} violations in {time.monotonic() - start:.0f} s")
    print_results("hosts", violations, tally)
    return bool(violations)


def _copy_logs(target):
    os.makedirs(target, exist_ok=True)
    for path in (*FOLDER.glob("*.log"), *FOLDER.glob("*/*.log")):
        shutil.copy(path, f"{target}/{path.parent.name}-{path.name}")


def main():
    options = _parse()
    if not is_isolated():
        command = offline(sys.executable, "-m", __package__, *sys.argv[1:])
        os.execvp(command[0], command)
    os.environ["PATH"] += f"{os.pathsep}/usr/sbin"
    # A namespace's first process ignores the signals that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.disable(logging.ERROR)
    try:
        raise SystemExit(_run(options))
    finally:
        if options.logs:
            _copy_logs(options.logs)


if __name__ == "__main__":
    main()
