"""What a page and the kernel tell each other. The other ends are in `static/` and in the JupyterLab extension."""

from typing import Literal, TypeAlias, TypedDict

Bundle: TypeAlias = dict[str, str]  # An output, by MIME type.


class Action(TypedDict):
    action: str


class ConsoleAction(Action, total=False):
    line: str
    text: str
    rank: int
    ranks: str


class BoardAction(Action, total=False):
    tab: str
    rank: int
    column: str
    view: str
    bundle: Bundle


class WatchAction(Action, total=False):
    number: int


class FeedAction(TypedDict, total=False):
    visible: bool
    closed: bool
    end_demo: str


class ConsoleOpening(TypedDict):
    job: str
    rank: int


class _Reason(TypedDict):
    reason: str


class Halt(_Reason, total=False):
    """Why a view's data is not being renewed."""

    remedy: Literal["reconnect", "rerun"]
    is_last: bool  # No beat follows, so silence is no news.


class Beat(TypedDict):
    number: int  # So that each differs from the one before.
    has_data: bool
    age: float  # Of the data, in seconds; before there is any, of the view.
    overdue_at: float  # The age at which a refresh must be stuck.
    halt: Halt | None
