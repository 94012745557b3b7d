"""Whether the kernel's main shell runs a cell, as a subshell or a thread sees it."""

import asyncio
import functools
import threading

from IPython.core.getipython import get_ipython


def is_on_main_shell() -> bool:
    return threading.current_thread() is threading.main_thread()


class MainShell:
    def __init__(self) -> None:
        self._shell, self._lock = get_ipython(), threading.Lock()
        self.is_busy = False
        if self._shell:
            self._note(is_busy=True)  # This very cell.
            self._shell.events.register("pre_execute", lambda: self._note(is_busy=True))
            self._shell.events.register("post_execute", lambda: self._note(is_busy=False))

    def stay_busy(self) -> None:
        """For a handler of messages to call.

        After each message on a subshell, ipykernel says that the kernel is idle. While a cell runs, JupyterLab would
        show that, and a server that ends idle kernels would believe it.
        """
        if not is_on_main_shell():
            asyncio.get_running_loop().call_soon(self._say_busy)

    def _note(self, is_busy: bool) -> None:
        if is_on_main_shell():  # Requests on a subshell raise these events too.
            with self._lock:
                self.is_busy = is_busy

    def _say_busy(self) -> None:
        kernel = getattr(self._shell, "kernel", None)
        with self._lock:  # The cell's own "idle" must come after this.
            if kernel and self.is_busy:
                kernel.send_response(kernel.iopub_socket, "status", {"execution_state": "busy"})


@functools.cache
def main_shell() -> MainShell:
    """The first call must be made by a cell, or by code that a page has the kernel run."""
    return MainShell()
