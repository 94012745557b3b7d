"""pdb's commands, made safe for a job: none reads its stdin, swaps its stdout, restarts it or raises into it."""

import ast
import bdb
import builtins
import linecache
import os
import pdb
import pprint
import re
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any, Literal

from dbgext.agent import evaluate, frames, tensors, values, variables
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.code import CompleteReply, ConsoleView
from dbgext.protocol.places import Owner, owner_of

_SOURCE_REACH = 200
_FOR_GROUPS = "\n*** `diverge` and `focus` need a console on several ranks: pdb --ranks 0-3."
_STEPS = {"n", "next", "s", "step", "r", "return", "unt", "until"}


class CommandInterrupted(BaseException):
    """Raised in a command, and only there, to end it."""


class Commands(pdb.Pdb):
    curframe: FrameType
    curframe_locals: dict[str, Any]

    def __init__(self, write: Callable[[str], object]) -> None:
        # Pdb imports readline if it can, which would install a signal handler and change the environment.
        blocked = sys.modules.setdefault("readline", None) is None  # type: ignore[arg-type]
        try:
            out: Any = SimpleNamespace(write=write, flush=lambda: None)
            super().__init__(stdout=out, nosigint=True, readrc=False)
        finally:
            if blocked:
                del sys.modules["readline"]
        self.reset()
        self.thread_id = 0  # The thread on view.
        self.live_thread_id = 0  # The one that steps.
        self.is_stopped = False
        self.is_continuing = self.wants_to_quit = False
        self.group_stops = 0
        self._group_breaks: set[int] = set()
        self._displays: dict[FrameType, dict[str, str]] = {}

    def look_at(self, stack: frames.Stack, thread_id: int, index: int, is_silent: bool = False) -> None:
        self.stack, self.thread_id = stack, thread_id
        if thread_id == self.live_thread_id:
            self.botframe = stack[0][0]
        if is_silent:
            self.curindex, self.curframe, self.lineno = index, stack[index][0], None
            return
        self._select_frame(index)
        displays = self._displays.get(self.curframe, {})
        for expression, old in displays.items():
            if (new := self._display_text(expression)) != old:
                displays[expression] = new
                self.message(f"display {expression}: {new}  [old: {old}]")

    def run_line(self, line: str) -> bool:
        """Run one input, which may be a block. True if the rank is to move on."""
        self.curframe_locals = variables.read_locals(self.curframe)
        try:
            if "\n" in line.strip() or _is_assignment(line):  # pdb would take `n = 5` for `next`.
                self.default(line)
                return False
            self.cmdqueue = [line]
            while self.cmdqueue:
                if self._run_command(self.precmd(self.cmdqueue.pop(0)).strip() or self.lastcmd):
                    return True
        except DbgextError as error:
            self.error(str(error))
        except (Exception, SystemExit) as error:
            is_for_groups = line.strip().partition(" ")[0] in ("diverge", "focus")
            self.error(values.describe_error(error) + _FOR_GROUPS * is_for_groups)
        return False

    def _run_command(self, line: str) -> bool:
        if not line:
            return False
        word = line.split()[0]
        if word in _STEPS and self.thread_id in frames.crashed_stacks:
            raise DbgextError("This rank has raised, so it cannot step. `continue` or `quit` lets it exit.")
        if word in _STEPS and self.thread_id != self.live_thread_id:
            raise DbgextError("This thread can be inspected, but not stepped. `thread` lists the threads.")
        if word in ("j", "jump") and not self.is_stopped:
            raise DbgextError("Only a stopped rank can jump.")
        was_continuing, self.is_continuing = self.is_continuing, False
        moves_on = False
        try:
            moves_on = bool(self.onecmd(line))
        finally:
            self.is_continuing = self.is_continuing if moves_on else was_continuing
        return moves_on

    def forget_frames(self) -> None:
        self.forget()
        self.curframe_locals = {}

    def release(self) -> None:
        """Drop all frames, and with them the job's tensors."""
        self.forget_frames()
        self._displays.clear()
        self.botframe = self.stopframe = self.returnframe = None

    def view(self) -> ConsoleView:
        file, line = self.curframe.f_code.co_filename, self.stack[self.curindex][1]
        first = max(1, line - _SOURCE_REACH)
        lines = linecache.getlines(file, self.curframe.f_globals)[first - 1 : line + _SOURCE_REACH]
        return {
            "stack": [
                {
                    "function": code.co_name,
                    "file": code.co_filename,
                    "line": number,
                    "own": owner_of(code.co_filename) == Owner.USER,
                }
                for code, number in ((frame.f_code, number) for frame, number in self.stack)
            ],
            "selected": self.curindex,
            "source": {"file": file, "first": first, "current": line, "lines": [each.rstrip()[:500] for each in lines]},
            "breakpoints": sorted(self.get_file_breaks(file)),
            "locals": values.glance_at_variables(variables.read_locals(self.curframe)),
        }

    def completions(self, text: str) -> CompleteReply:
        """What may replace the name that `text` ends with, and where that name starts."""
        start = len(re.sub(r"[\w.]*$", "", text))
        *path, stem = text[start:].split(".")
        scope = {**vars(builtins), **self.curframe.f_globals, **variables.read_locals(self.curframe)}
        names = [*scope, *(name[3:] for name in self.get_names() if start == 0 and name.startswith("do_"))]
        if path:
            try:
                names = dir(eval(".".join(path), scope))
            except Exception:
                names = []
        matches = {name for name in names if name.startswith(stem) and (stem or not name.startswith("_"))}
        return {"start": len(text) - len(stem), "matches": sorted(matches)[:200]}

    def _select_frame(self, number: int) -> None:
        self.curindex, self.curframe, self.lineno = number, self.stack[number][0], None
        self.curframe_locals = variables.read_locals(self.curframe)
        self.print_stack_entry(self.stack[number])

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], lprefix: str = ": ") -> str:
        frame, line = frame_lineno
        file = self.canonic(frame.f_code.co_filename).removeprefix(self.canonic(os.curdir) + os.sep)
        text = f"{file}({line}){frame.f_code.co_name}()"
        if frame is self.curframe and "__return__" in self.curframe_locals:
            text += "->" + values.glance(self.curframe_locals["__return__"])
        source = linecache.getline(frame.f_code.co_filename, line, frame.f_globals).strip()
        return text + lprefix + source if source else text

    def lookupmodule(self, filename: str) -> str | None:
        """Also by the last part of the path of any loaded file, as `stacks` prints it."""
        loaded: list[object] = [frame.f_code.co_filename for frame, _ in reversed(self.stack)]
        loaded += [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)]
        matches = [file for file in loaded if isinstance(file, str) and file.endswith(os.sep + filename)]
        return min(matches, key=owner_of) if matches else super().lookupmodule(filename)

    def set_continue(self) -> None:
        # bdb would also switch tracing off, on whichever thread runs the command.
        self.is_continuing = True
        self.stopframe, self.returnframe, self.stoplineno = self.botframe, None, -1  # type: ignore[assignment,unused-ignore]

    def stop_here(self, frame: FrameType) -> bool:
        return not self.is_continuing and super().stop_here(frame)

    def _getval(self, arg: str) -> Any:
        return evaluate.run_in_frame(compile(arg.strip(), evaluate.FILE_NAME, "eval"), self.curframe)

    def _show(self, value: Any, form: Callable[[Any], str] = repr) -> str:
        if tensors.is_tensor(value) and value.device.type != "cpu" and not self.is_stopped:
            return f"{values.glance(value)}  # Its stream may be stuck. .cpu() reads it anyway."
        return values.cut(form(value))

    def default(self, line: str) -> None:
        value = evaluate.run_in_frame(evaluate.compile_input(line.removeprefix("!")), self.curframe)
        if value is not None:
            self.message(self._show(value))

    def do_p(self, arg: str) -> None:
        """p expression: print its value."""
        self.message(self._show(self._getval(arg)))

    def do_pp(self, arg: str) -> None:
        """pp expression: pretty-print its value."""
        self.message(self._show(self._getval(arg), pprint.pformat))

    def do_args(self, arg: str) -> None:
        """a(rgs): print the arguments of the current function."""
        code = self.curframe.f_code
        count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0b1100).bit_count()  # *args, **kwargs
        for name in code.co_varnames[:count]:
            self.message(f"{name} = {self._display_text(name)}")

    def _display_text(self, expression: str) -> str:
        try:
            return self._show(self._getval(expression))
        except Exception as error:
            return f"** raised {values.describe_error(error)} **"

    def do_display(self, arg: str) -> None:
        """display [expression]: show its value whenever it has changed at a stop in this frame."""
        # Compared as text: pdb compares values, which fails on tensors and misses changes in place.
        displays = self._displays.setdefault(self.curframe, {})
        if arg:
            displays[arg] = self._display_text(arg)
        for expression in [arg] if arg else displays:
            self.message(f"display {expression}: {displays[expression]}")

    def do_undisplay(self, arg: str) -> None:
        """undisplay [expression]: stop displaying it, or all of this frame's."""
        if not arg:
            self._displays.pop(self.curframe, None)
        elif self._displays.get(self.curframe, {}).pop(arg, None) is None:
            self.error(f"not displaying {arg}")

    def do_break(self, arg: str, temporary: Literal[0, 1] | bool = 0) -> None:
        """b(reak) [--group] [([file:]line | function) [, condition]]: set a breakpoint, or list them.

        It stops the rank that hits it. With --group, that stops all ranks of the console.
        """
        place, number = arg.removeprefix("--group").strip(), bdb.Breakpoint.next
        super().do_break(place, temporary)
        if arg.startswith("--group") and bdb.Breakpoint.next > number:
            self._group_breaks.add(number)
            self.message("It stops all ranks of the console.")

    def break_here(self, frame: FrameType) -> bool:
        is_hit = super().break_here(frame)
        self.group_stops += is_hit and vars(self).get("currentbp") in self._group_breaks
        return is_hit

    def do_clear(self, arg: str) -> None:
        """cl(ear) [file:line | number ...]: clear these breakpoints, or all."""
        file, _, line = arg.rpartition(":")
        if arg:
            super().do_clear(f"{self.lookupmodule(file) or file}:{line}" if file else arg)
        else:
            self.message(self.clear_all_breaks() or "Deleted all breakpoints")

    def do_frame(self, arg: str) -> None:
        """frame number: select a frame. The outermost is 0."""
        if not arg.isdecimal() or int(arg) >= len(self.stack):
            return self.default(f"frame {arg}") if "frame" in self.curframe_locals else self._no_such_frame()
        return self._select_frame(int(arg))

    def _no_such_frame(self) -> None:
        self.error(f"Give a frame from 0 to {len(self.stack) - 1}.")

    def do_thread(self, arg: str) -> None:
        """thread [name | number]: inspect another thread, or list them."""
        threads = [(ident, name) for ident, (name, _) in frames.job_threads().items()]
        for number, (ident, name) in enumerate(threads):
            if not arg:
                self.message(f"{'*' if ident == self.thread_id else ' '} {number} {name}")
            elif arg in (str(number), name):
                stack = frames.thread_stack(ident)
                return self.look_at(stack, ident, frames.own_index(stack))
        return self.error(f"No thread {arg!r}. `thread` lists them.") if arg else None

    def do_quit(self, arg: str) -> bool:
        """q(uit): clear the breakpoints, let the rank run on, and close the console."""
        self.wants_to_quit = True
        return True

    def _refuse(self, arg: str) -> None:
        """Not available in a live job."""
        self.error("That command is not available in a live job. Statements and blocks run as they are typed.")

    do_a, do_b, do_cl, do_threads = do_args, do_break, do_clear, do_thread
    do_q = do_exit = do_EOF = do_quit  # noqa: N815
    do_run = do_restart = do_debug = do_interact = do_commands = _refuse


def _is_assignment(line: str) -> bool:
    try:
        body = ast.parse(line.strip()).body
    except (SyntaxError, ValueError):
        return False
    return bool(body) and isinstance(body[0], (ast.Assign, ast.AugAssign))
