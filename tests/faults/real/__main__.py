"""Does faults to real processes, shared out over the databases. Exits 1 on any violation."""

import argparse
import asyncio
import logging
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

import tests.conftest  # noqa: F401  It keeps the SDKs away from real accounts.
from tests.faults.real.rig import DATABASES
from tests.faults.real.traffic import print_results
from tests.faults.real.trial import trial


def _run(database, faults, seed):
    logging.disable(logging.ERROR)
    start = time.monotonic()
    violations, tally = asyncio.run(trial(database, faults, seed))
    print(f"\n{database}: {len(violations)} violations in {time.monotonic() - start:.0f} s")
    print_results(database, violations, tally)
    return bool(violations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=21, help="how many in all")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults, not their timing")
    parser.add_argument("--database", action="append", choices=DATABASES, help="default: each")
    options = parser.parse_args()
    databases = options.database or DATABASES
    with ProcessPoolExecutor(len(databases)) as pool:
        runs = [
            pool.submit(_run, database, share, options.seed)
            for index, database in enumerate(databases)
            if (share := len(range(index, options.faults, len(databases))))
        ]
        failures = sum(run.result() for run in as_completed(runs))
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
