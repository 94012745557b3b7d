"""What a watcher is to do. `dbgext run` checks it before the job starts, so it needs only the standard library."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from dbgext.protocol.errors import DbgextError

ON_HANG_HELP = "a shell command to run at each hang, with the verdict as JSON on its stdin"
OUTPUT_HELP = "where the snapshots go (default: the working folder)"
AFTER_HELP = "the shortest stall to report (default: 4, or 30 while the job has no history)"


@dataclass(frozen=True)
class Plan:
    on_hang: str | None = None
    folder: str = "."
    after: float | None = None
    timeout: float | None = None

    def checked(self) -> "Plan":
        """Fail now, and not in the night."""
        folder = Path(self.folder).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise DbgextError(
                f"Cannot keep snapshots in {folder}: {error.strerror}. Choose another folder with --output."
            ) from None
        return replace(self, folder=str(folder))


@dataclass(frozen=True)
class Assignment:
    """What `dbgext run --watch` tells the process that it leaves behind."""

    launch: str
    name: str | None
    plan: Plan
    pid: int  # Of the job's command.
    start_ticks: int | None
    folder: str
