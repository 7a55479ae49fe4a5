"""Runs seeds on every core. Exits 1 if any fails."""

import argparse
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.faults.simulated.simulation import simulate


def _run(seed, short):
    outcome = simulate(seed, short=short)
    return seed, outcome.violations, outcome.tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds")
    parser.add_argument("--short", action="store_true", help="short runs, about owners alone")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    total, failed, start = Counter(), 0, time.monotonic()
    with ProcessPoolExecutor() as pool:
        mapping = map if options.count == 1 else partial(pool.map, chunksize=20)
        for seed, violations, tally in mapping(partial(_run, short=options.short), seeds):
            total += tally
            failed += bool(violations)
            # A run that was cut short breaks other rules too, so its surprise comes first.
            for rule, detail in sorted(violations, key=lambda found: found.rule != "surprise")[:3]:
                print(f"seed {seed}: {rule}: {detail}", flush=True)
            if (done := seed - options.first + 1) % 500 == 0:
                print(f"{done:,} seeds, {failed:,} failed", flush=True)
    for name, count in sorted(total.items()):
        print(f"{count:>10,}  {name}")
    print(f"{len(seeds):,} seeds in {time.monotonic() - start:.0f} s, {failed:,} failed")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
