"""The `watch` verb: in the foreground of a terminal, or in the background of a notebook."""

import contextlib
import threading

from dbgext.frontends.heartbeat import Heartbeat
from dbgext.frontends.verbs import Verbs
from dbgext.gathering.plan import Plan
from dbgext.gathering.watcher import Watcher
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import printable
from dbgext.results.events import Event, Events
from dbgext.views.common import aside_html
from dbgext.views.markup import styled, without_backticks
from dbgext.views.page_messages import Halt, WatchAction
from dbgext.views.surroundings import in_kernel

_KEPT_NOTICES = 50
_SLOW_STEP_S = 60.0  # The step that finds a hang also saves its snapshot.

_in_background: dict[str, "Watch"] = {}


def start(job: Verbs, plan: Plan) -> Events:
    if in_kernel():
        if job.name in _in_background:  # The cell is run again.
            stop(job.name)
        return Watch(job, plan)
    events = Events(job.name)

    def report(event: Event) -> None:
        events.add(event)
        print(event.as_text(), flush=True)

    report(Event("watching", job.name, f"Watching {job.name} until it ends, or until Ctrl-C."))
    with contextlib.suppress(KeyboardInterrupt):
        Watcher(job, plan, report).run()
    return events


def stop(name: str) -> None:
    if name not in _in_background:
        raise DbgextError(f"{name} is not watched from this notebook. In a terminal, Ctrl-C ends a watch.")
    _in_background[name].stop()


class Watch(Events):
    """A watcher on a thread. Its output is static, and is redrawn at each event. The extension shows it live."""

    def __init__(self, job: Verbs, plan: Plan) -> None:
        from IPython.display import display

        from dbgext.views.watch_view import WatchView

        super().__init__(job.name, is_active=True)
        self._watcher = Watcher(job, plan, self._report)
        self._lock = threading.Lock()
        self._view = WatchView(self._on_action, job=job.name)
        self._heartbeat = Heartbeat(self._view.show_beat, self._why_halted, _SLOW_STEP_S)
        self._output = display({}, raw=True, display_id=True)
        self._report(Event("watching", job.name, "Started."))
        _in_background[job.name] = self
        threading.Thread(target=self._run, name="dbgext-watch", daemon=True).start()

    def stop(self) -> None:
        self._watcher.stopping.set()
        with self._lock:
            was_active, self.is_active = self.is_active, False
        if was_active:
            del _in_background[self.job]
            self._report(Event("stopped", self.job, "No longer watching."))
            self._heartbeat.beat()

    def _run(self) -> None:
        with self._heartbeat.beating():
            try:
                self._watcher.run(self._on_step)
            finally:
                self.stop()

    def _on_step(self, took: float, rest: float) -> None:
        self._show_state()
        if not self._why_halted():
            self._heartbeat.renew(took, rest)
        self._heartbeat.beat()

    def _on_action(self, message: WatchAction) -> None:
        if message["action"] == "told":
            self._view.told = max(self._view.told, message["number"])
        self._heartbeat.beat()

    def _why_halted(self) -> Halt | None:
        if self._watcher.state == "ended":
            return Halt(reason="The job has ended.", is_last=not self.is_active)
        if not self.is_active:
            return Halt(reason="The watch has stopped.", remedy="rerun", is_last=True)
        if self._watcher.fault:
            return Halt(reason=f"The watcher failed: {self._watcher.fault}", remedy="rerun")
        return Halt(reason="The job cannot be reached.") if self._watcher.state == "lost" else None

    def _show_state(self) -> None:
        state = self._watcher.state
        self._view.outcome = self._watcher.outcome
        self._view.job_state = state if self.is_active or state == "ended" else ""

    def _report(self, event: Event) -> None:
        with self._lock:
            self.add(event)
            view, html = self._view, self.bare_html()
            text = printable(without_backticks(event.text))
            notice = {"number": len(self._events), "kind": event.kind, "text": text, "clock": event.clock}
            with view.hold_sync():
                view.html, view.notices = html, [*view.notices, notice][-_KEPT_NOTICES:]
                self._show_state()
            as_of = f"As of {event.clock}. Only the page that ran this cell gets later events."
            bundle = {"text/plain": f"{self!r}\n\n{self.log()}", "text/html": styled(html + aside_html(as_of))}
            # An extension of the first release reads the metadata, for its notification and the status bar.
            metadata = {"dbgext": {"kind": event.kind, "job": event.job, "text": text}}
            self._output.update(bundle | view.address, raw=True, metadata=metadata)

    def _ipython_display_(self) -> None:
        """The cell that started it already shows it, even if it assigned the result."""
