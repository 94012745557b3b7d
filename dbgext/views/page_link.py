"""Sending to a page from any thread.

ipykernel hands a page's messages on a comm to the subshell in whose name that comm last sent. A plain thread sends in
the name of whichever request the kernel got last. If that came on a subshell that has since been deleted, the comm
hears nothing more ("Unknown subshell_id"); if it was a cell, the comm waits behind each running cell.
"""

import contextvars
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import comm
from comm.base_comm import BaseComm

from dbgext.views.main_shell import main_shell

Incoming = TypeVar("Incoming")
Returned = TypeVar("Returned")


class Origin:
    """The request that the kernel is handling now. ipykernel keeps that in context variables."""

    def __init__(self) -> None:
        self._context = contextvars.copy_context()

    def run(self, work: Callable[[], Returned]) -> Returned:
        return self._context.copy().run(work)  # Only one thread at a time can be in a context.


class PageLink(Generic[Incoming]):
    """A comm to the JupyterLab extension. It is silent until a page speaks, and then sends in that request's name.

    `opened` is a comm that the page has just opened. Without one, any page that knows `id` can join.
    """

    def __init__(self, on_message: Callable[[Incoming], None], opened: BaseComm | None = None) -> None:
        self._on_message, self._main_shell = on_message, main_shell()
        self._origin = Origin() if opened else None
        self._comm = opened or comm.create_comm(target_name="dbgext.view", primary=False)
        self.id = comm.get_comm_manager().register_comm(self._comm)
        # `on_msg` would raise IPython's `post_execute`, at which matplotlib closes a running cell's figure.
        self._comm.handle_msg = lambda msg: self._hear(msg["content"]["data"])  # type: ignore[method-assign]

    def send(self, message: Mapping[str, object]) -> None:
        if self._origin:
            self._origin.run(lambda: self._comm.send(dict(message)))

    def on_close(self, action: Callable[[], None]) -> None:
        """When a page closes it."""

        def handle(_message: object) -> None:
            self._main_shell.stay_busy()
            action()

        self._comm.on_close(handle)

    def close(self) -> None:
        (self._origin or Origin()).run(self._comm.close)

    def _hear(self, message: Incoming) -> None:
        self._origin = Origin()
        self._main_shell.stay_busy()
        self._on_message(message)
