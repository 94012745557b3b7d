"""The `%dist_` magics."""

import argparse
import re
import shlex
import sys
from collections.abc import Callable
from typing import Annotated, Any, cast

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand

from dbgext.frontends import commands
from dbgext.frontends.options import VIA, Option, seconds
from dbgext.frontends.registering import VERBS
from dbgext.frontends.verbs import Jobs, Verbs
from dbgext.launching.demo import NAME_PREFIX
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import printable

_LIVE_VIEWS = ("watch", "dashboard")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


class Magics:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._connected: Verbs | None = None

    def connect(
        self,
        target: Annotated[
            str | None,
            Option(
                "a job's name, or its log or other files (default: the only live job)", "TARGET", is_positional=True
            ),
        ] = None,
        timeout: Annotated[float, Option("seconds for each rank to answer (default: 10)", "S", seconds)] = 10.0,
        via: Annotated[str | None, VIA] = None,
    ) -> Verbs:
        """Choose the job that the other magics ask. With one live job, there is no need."""
        self._connected = self._jobs.connect(target, timeout, via=via)
        return self._connected

    def disconnect(self) -> None:
        self._connected = None

    def make(self, name: str, function: commands.Command) -> tuple[Callable[[str], object], argparse.ArgumentParser]:
        parser = commands.Parser(prog=f"%dist_{name}", description=commands.summary(function))
        commands.add_options(parser, function, with_json=name not in ("connect", "demo"))

        def magic(line: str) -> object:
            try:
                words = _split_expression(line, parser) if name in ("eval", "compare") else _split(line)
                return self._call(name, function, parser.parse_args(words))
            except DbgextError as error:
                raise UsageError(printable(str(error))) from None
            except SystemExit:  # After --help.
                return None

        magic.__doc__ = parser.format_help()
        # In code, `{x}` and `$x` are the rank's, not the notebook's.
        return no_var_expand(magic) if name in ("eval", "compare", "pdb") else magic, parser

    def _call(self, name: str, function: commands.Command, arguments: argparse.Namespace) -> object:
        from dbgext.results.base import Result

        result = commands.call(function, arguments, self._jobs, self._connected)
        if self._connected and self._hides_its_notice(name, arguments) and (notice := self._connected.notice_of_end()):
            print(printable(notice), file=sys.stderr)
        if name == "demo":
            was_on_demo = self._connected is not None and self._connected.name.startswith(NAME_PREFIX)
            self._connected = cast(Verbs | None, result) or (None if was_on_demo else self._connected)
        if isinstance(result, Result) and arguments.json:
            return print(result.to_json())
        return result

    def _hides_its_notice(self, name: str, arguments: argparse.Namespace) -> bool:
        """Whether it went to the connected job, and shows no result that could say that this has ended."""
        is_to_connected = name in VERBS and arguments.job is None and arguments.via is None
        return is_to_connected and (arguments.json or name in _LIVE_VIEWS)


_by_shell: dict[InteractiveShell, Magics] = {}


def register(shell: InteractiveShell, jobs: Jobs) -> None:
    """The Lab panel and `%load_ext` both call this, in any order or at once. They share the job that was chosen."""
    magics = _by_shell.setdefault(shell, Magics(jobs))
    for name, function in {"connect": magics.connect, **commands.all_of(jobs)}.items():
        magic, parser = magics.make(name, function)
        shell.register_magic_function(magic, "line", f"dist_{name}")
        shell.set_hook("complete_command", _completer(parser), re_key=rf"(.*=\s*)?%dist_{name}\s")


def forget_chosen_job(shell: InteractiveShell) -> None:
    _by_shell[shell].disconnect()


def _split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"(^|\s)#\s[^'\"]*$", "", line))
    except ValueError as error:
        raise DbgextError(f"Cannot read the options: {str(error).lower()}.") from None


def _split_expression(line: str, parser: argparse.ArgumentParser) -> list[str]:
    """Options may stand before or after the expression, which needs no quotes."""
    patterns = [
        re.escape(flag) + ("" if action.nargs == 0 else r"[= ]\s*(?:\"[^\"]*\"|'[^']*'|\S+)")
        for flag, action in parser._option_string_actions.items()
    ]
    option = f"(?:{'|'.join(patterns)})"
    match = re.fullmatch(rf"((?:{option}(?:\s+|$))*)(.*?)((?:\s+{option})*)", line.strip(), re.DOTALL)
    assert match
    expression = match[2][1:-1] if _QUOTED.fullmatch(match[2]) else match[2]
    return [*_split(match[1] + match[3]), *(["--", expression] if expression else [])]


def _completer(parser: argparse.ArgumentParser) -> Callable[[InteractiveShell, Any], list[str]]:
    def complete(_shell: InteractiveShell, event: Any) -> list[str]:
        previous = event.text_until_cursor.removesuffix(event.symbol).split()[-1]
        action = parser._option_string_actions.get(previous)
        if previous in ("--job", "%dist_connect") and not event.symbol.startswith("-"):
            return commands.job_names()
        if action and action.nargs != 0:
            return list(action.choices or [])
        positional = [choice for each in parser._actions if not each.option_strings for choice in each.choices or []]
        return [*parser._option_string_actions, *positional]

    return complete
