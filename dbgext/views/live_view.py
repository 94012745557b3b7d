"""What the dashboard, the pdb console and the watch share: traits that pages show, and actions that come back.

A widget cannot be restored while a cell runs, and leaves nothing once its kernel has gone. So each output also names
its view under `VIEW_TYPE`, which the JupyterLab extension prefers: it draws the same traits over a link of its own.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar, Generic, TypeVar

import anywidget
import traitlets
from comm.base_comm import BaseComm

from dbgext.views.markup import asset
from dbgext.views.page_link import Origin, PageLink
from dbgext.views.page_messages import Action, Beat

VIEW_TYPE = "application/vnd.dbgext.view.v1+json"
_IMPORT_OF_FRESHNESS = 'import { showFreshness } from "./freshness.js";'

Asked = TypeVar("Asked", bound=Action)


def script(name: str) -> str:
    """anywidget takes one module, which can import no other."""
    return asset(name).replace(_IMPORT_OF_FRESHNESS, asset("freshness.js"))


def style(*names: str) -> str:
    return "".join(asset(name) for name in (*names, "freshness.css"))


class LiveView(traitlets.HasTraits, Generic[Asked]):
    """Its synced traits are all that a page shows, and so all that a reloaded page needs."""

    kind: ClassVar[str]
    _css: ClassVar[str]

    job = traitlets.Unicode().tag(sync=True)
    job_state = traitlets.Unicode().tag(sync=True)  # For the status bar.
    outcome = traitlets.Dict().tag(sync=True)  # Once the job has ended: the `state` and `summary` of its verdict.
    beat = traitlets.Dict().tag(sync=True)

    def __init__(self, on_action: Callable[[Asked], None], opened: BaseComm | None = None, **traits: object) -> None:
        super().__init__(**traits)
        self._on_action = on_action
        self._sending, self._holds = threading.RLock(), 0
        self._sent: dict[str, object] = {}
        self.link: PageLink[Asked] = PageLink(self._hear, opened)
        self.is_closed = False
        self.observe(lambda _: self._send_changes())

    @property
    def address(self) -> dict[str, object]:
        """The part of an output by which the extension finds this view."""
        return {VIEW_TYPE: {"id": self.link.id, "kind": self.kind}}

    def show_beat(self, beat: Beat) -> None:
        self.beat = dict(beat)

    def send(self, content: Mapping[str, object], buffers: list[bytes] | None = None) -> None:
        self.link.send({"message": content})

    @contextlib.contextmanager
    def hold_sync(self) -> Iterator[None]:
        """Changes within it reach the page together."""
        with self._sending:
            self._holds += 1
            try:
                yield
            finally:
                self._holds -= 1
                self._send_changes()

    def close(self) -> None:
        self.is_closed = True
        self.link.close()

    def _hear(self, message: Asked) -> None:
        if message["action"] == "join":
            with self._sending:
                # The last beat may be old. The answer to this action brings a new one.
                self.link.send({"state": self._shown() | {"beat": {}, "kind": self.kind, "style": self._css}})
        self._on_action(message)

    def _shown(self) -> dict[str, object]:
        names = set(self.class_trait_names(sync=True)) - set(anywidget.AnyWidget.class_trait_names())
        return {name: getattr(self, name) for name in names}

    def _send_changes(self) -> None:
        with self._sending:
            if self._holds or self.is_closed:
                return
            shown = self._shown()
            if changed := {name: value for name, value in shown.items() if self._sent.get(name, ()) != value}:
                self._sent = shown
                self.link.send({"state": changed})


class LiveWidget(LiveView[Asked], anywidget.AnyWidget):
    """A view that is also a widget, for a page without the extension."""

    def __init__(self, on_action: Callable[[Asked], None], **traits: object) -> None:
        self._origin = Origin()
        super().__init__(on_action, None, **traits)
        self.on_msg(lambda _widget, message, _buffers: on_action(message))

    def send(self, content: Mapping[str, object], buffers: list[bytes] | None = None) -> None:
        super().send(content)
        self._origin.run(functools.partial(anywidget.AnyWidget.send, self, content, buffers))

    def send_state(self, key: str | Iterable[str] | None = None) -> None:
        self._origin.run(functools.partial(super().send_state, key))

    @contextlib.contextmanager
    def hold_sync(self) -> Iterator[None]:
        with super().hold_sync(), anywidget.AnyWidget.hold_sync(self):
            yield

    def close(self) -> None:
        if self.comm is not None:
            super().close()
            anywidget.AnyWidget.close(self)

    def _repr_mimebundle_(self, **options: dict[str, object]) -> tuple[dict[str, object], dict[str, object]]:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return data | self.address, metadata
