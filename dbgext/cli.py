# PYTHON_ARGCOMPLETE_OK
"""The entry point of the `dbgext` command."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from dbgext.frontends import command_line

if TYPE_CHECKING:
    from dbgext.job import Job


def main(arguments: list[str] | None = None) -> int:
    return command_line.main(sys.argv[1:] if arguments is None else arguments, _job_class)


def build_parser() -> argparse.ArgumentParser:
    return command_line.build_parser(_job_class())


def _job_class() -> type[Job]:
    """Late, since `run` and `attach` need only the standard library."""
    from dbgext.job import Job

    return Job
