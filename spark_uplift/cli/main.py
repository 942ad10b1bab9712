"""Running a command: its exit code, its one-line error and its JSON summary."""

import io
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime
from typing import Any

from spark_uplift import __version__
from spark_uplift.cli.arguments import read_arguments
from spark_uplift.cli.commands import COMMANDS, load_command
from spark_uplift.cli.locations import summary_file
from spark_uplift.cli.messages import for_the_shell, note, notes, without_secrets
from spark_uplift.cli.session import SetupError, stop_spark
from spark_uplift.errors import InputError, cause_of
from spark_uplift.tables.stores.documents import Document

EXIT_CODES = {"ok": 0, "failed": 1, "bad_input": 2, "not_set_up": 3, "condition_met": 4, "interrupted": 130}


def main(argv: list[str] | None = None) -> int:
    """Run `spark-uplift` with these words, or with the process's own, and return the exit code."""
    command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("--help", "-h", "help", "--version"):
        print(f"spark-uplift {__version__}" if command == "--version" else _overview())
        return 0

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A tree's lines and a user's levels may not be ASCII.
    args = Namespace(summary=None, verbose=False)
    started_at, start = datetime.now(UTC), time.perf_counter()
    notes.clear()
    status, ending = _run(command, words, args)
    summary = {
        "command": command,
        "status": status,
        "exit_code": EXIT_CODES[status],
        **ending,
        "notes": notes,
        "started_at": started_at.isoformat(timespec="seconds"),
        "seconds": round(time.perf_counter() - start, 2),
        "version": __version__,
    }
    try:
        if args.summary:
            _write_summary(args.summary, summary)
    except (OSError, InputError) as error:
        if "error" not in ending:  # Or else the command's own error is the one sentence.
            print(f"Error: The work is done, but its summary {str(error).rstrip('.')}.", file=sys.stderr)
            return EXIT_CODES["failed"]
    return EXIT_CODES[status]


def _overview() -> str:
    lines = [f"  {name:15}{str(load_command(name).__doc__).splitlines()[0]}" for name in COMMANDS]
    ending = "See spark-uplift COMMAND --help. Every option can also come from --config FILE.toml."
    return "\n".join(["usage: spark-uplift COMMAND [OPTIONS]", "", *lines, "", ending])


def _run(command: str, words: list[str], args: Namespace) -> tuple[str, dict[str, Any]]:
    """The status, and the command's result or its error."""
    try:
        try:
            read_arguments(command, words, args)
        finally:
            _begin_summary(command, args)
        stdout = sys.stderr if args.summary == "-" else sys.stdout
        with _interruptible(), _warnings_as_notes(args), redirect_stdout(stdout):
            result = load_command(command).run(args)
        if condition := result.get(
            "failed_condition"
        ):  # The work is done, and a scheduler asked to be told this.
            print(f"Failed: {condition}", file=sys.stderr)
        return "condition_met" if condition else "ok", {"result": result}
    except (Exception, KeyboardInterrupt) as error:
        if args.verbose:
            print(without_secrets(traceback.format_exc(), args), file=sys.stderr)
        status, sentence = _explain(error, args)
        sentence = without_secrets(sentence, args)
        print(f"Error: {sentence}", file=sys.stderr)
        return status, {"error": sentence}
    finally:
        stop_spark()


def _explain(error: BaseException, args: Namespace) -> tuple[str, str]:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "Interrupted."
    in_task = re.search(r"spark_uplift\.errors\.InputError: (.*)", str(error))  # A line of the JVM's trace.
    if in_task or isinstance(error, InputError):
        return "bad_input", for_the_shell(in_task[1] if in_task else str(error), args)
    if isinstance(error, SetupError):
        return "not_set_up", str(error)
    if isinstance(error, MemoryError):
        return "failed", "This machine ran out of memory. Use fewer rows or features, or a cluster."
    return "failed", f"{cause_of(error).rstrip('.')}. Add --verbose for the whole trace."


@contextmanager
def _interruptible() -> Iterator[None]:
    """A scheduler's SIGTERM unwinds the command as Ctrl-C does, so that it cleans up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _warnings_as_notes(args: Namespace) -> Iterator[None]:
    with warnings.catch_warnings():
        if not args.verbose:
            warnings.simplefilter("ignore")
            warnings.simplefilter("default", UserWarning)
            warnings.filterwarnings("ignore", module=r"pyspark\.(?!ml\.base)|pandas|numba")
            warnings.showwarning = lambda message, *_, **__: note(for_the_shell(str(message), args))
        yield


def _begin_summary(command: str, args: Namespace) -> None:
    """Whatever becomes of this run, an earlier one's success must not be taken for its own."""
    if args.summary and args.summary != "-":
        try:
            file = summary_file(args)
        except InputError:
            args.summary = None
            raise
        if file and file.exists() and not file.is_stream:
            try:
                _write_summary(args.summary, {"command": command, "status": "running", "exit_code": None})
            except OSError:
                os.unlink(file.place)
                raise


def _write_summary(path: str, summary: dict[str, Any]) -> None:
    # Python writes NaN and Infinity, which are not JSON. The second pass makes them null.
    plain = json.loads(json.dumps(summary, default=str), parse_constant=lambda _: None)
    text = json.dumps(plain, indent=2) + "\n"
    if path == "-":
        sys.stdout.write(text)
    else:
        Document(path, "summary").write(text)
