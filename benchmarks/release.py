"""An embedded broker on PostgreSQL, against the first release on the same server."""

from collections.abc import Iterator

from benchmarks.harness import Result, main
from benchmarks.versions import Runner, compare, environment_of
from tests.support.commits import RELEASE
from tests.support.postgres import PostgresServer

# The case, its tasks, its workload with the arguments after the URL, and the ratio to reach.
CASES = [
    ("8x10 in sessions, with duplicate detection", 8, ["sessions_with_duplicate_detection"], 1.4),
    ("32x1 over 100 queues", 32, ["plain_queues", "100"], 2.0),
]


def run(seconds: float) -> Iterator[Result]:
    with PostgresServer(fsync=True) as server, environment_of(RELEASE) as released:
        for case, tasks, (name, *arguments), target in CASES:
            workload = f"benchmarks.workloads:{name}"
            with (
                Runner({}, workload, server.create_database(), *arguments) as current,
                Runner(released, workload, server.create_database(), *arguments) as earlier,
            ):
                now, then = compare([current, earlier], tasks, seconds)
            yield Result(case, now.rate, then.rate, RELEASE, at_least=target)
            yield Result(
                f"{case}: CPU", now.cpu_microseconds, then.cpu_microseconds, RELEASE, "µs/msg"
            )


if __name__ == "__main__":
    main(run)
