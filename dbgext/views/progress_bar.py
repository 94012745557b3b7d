"""Progress of a long request: nothing for a quick one, and nothing left behind."""

import contextlib
import threading
import time
from collections.abc import Iterator

from dbgext.protocol.fanout import Progress
from dbgext.views.surroundings import in_kernel

_QUIET_S = 0.7
_REFRESH_S = 0.2
is_redrawn = threading.Event()  # Set while a dashboard has the whole screen.
_HINT = "Interrupt to see what has come."


@contextlib.contextmanager
def showing_progress(noun: str, hint: str = _HINT) -> Iterator[Progress]:
    due = time.monotonic() + _QUIET_S
    show: Progress | None = None

    with contextlib.ExitStack() as shown:

        def progress(done: int, total: int) -> None:
            nonlocal due, show
            # A background thread's progress would land in whichever cell runs.
            if time.monotonic() >= due and not threading.current_thread().name.startswith("dbgext-"):
                due = time.monotonic() + _REFRESH_S
                show = show or shown.enter_context((_in_cell if in_kernel() else _in_terminal)(f"{noun}… {hint}"))
                show(done, total)

        yield progress


@contextlib.contextmanager
def _in_cell(words: str) -> Iterator[Progress]:
    from IPython.display import display

    handle = display({}, raw=True, display_id=True)
    try:
        yield lambda done, total: handle.update({"text/plain": f"{done:,} of {total:,} {words}"}, raw=True)
    finally:
        handle.update({}, raw=True)


@contextlib.contextmanager
def _in_terminal(words: str) -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, force_jupyter=False)
    bar = progress.Progress(
        progress.BarColumn(bar_width=20),
        progress.TextColumn(f"{{task.completed:,}} of {{task.total:,}} {words}"),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_interactive or is_redrawn.is_set(),
    )
    task = bar.add_task(words, total=0)
    with contextlib.nullcontext() if bar.disable else bar:
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
