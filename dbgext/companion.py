"""The entry point of the clients that run beside a job: the watcher, and the one that tells of a failure."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from dbgext.frontends import companion

if TYPE_CHECKING:
    from dbgext.job import Job


def main() -> None:
    if sys.argv[1:2] == ["--obituary"]:
        from dbgext.frontends import obituary
        from dbgext.job import Job

        obituary.main(sys.argv[2], lambda source: Job(source, timeout=3.0))
    else:
        companion.main(_connect)


def _connect(name: str) -> Job:
    """Late, since pandas would cost memory on every host."""
    from dbgext.job import Job

    return Job.connect(name)


if __name__ == "__main__":
    main()
