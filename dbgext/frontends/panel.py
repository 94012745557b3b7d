"""The kernel's end of the JupyterLab extension: comms for its side panel and its consoles."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict

import comm
from comm.base_comm import BaseComm
from IPython.core.getipython import get_ipython

from dbgext.frontends import magics
from dbgext.frontends.notebook_console import NotebookConsole
from dbgext.frontends.page import PageLease
from dbgext.frontends.screen import PATIENCE_S, rest_after
from dbgext.frontends.verbs import Jobs, Verbs
from dbgext.gathering.monitor import Monitor
from dbgext.launching import demo
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import one_line
from dbgext.views.console_widget import ConsoleTraits
from dbgext.views.page_messages import ConsoleOpening, FeedAction
from dbgext.views.roster import roster

VERSION = 1  # Of the messages. The extension and the kernel may be installed apart.
_INTERVAL_S = 2.0
_ROUTINE_S = {True: 15.0, False: 60.0}  # By whether the panel is visible.
_TIMEOUT_S = 5.0
_PING_S = 8.0
_MOST_JOBS = 8
_MOST_ROWS = 32


def register(jobs: Jobs) -> None:
    shell = get_ipython()
    if shell and not shell.find_line_magic("dist_diagnose"):
        magics.register(shell, jobs)
    comm.get_comm_manager().register_target("dbgext.jobs", lambda link, _: _JobFeed(jobs, link).start())
    comm.get_comm_manager().register_target(
        "dbgext.console", lambda link, opening: _open_console(jobs, link, opening["content"]["data"])
    )


class _JobFeed:
    """Pushes from a thread, so the panel stays live while a cell runs."""

    def __init__(self, jobs: Jobs, link: BaseComm) -> None:
        self._jobs = jobs
        self._link, self._is_visible, self._is_closed = link, True, False
        self._followed: dict[str, tuple[Verbs, Monitor]] = {}
        self._wake = threading.Event()
        self._lease = PageLease(lambda: link.send({"ping": True}), _PING_S)
        link.on_msg(lambda message: self._on_message(message["content"]["data"]))
        link.on_close(lambda _: self._on_message({"closed": True}))

    def start(self) -> None:
        threading.Thread(target=self._feed, name="dbgext-panel", daemon=True).start()

    def _on_message(self, message: FeedAction) -> None:
        self._lease.renew()
        self._is_closed |= "closed" in message
        self._is_visible = message.get("visible", self._is_visible)
        if "end_demo" in message:
            demo.end(message["end_demo"])
        if message:
            self._wake.set()

    def _feed(self) -> None:
        while not self._is_closed and self._lease.holds():
            began = time.monotonic()
            self._wake.clear()
            try:
                self._link.send({"version": VERSION, **self._listing()})
            except Exception as error:  # On this thread, nobody would see it otherwise.
                self._link.send({"version": VERSION, "jobs": [], "more": 0, "problem": one_line(str(error), 400)})
            self._wake.wait(rest_after(began, _INTERVAL_S))
        self._link.close()

    def _listing(self) -> dict[str, object]:
        """The live jobs, and those that ended while the panel followed them."""
        listed = self._jobs.jobs(ended=True).df
        listed = listed[(listed["state"] == "live") | listed["name"].isin(self._followed)]
        records = listed.sort_values("state", key=lambda state: state != "live", kind="stable").to_dict("records")
        names = [record["name"] for record in records[:_MOST_JOBS]]
        self._followed = {name: self._followed.get(name) or _follow(self._jobs, name) for name in names}
        jobs = [self._describe(record["name"], record["world_size"]) for record in records[:_MOST_JOBS]]
        return {"jobs": jobs, "more": int((listed["state"].iloc[_MOST_JOBS:] == "live").sum())}

    def _describe(self, name: str, world_size: int) -> dict[str, object]:
        job, monitor = self._followed[name]
        monitor.routine = _ROUTINE_S[self._is_visible]
        monitor.poll()
        hosts = []
        with contextlib.suppress(DbgextError):
            if self._is_visible and monitor.phase == "live" and monitor.verdict:
                hosts = roster(job.ranks(timeout=monitor.timeout).df, monitor.verdict.judgement, _MOST_ROWS)
        described: dict[str, object] = {
            "name": name,
            "size": world_size,
            "state": monitor.state,
            "restarts": monitor.restarts,
            "demo": demo.is_demo(name),
        }
        return described | {"summary": one_line(monitor.summary, 600), "hosts": list(map(asdict, hosts))}


def _follow(jobs: Jobs, name: str) -> tuple[Verbs, Monitor]:
    job = jobs.connect(name, _TIMEOUT_S)
    monitor = job.monitor(None, PATIENCE_S, _ROUTINE_S[True])
    monitor.look_in(0)
    return job, monitor


class _TabView(ConsoleTraits):
    """Stands in for the pdb widget, with a dockable tab at the other end of the comm."""

    def __init__(self, link: BaseComm, **traits: object) -> None:
        super().__init__(**traits)
        self.comm, self._sent = link, dict[str, object]()

    def send(self, message: dict[str, object]) -> None:
        self.comm.send({"message": message})

    @contextlib.contextmanager
    def hold_sync(self) -> Iterator[None]:
        yield
        state = {name: getattr(self, name) for name in self.trait_names(sync=True)}
        if changed := {name: value for name, value in state.items() if self._sent.get(name, ()) != value}:
            self._sent = state
            self.comm.send({"state": changed})


def _open_console(jobs: Jobs, link: BaseComm, wanted: ConsoleOpening) -> None:
    try:
        job = jobs.connect(wanted["job"])
        console = NotebookConsole(job.name, job.console, wanted["rank"], lambda _, **traits: _TabView(link, **traits))
    except DbgextError as error:
        link.send({"state": {"mode": "closed", "warning": one_line(str(error), 600)}})
        link.close()
        return
    link.on_msg(lambda message: console.on_action(message["content"]["data"]))
    link.on_close(lambda _: console.close())
