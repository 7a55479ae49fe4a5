"""The `qrt` command: its table of subcommands, and the one place where errors become text.

Every command's module is imported at start-up, so each imports heavy libraries inside its
functions.
"""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from queue_runtime.errors import QueueError
from queue_runtime_broker.cli.commands import (
    capabilities,
    controls,
    database,
    dead_letters,
    demo,
    env,
    erase,
    health,
    history,
    keys,
    migration,
    nodes,
    outbox,
    peek,
    prune,
    queues,
    receive,
    routes,
    rules,
    run,
    send,
    serve,
    subscriptions,
    topics,
    work,
)
from queue_runtime_broker.cli.support import output, stdio

app = typer.Typer(
    name="qrt",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        output.line(f"qrt {version('queue-runtime')}")
        raise typer.Exit


@app.callback()
def _qrt(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run a message broker, and work with queues on it, on Azure Service Bus and on SQS."""


# Help lists commands in this order.
app.command("serve")(serve.serve)
# Options after the command's name are the command's own.
app.command("run", context_settings={"allow_interspersed_args": False})(run.run)
app.command("demo")(demo.demo)
app.command("env")(env.env)
app.command("send")(send.send)
app.command("receive")(receive.receive)
app.command("peek")(peek.peek)
app.command("work")(work.work)
app.command("history")(history.history)
app.command("log")(history.log)
app.command("replay")(history.replay)
app.command("erase")(erase.erase)
app.command("migrate")(migration.migrate)
app.command("export")(migration.export)
app.command("import")(migration.import_)
app.command("health")(health.health)
app.command("nodes")(nodes.nodes)
app.command("capabilities")(capabilities.capabilities)
app.command("verify")(database.verify)
app.command("reset")(controls.reset)
app.command("advance")(controls.advance)
app.command("inject")(controls.inject)
app.command("sent")(controls.sent)
app.add_typer(queues.app, name="queue")
topics.app.command("send")(send.send)
topics.app.command("test")(routes.test)
topics.app.command("history")(history.history)
topics.app.command("log")(history.log)
app.add_typer(topics.app, name="topic")
subscriptions.app.add_typer(rules.app, name="rules")
app.add_typer(subscriptions.app, name="subscription")
app.add_typer(dead_letters.app, name="dlq")
app.add_typer(outbox.app, name="outbox")
database.app.command("prune")(prune.prune)
app.add_typer(database.app, name="db")
app.add_typer(keys.app, name="keys")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        stdio.prepare(next(iter(sys.argv[1:] if arguments is None else arguments), None))
        status = _run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return output.INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return 1
    except Exception as error:
        if os.environ.get("QRT_TRACEBACK"):
            raise
        output.note(f"error: {_explained(error)}")
        if isinstance(error, OSError):
            _flush_or_discard_output()
        return 1
    return status


def _run(arguments: Sequence[str] | None) -> int:
    try:
        app(args=arguments, prog_name="qrt")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            raise output.Failure(stop.code) from None
        return stop.code or 0
    return 0


def _explained(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, QueueError | output.Failure):
        return str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"unexpected {type(error).__name__}: {error} (QRT_TRACEBACK=1 shows where)"


def _flush_or_discard_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        _discard_output()


def _discard_output() -> None:
    # Python flushes again as it exits, and would report the same failure with a traceback.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
