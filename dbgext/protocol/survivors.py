"""Telling live processes from killed ones on other hosts, of which the registry knows no exit."""

from collections.abc import Sequence
from typing import NamedTuple

from dbgext.protocol.client import Client
from dbgext.protocol.failures import Code
from dbgext.protocol.process import Process


class Launches(NamedTuple):
    answering: set[str]
    locked: set[str]  # Our key was refused: it has a token of its own, or a stranger has taken its port.


def ping_launches(client: Client, processes: Sequence[Process], timeout: float) -> Launches:
    outcomes = list(zip(processes, client.ping(processes, timeout), strict=True))
    return Launches(
        answering={process.launch for process, code in outcomes if code is None},
        locked={process.launch for process, code in outcomes if code is Code.WRONG_SECRET},
    )


def without_killed_runs(client: Client, processes: list[Process], timeout: float) -> list[Process]:
    """While a run has yet to start all its ranks, the registry cannot tell a killed one of the same name from it.

    Where a rank is claimed twice, launches that do not answer and are older than all that do were killed.
    A locked one is among them, since a run has one key.
    """
    alive = [process for process in processes if process.may_be_alive()]
    if len({process.rank for process in alive}) == len(alive):
        return processes
    one_of_each = list({process.launch: process for process in alive}.values())
    answering = ping_launches(client, one_of_each, timeout).answering
    answering |= {process.launch for process in alive if process.is_local}
    began = min((process.started for process in alive if process.launch in answering), default=0.0)
    return [process for process in processes if process.launch in answering or process.started >= began]
