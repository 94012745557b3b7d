"""The dashboard's widgets. They only show their traits and report what the user does."""

from collections.abc import Callable

import ipywidgets
import traitlets
from IPython.display import DisplayHandle, display

from dbgext.views.console_widget import ConsoleView
from dbgext.views.live_view import LiveWidget, script, style
from dbgext.views.page_messages import BoardAction, Bundle


class Board(LiveWidget[BoardAction]):
    kind = "dashboard"
    _esm = script("dashboard.js")
    _css = style("results.css", "dashboard.css")

    # HTML, from templates that escape all that the job supplies.
    banner = traitlets.Unicode().tag(sync=True)
    ranks = traitlets.Unicode().tag(sync=True)
    progress = traitlets.Unicode().tag(sync=True)
    pane = traitlets.Unicode().tag(sync=True)
    detail = traitlets.Unicode().tag(sync=True)

    size = traitlets.Int().tag(sync=True)  # The number of ranks.
    status = traitlets.Unicode().tag(sync=True)
    tab = traitlets.Unicode("stacks").tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)  # A rank, and perhaps a column of the heatmap.
    paused = traitlets.Bool().tag(sync=True)
    console = traitlets.Unicode().tag(sync=True)  # The id of its console's view, once it has one.


class DashboardWidget(ipywidgets.VBox):  # type: ignore[misc]
    """The board, and under it the pdb widget while the console's tab is chosen."""

    def __init__(self, job: str, on_action: Callable[[BoardAction], None]) -> None:
        self.board, self._console_slot = Board(on_action, job=job), ipywidgets.VBox(layout={"display": "none"})
        super().__init__([self.board, self._console_slot])
        self.board.observe(lambda _: self._show_console_in_its_tab(), "tab")
        self._on_action = on_action
        self._pins: list[Bundle] = []
        self._pin_output: DisplayHandle | None = None

    def add_console(self, console: ConsoleView) -> None:
        self._console_slot.children, self.board.console = [console], console.link.id

    def _show_console_in_its_tab(self) -> None:
        self._console_slot.layout.display = None if self.board.tab == "console" else "none"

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
        display(self._repr_mimebundle_() | self.board.address, raw=True)
        self._pins, self._pin_output = [], display({}, raw=True, display_id=True)

    def __repr__(self) -> str:
        return f"The dashboard of {self.board.job}. It needs a running kernel; its Pin button leaves static output."
