"""The dashboard's widgets. They only show their traits and report what the user does."""

from collections.abc import Callable

import anywidget
import ipywidgets
import traitlets
from IPython.display import DisplayHandle, display

from dbgext.views.markup import asset
from dbgext.views.page_messages import BoardAction, Bundle


class Board(anywidget.AnyWidget):
    _esm = asset("dashboard.js")
    _css = asset("results.css") + asset("dashboard.css")

    # HTML, from templates that escape all that the job supplies.
    banner = traitlets.Unicode().tag(sync=True)
    ranks = traitlets.Unicode().tag(sync=True)
    progress = traitlets.Unicode().tag(sync=True)
    pane = traitlets.Unicode().tag(sync=True)
    detail = traitlets.Unicode().tag(sync=True)

    job = traitlets.Unicode().tag(sync=True)
    status = traitlets.Unicode().tag(sync=True)
    tab = traitlets.Unicode("stacks").tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)  # A rank, and perhaps a column of the heatmap.
    paused = traitlets.Bool().tag(sync=True)


class DashboardWidget(ipywidgets.VBox):  # type: ignore[misc]
    """The board, and under it the pdb widget while the console's tab is chosen."""

    def __init__(self, job: str, on_action: Callable[[BoardAction], None]) -> None:
        self.board, self.console_slot = Board(job=job), ipywidgets.VBox(layout={"display": "none"})
        super().__init__([self.board, self.console_slot])
        self.board.on_msg(lambda _widget, message, _buffers: on_action(message))
        self._on_action = on_action
        self._pins: list[Bundle] = []
        self._pin_output: DisplayHandle | None = None

    def pin(self, bundle: Bundle) -> None:
        """Widgets are not saved with a notebook, so pins go into an ordinary output under this one."""
        self._pins.append(bundle)
        if self._pin_output:
            self._pin_output.update({kind: "\n\n".join(pin[kind] for pin in self._pins) for kind in bundle}, raw=True)

    def close(self) -> None:
        if self.comm is not None:
            self._on_action({"action": "closed"})
            self.board.close()
        super().close()

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)
        self._pins, self._pin_output = [], display({}, raw=True, display_id=True)

    def __repr__(self) -> str:
        return f"The dashboard of {self.board.job}. It needs a running kernel; its Pin button leaves static output."
