"""The entry point of the process that `dbgext run --watch` leaves beside the job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dbgext.frontends import companion

if TYPE_CHECKING:
    from dbgext.job import Job


def main() -> None:
    companion.main(_connect)


def _connect(name: str) -> Job:
    """Late, since pandas would cost memory on every host."""
    from dbgext.job import Job

    return Job.connect(name)


if __name__ == "__main__":
    main()
