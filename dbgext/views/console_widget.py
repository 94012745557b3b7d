"""The pdb widget. It only shows its traits and reports what the user does."""

from collections.abc import Callable

import anywidget
import traitlets

from dbgext.views.markup import asset
from dbgext.views.page_messages import ConsoleAction


class ConsoleTraits(traitlets.HasTraits):
    """All that console.js shows, and so all that a reloaded page needs."""

    rank = traitlets.Int().tag(sync=True)
    world_size = traitlets.Int().tag(sync=True)
    transcript = traitlets.Unicode().tag(sync=True)
    history = traitlets.List(traitlets.Unicode()).tag(sync=True)
    queued = traitlets.List(traitlets.Unicode()).tag(sync=True)  # Commands that wait for the prompt.
    mode = traitlets.Unicode("breaking").tag(sync=True)
    ready = traitlets.Bool().tag(sync=True)
    warning = traitlets.Unicode().tag(sync=True)
    view = traitlets.Dict().tag(sync=True)


class ConsoleWidget(anywidget.AnyWidget, ConsoleTraits):
    _esm = asset("console.js")
    _css = asset("console.css")

    def __init__(self, on_action: Callable[[ConsoleAction], None], **traits: object) -> None:
        super().__init__(**traits)
        self.on_msg(lambda _widget, message, _buffers: on_action(message))

    def __repr__(self) -> str:
        return (
            f"pdb console on rank {self.rank}. It needs a running kernel; `%dist_pdb -c COMMAND` gives static output."
        )
