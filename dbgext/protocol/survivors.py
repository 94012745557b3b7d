"""Telling live processes from killed ones on other hosts, of which the registry knows no exit."""

import itertools
from collections.abc import Sequence

from dbgext.protocol.client import Client
from dbgext.protocol.registry import Process


def answering_launches(client: Client, processes: Sequence[Process], timeout: float) -> set[str]:
    return {process.launch for process in itertools.compress(processes, client.are_there(processes, timeout))}


def without_killed_runs(client: Client, processes: list[Process], timeout: float) -> list[Process]:
    """While a run has yet to start all its ranks, the registry cannot tell a killed one of the same name from it.

    Where a rank is claimed twice, launches that are silent and older than all that answer were killed.
    """
    alive = [process for process in processes if process.may_be_alive()]
    if len({process.rank for process in alive}) == len(alive):
        return processes
    answering = answering_launches(client, list({process.launch: process for process in alive}.values()), timeout)
    answering |= {process.launch for process in alive if process.is_local}
    began = min((process.started for process in alive if process.launch in answering), default=0.0)
    return [process for process in processes if process.launch in answering or process.started >= began]
