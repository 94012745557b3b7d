"""The `watch` verb: in the foreground of a terminal, or in the background of a notebook."""

import contextlib
import threading

from dbgext.frontends.verbs import Verbs
from dbgext.gathering.plan import Plan
from dbgext.gathering.watcher import Watcher
from dbgext.protocol.errors import DbgextError
from dbgext.results.events import Event, Events
from dbgext.views.surroundings import in_kernel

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
    """A watcher on a thread. Its output is static, and is redrawn at each event."""

    def __init__(self, job: Verbs, plan: Plan) -> None:
        from IPython.display import display

        super().__init__(job.name, is_active=True)
        self._watcher = Watcher(job, plan, self._report)
        self._lock = threading.Lock()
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

    def _run(self) -> None:
        try:
            self._watcher.run()
        finally:
            self.stop()

    def _report(self, event: Event) -> None:
        with self._lock:
            self.add(event)
            # The JupyterLab extension reads the metadata, for its notification and the status bar.
            notice = {"kind": event.kind, "job": event.job, "text": event.text}
            bundle = {"text/plain": f"{self!r}\n\n{self.log()}", "text/html": self._repr_html_()}
            self._output.update(bundle, raw=True, metadata={"dbgext": notice})

    def _ipython_display_(self) -> None:
        """The cell that started it already shows it, even if it assigned the result."""
