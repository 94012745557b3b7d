"""The `dbgext` command. `run` and `attach` need only the standard library, so the rest is imported late."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import io
import os
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from dbgext.gathering import plan
from dbgext.protocol.collector import without_collector
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.text import printable
from dbgext.protocol.version import __version__

if TYPE_CHECKING:
    from dbgext.frontends.verbs import Jobs

_INTERRUPTED = 130
_RUN_SUMMARY = "Run a job's command with every rank open to dbgext."
_ATTACH_SUMMARY = "Put sidecars beside ranks that already run on this host."


def main(arguments: list[str], load_jobs: Callable[[], Jobs]) -> int:
    try:
        if arguments[:1] == ["run"]:
            return _run(arguments[1:])
        if arguments[:1] == ["attach"]:
            return _attach(arguments[1:])
        if arguments == ["--version"]:
            print(f"dbgext {__version__}")
            return 0
        return _client(arguments, load_jobs)
    except DbgextError as error:
        print(f"dbgext: {printable(str(error))}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        print(f"dbgext: {Interruption()}", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # Into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the job's name; give the same on every host (default: from the script)")
    parser.add_argument("--bind", metavar="ADDRESS", help="where the sidecars listen (default: loopback on one host)")
    parser.add_argument("--read-only", action="store_true", help="refuse pdb, eval, compare and locals")
    parser.add_argument(
        "--numerics", action="store_true", help="check each step for NaN, drifting replicas and equal batches"
    )
    parser.add_argument(
        "--post-mortem", action="store_true", help="hold a rank that raises, or that --numerics catches, for a console"
    )
    parser.add_argument(
        "--hold",
        type=float,
        default=600,
        metavar="S",
        help="how long a breakpoint or --post-mortem waits for a console (default: 600)",
    )
    parser.add_argument(
        "--gpu-timing",
        action="store_true",
        help="have NCCL time its operations, so that a slow or stuck GPU can be named (sets TORCH_NCCL_ENABLE_TIMING)",
    )
    parser.add_argument("--watch", action="store_true", help="report each hang on stderr, and save a snapshot of it")
    parser.add_argument("--on-hang", metavar="COMMAND", help=f"with --watch: {plan.ON_HANG_HELP}")
    parser.add_argument("--output", metavar="FOLDER", help=f"with --watch: {plan.OUTPUT_HELP}")
    parser.add_argument("--after", type=float, metavar="S", help=f"with --watch: {plan.AFTER_HELP}")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as torchrun and its arguments"
    )


def _run(arguments: list[str]) -> int:
    from dbgext.launching import run

    parser = argparse.ArgumentParser(prog="dbgext run", description=_RUN_SUMMARY, allow_abbrev=False)
    _add_run_options(parser)
    given = parser.parse_args(arguments)
    if not (command := given.command[1:] if given.command[:1] == ["--"] else given.command):
        raise DbgextError("There is no command to run. Example: dbgext run -- torchrun --nproc-per-node 4 train.py")
    if not 0 < given.hold < 1e7:
        raise DbgextError("--hold takes a number of seconds above 0.")
    if not given.watch and (given.on_hang, given.output, given.after) != (None, None, None):
        raise DbgextError("--on-hang, --output and --after are for the watcher. Add --watch.")
    if given.after is not None and not 0 < given.after < 1e7:
        raise DbgextError("--after takes a number of seconds above 0.")
    environment = run.job_environment(
        given.name, given.bind, given.read_only, given.post_mortem, given.hold, given.gpu_timing, given.numerics
    )
    if given.watch:
        run.leave_watcher(plan.Plan(given.on_hang, given.output or ".", given.after).checked(), environment)
    run.run(command, environment)


def _add_attach_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the job's name; give the same on every host (default: from the script)")
    parser.add_argument("--bind", metavar="ADDRESS", help="where the sidecars listen (default: loopback on one host)")
    parser.add_argument(
        "pids", nargs="*", type=int, metavar="PID", help="the ranks (default: all of yours on this host)"
    )


def _attach(arguments: list[str]) -> int:
    from dbgext.launching.attach import attach

    parser = argparse.ArgumentParser(prog="dbgext attach", description=_ATTACH_SUMMARY, allow_abbrev=False)
    _add_attach_options(parser)
    given = parser.parse_args(arguments)
    print(attach(given.pids, given.name, given.bind))
    return 0


def build_parser(jobs: Jobs) -> argparse.ArgumentParser:
    from dbgext.frontends import commands

    parser = commands.Parser(prog="dbgext", description="Find the rank and line at fault in a distributed PyTorch job.")
    parser.add_argument("--version", action="version", version=f"dbgext {__version__}")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB")
    _add_run_options(verbs.add_parser("run", help=_RUN_SUMMARY, description=_RUN_SUMMARY))
    _add_attach_options(verbs.add_parser("attach", help=_ATTACH_SUMMARY, description=_ATTACH_SUMMARY))
    for name, function in commands.all_of(jobs).items():
        subparser = verbs.add_parser(name, help=commands.summary(function), description=commands.summary(function))
        commands.add_options(subparser, function, with_json=name != "demo")
    verbs.choices["demo"].add_argument("--keep", action="store_true", help="leave it running until Ctrl-C")
    return parser


@without_collector
def _load_libraries() -> None:
    try:
        for module in ("dbgext.results.verdict", "dbgext.sources.discovery"):
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DbgextError(
            f"Only `run` and `attach` work without {error.name}. For the other verbs, install dbgext without --no-deps."
        ) from None
    gc.freeze()  # Walking pandas' objects, now and at exit, is a tenth of a short command.


def _client(arguments: list[str], load_jobs: Callable[[], Jobs]) -> int:
    parser = build_parser(jobs := load_jobs())
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser)
    given = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Arrows and box drawing, on a terminal that has only ASCII.
    if given.verb is None:
        parser.print_help()
        return 0
    _load_libraries()
    return _run_verb(given, jobs)


def _run_verb(given: argparse.Namespace, jobs: Jobs) -> int:
    from dbgext.frontends import commands
    from dbgext.frontends.demo import Demo
    from dbgext.results.base import Result
    from dbgext.results.verdict import Verdict
    from dbgext.views import terminal

    if given.verb == "demo" and given.stop:
        raise DbgextError("A demo in a terminal ends with its command: press Ctrl-C there.")
    if given.verb == "demo":
        Demo(jobs.connect).tour(given.scenario, given.keep)
        return 0
    # With --json, stdout is for the result alone.
    with contextlib.redirect_stdout(sys.stderr if given.json and given.verb in ("watch", "dashboard") else sys.stdout):
        result = commands.call(commands.all_of(jobs)[given.verb], given, jobs)
    if not isinstance(result, Result):
        return 0
    if isinstance(result, Verdict):
        targets = {"--job": given.job, "--via": given.via}
        result.for_the_terminal("".join(f" {flag} {shlex.quote(text)}" for flag, text in targets.items() if text))
    if sys.stdout.isatty() and not given.json:
        terminal.show(result.__rich__())
    else:
        print(result.to_json() if given.json else result, flush=True)
    if result.is_interrupted:
        print("dbgext: Interrupted before it had its whole answer. This is what had come.", file=sys.stderr)
        return _INTERRUPTED
    return 0
