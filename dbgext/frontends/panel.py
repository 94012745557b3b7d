"""The kernel's end of the JupyterLab extension: comms for its side panel and its consoles."""

import threading
import time
from dataclasses import asdict

import comm
from comm.base_comm import BaseComm
from IPython.core.getipython import get_ipython

from dbgext.frontends import magics
from dbgext.frontends.evidence import Evidence
from dbgext.frontends.heartbeat import Heartbeat
from dbgext.frontends.notebook_console import NotebookConsole
from dbgext.frontends.page import PageLease
from dbgext.frontends.screen import rest_after
from dbgext.frontends.verbs import Jobs
from dbgext.launching import demo
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import one_line
from dbgext.views.main_shell import main_shell
from dbgext.views.markup import without_backticks
from dbgext.views.page_link import PageLink
from dbgext.views.page_messages import ConsoleOpening, FeedAction

VERSION = 1  # Of the messages. The extension and the kernel may be installed apart.
_INTERVAL_S = 2.0
_ROUTINE_S = {True: 15.0, False: 60.0}  # By whether the panel is visible.
_TIMEOUT_S = 5.0
_PING_S = 8.0
_MOST_JOBS = 8
_MOST_ROWS = 32


def register(jobs: Jobs) -> None:
    shell = get_ipython()
    main_shell()
    if shell and not shell.find_line_magic("dist_diagnose"):
        magics.register(shell, jobs)
    comm.get_comm_manager().register_target("dbgext.jobs", lambda link, _: _JobFeed(jobs, link).start())
    comm.get_comm_manager().register_target(
        "dbgext.console", lambda link, opening: _open_console(jobs, link, opening["content"]["data"])
    )


class _JobFeed:
    """Pushes from a thread, so the panel stays live while a cell runs."""

    def __init__(self, jobs: Jobs, opened: BaseComm) -> None:
        self._jobs = jobs
        self._is_visible, self._is_closed = True, False
        self._followed: dict[str, Evidence] = {}
        self._wake = threading.Event()
        self._link = link = PageLink(self._on_message, opened)
        self._lease = PageLease(lambda: link.send({"ping": True}), _PING_S)
        # To an extension of the first release, anything but a ping is a listing.
        self._heartbeat = Heartbeat(lambda beat: link.send({"ping": True, "beat": beat}), lambda: None, _TIMEOUT_S)
        link.on_close(lambda: self._on_message({"closed": True}))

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
        with self._heartbeat.beating():
            while not self._is_closed and self._lease.holds():
                self._wake.clear()
                self._wake.wait(self._refresh())
        self._link.close()

    def _refresh(self) -> float:
        """Returns the seconds until the next."""
        began = time.monotonic()
        try:
            listing = self._listing()
        except Exception as error:  # On this thread, nobody would see it otherwise.
            listing = {"jobs": [], "more": 0, "problem": one_line(str(error), 400)}
        took = time.monotonic() - began
        rest = rest_after(took, _INTERVAL_S)
        if "problem" not in listing:
            self._heartbeat.renew(took, rest)
        self._link.send({"version": VERSION, **listing})
        self._heartbeat.beat()
        return rest

    def _listing(self) -> dict[str, object]:
        """The live jobs, and those that ended while the panel followed them."""
        listed = self._jobs.jobs(ended=True).df
        listed = listed[(listed["state"] == "live") | listed["name"].isin(self._followed)]
        records = listed.sort_values("state", key=lambda state: state != "live", kind="stable").to_dict("records")
        names = [record["name"] for record in records[:_MOST_JOBS]]
        self._followed = {name: self._followed.get(name) or self._follow(name) for name in names}
        jobs = [self._describe(record["name"], record["world_size"]) for record in records[:_MOST_JOBS]]
        return {"jobs": jobs, "more": int((listed["state"].iloc[_MOST_JOBS:] == "live").sum())}

    def _follow(self, name: str) -> Evidence:
        return Evidence(self._jobs.connect(name, _TIMEOUT_S), None, _ROUTINE_S[True])

    def _describe(self, name: str, world_size: int) -> dict[str, object]:
        evidence = self._followed[name]
        monitor = evidence.monitor
        monitor.routine = _ROUTINE_S[self._is_visible]
        evidence.poll()
        if self._is_visible and evidence.is_live:
            evidence.ask_ranks()
        hosts = evidence.hosts(_MOST_ROWS) if self._is_visible else []
        return {
            "name": name,
            "size": world_size,
            "state": monitor.state,
            "outcome": monitor.outcome,
            "paused": evidence.is_live and bool(monitor.paused),
            "restarts": monitor.restarts,
            "demo": demo.is_demo(name),
            "summary": one_line(without_backticks(monitor.summary), 600),
            "last_seen": one_line(without_backticks(evidence.last_seen), 600),
            "hosts": list(map(asdict, hosts)),
        }


def _open_console(jobs: Jobs, opened: BaseComm, wanted: ConsoleOpening) -> None:
    try:
        job = jobs.connect(wanted["job"])
        console = NotebookConsole(job.name, job.console, wanted["rank"], tab=opened)
    except DbgextError as error:
        opened.send({"state": {"mode": "closed", "warning": one_line(str(error), 600)}})
        opened.close()
        return
    console.widget.link.on_close(console.close)
