"""Argument parsers, made from the verbs' own signatures, for the magics and the command line alike."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from dbgext.frontends.demo import Demo
from dbgext.frontends.options import VIA, Option
from dbgext.frontends.registering import VERBS
from dbgext.frontends.verbs import Jobs, Verbs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import state_folder

Command = Callable[..., object]


def all_of(jobs: Jobs) -> dict[str, Command]:
    return {"jobs": jobs.jobs, **VERBS, "demo": Demo(jobs.connect).start}


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise DbgextError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def summary(function: Command) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def options_of(function: Command) -> dict[str, Option]:
    hints = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def add_options(parser: argparse.ArgumentParser, function: Command, with_json: bool) -> None:
    parameters = inspect.signature(function).parameters
    for name, option in options_of(function).items():
        default = parameters[name].default
        settings: dict[str, Any] = {"help": option.help, "default": default}
        if default is not False:
            settings |= {"metavar": option.metavar, "type": option.parse, "choices": option.choices}
        if option.is_positional:
            count = "*" if option.repeats else None if default is inspect.Parameter.empty else "?"
            settings["nargs"] = count
            parser.add_argument(name, **settings)
        else:
            action = "store_true" if default is False else "append" if option.repeats else "store"
            parser.add_argument(*option.flags or [f"--{name.replace('_', '-')}"], dest=name, action=action, **settings)
    if function in VERBS.values():
        target = parser.add_argument(
            "--job",
            metavar="TARGET",
            help="a job's name, HOST:PORT, a host list or a URL; "
            "or a log (- for stdin), dump, trace, snapshot, folder, glob or archive",
        )
        target.completer = lambda **_: job_names()  # type: ignore[attr-defined]
        parser.add_argument("--via", metavar=VIA.metavar, help=VIA.help)
    if with_json:
        parser.add_argument("--json", action="store_true", help="print rows and failures as JSON")


def call(function: Command, arguments: argparse.Namespace, jobs: Jobs, connected: Verbs | None = None) -> object:
    from dbgext.sources.discovery import NoLiveJobError

    values = {name: getattr(arguments, name) for name in options_of(function)}
    if function not in VERBS.values():
        return function(**values)
    is_connected = connected and arguments.job is None and arguments.via is None
    timeout = values.get("timeout") or 10.0
    positional = [values.pop(name) for name, option in options_of(function).items() if option.is_positional]
    try:
        job = connected if is_connected else jobs.connect(arguments.job, timeout, via=arguments.via)
    except NoLiveJobError as error:
        # Only `diagnose`: scripts wait for a job to start by trying the other verbs again.
        if function is not VERBS["diagnose"] or not error.last:
            raise
        verdict = jobs.connect(error.last, timeout).diagnose(**values)
        verdict.name_the_last_job(error.last)
        return verdict
    return function(job, *positional, **values)


def job_names() -> list[str]:
    registry = Registry(state_folder())
    return [name for name in registry.names() if any(process.may_be_alive() for process in registry.processes(name))]
