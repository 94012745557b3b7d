"""A connection stays with its job. Once that has ended, the user most likely means one that has started since."""

from dataclasses import dataclass

from dbgext.sources.base import Source
from dbgext.sources.discovery import list_jobs
from dbgext.sources.live import LiveSource

_MOST_NAMED = 4


@dataclass(frozen=True)
class Succession:
    ended: str
    live: list[str]  # The newest first.

    @property
    def names(self) -> str:
        more = f" and {len(self.live) - _MOST_NAMED} more" if len(self.live) > _MOST_NAMED else ""
        are = "is" if len(self.live) == 1 else "are"
        return f"The job {self.ended} has ended, and {', '.join(self.live[:_MOST_NAMED])}{more} {are} live."

    @property
    def notice(self) -> str:
        new = self.live[0]
        return f'{self.names} Switch with `%dist_connect {new}`, `--job {new}` or `dbgext.connect("{new}")`.'


def succession_of(source: Source) -> Succession | None:
    """None unless the source is a job that has ended, and another is live."""
    if not (isinstance(source, LiveSource) and source.has_ended()):
        return None
    others = [listing.name for listing in list_jobs() if listing.state == "live" and listing.name != source.name]
    return Succession(source.name, others) if others else None
