"""What a page sends to the kernel. The other ends are in `static/` and in the JupyterLab extension."""

from typing import TypeAlias, TypedDict

Bundle: TypeAlias = dict[str, str]  # An output, by MIME type.


class _Action(TypedDict):
    action: str


class ConsoleAction(_Action, total=False):
    line: str
    text: str
    rank: int


class BoardAction(_Action, total=False):
    tab: str
    rank: int
    column: str
    view: str
    bundle: Bundle


class FeedAction(TypedDict, total=False):
    visible: bool
    closed: bool
    end_demo: str


class ConsoleOpening(TypedDict):
    job: str
    rank: int
