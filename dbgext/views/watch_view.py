"""A notebook's watch, as the JupyterLab extension shows it. Elsewhere its output is static."""

import traitlets

from dbgext.views.live_view import LiveView, style
from dbgext.views.page_messages import WatchAction


class WatchView(LiveView[WatchAction]):
    kind = "watch"
    _css = style("results.css")

    html = traitlets.Unicode().tag(sync=True)  # From templates that escape all that the job supplies.
    notices = traitlets.List(traitlets.Dict()).tag(sync=True)  # The latest events, numbered from 1.
    told = traitlets.Int().tag(sync=True)  # The number of the last one that reached a page.
