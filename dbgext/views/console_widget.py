"""The pdb widget. It only shows its traits and reports what the user does."""

import traitlets

from dbgext.views.live_view import LiveView, LiveWidget, script, style
from dbgext.views.page_messages import ConsoleAction


class ConsoleView(LiveView[ConsoleAction]):
    """What console.js shows. A dockable tab needs only this."""

    kind = "console"
    _css = style("console.css")

    rank = traitlets.Int().tag(sync=True)
    ranks = traitlets.Unicode().tag(sync=True)  # Like 0-3. `rank` is the first of them.
    prompt = traitlets.Unicode("(Pdb)").tag(sync=True)
    can_interrupt = traitlets.Bool().tag(sync=True)
    world_size = traitlets.Int().tag(sync=True)
    transcript = traitlets.Unicode().tag(sync=True)
    history = traitlets.List(traitlets.Unicode()).tag(sync=True)
    queued = traitlets.List(traitlets.Unicode()).tag(sync=True)  # Commands that wait for the prompt.
    mode = traitlets.Unicode("breaking").tag(sync=True)
    ready = traitlets.Bool().tag(sync=True)
    warning = traitlets.Unicode().tag(sync=True)
    view = traitlets.Dict().tag(sync=True)


class ConsoleWidget(ConsoleView, LiveWidget[ConsoleAction]):
    _esm = script("console.js")

    def __repr__(self) -> str:
        who = f"rank {self.rank}" if self.ranks in ("", str(self.rank)) else f"ranks {self.ranks}"
        return f"pdb console on {who}. It needs a running kernel; `%dist_pdb -c COMMAND` gives static output."
