"""The result of `jobs`."""

import time
from typing import NamedTuple

import pandas as pd

from dbgext.protocol.text import duration
from dbgext.results.base import Table

_HEADER = ("name", "state", "script", "ranks", "hosts", "started")


class JobRow(NamedTuple):
    name: str
    state: str  # live, unreachable or ended
    script: str
    ranks: int  # Those that may be alive.
    world_size: int
    hosts: int
    attempt: str
    started: float


def jobs_result(jobs: list[JobRow]) -> Table:
    records = [(*job[:-1], pd.Timestamp(job.started, unit="s", tz="UTC").round("s")) for job in jobs]
    cells = [
        (job.name, job.state, job.script, f"{job.ranks} of {job.world_size}", job.hosts, _ago(job.started))
        for job in jobs
    ]
    headline = "" if jobs else "No live job. Start one with `dbgext run -- torchrun …`, or try `dbgext demo`."
    return Table(pd.DataFrame(records, columns=JobRow._fields), {}, headline, _HEADER, cells)


def _ago(moment: float) -> str:
    return f"{duration(time.time() - moment)} ago"
