"""The button that opens a trace in Perfetto. The trace goes through the page, so the kernel may be remote."""

from collections.abc import Callable

import anywidget
import traitlets

from dbgext.protocol.errors import DbgextError
from dbgext.views.markup import asset

_PIECE_BYTES = 2 << 20  # Proxies limit the size of a message.


class PerfettoButton(anywidget.AnyWidget):
    _esm = asset("perfetto.js")

    address = traitlets.Unicode().tag(sync=True)
    title = traitlets.Unicode().tag(sync=True)

    def __init__(self, make_trace: Callable[[], bytes], address: str, title: str) -> None:
        super().__init__(address=address, title=title)
        self._make_trace = make_trace
        self.on_msg(lambda _widget, message, _buffers: self._hand_over(message["request"]))

    def _hand_over(self, request: str) -> None:
        try:
            trace = self._make_trace()
        except DbgextError as error:
            self.send({"request": request, "error": str(error)})
            return
        for start in range(0, len(trace), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            self.send({"request": request, "is_last": end >= len(trace)}, [trace[start:end]])

    def __repr__(self) -> str:
        return "The Perfetto button needs a running kernel. `--output FILE` saves the trace for Perfetto to open."
