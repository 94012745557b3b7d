"""Which of the processes that were ever noted under a job's name are its present ranks."""

from collections.abc import Iterable

from dbgext.protocol.process import Process


def current_processes(notes: Iterable[Process]) -> list[Process]:
    """From notes in the order of their making, the latest run and attempt, exited ranks too, in rank order."""
    return sorted(_current(latest_notes(notes)), key=lambda process: (process.rank, process.started))


def latest_notes(notes: Iterable[Process]) -> list[Process]:
    latest: dict[tuple[str, str, int], Process] = {}
    for process in notes:
        known = latest.setdefault(key := (process.launch, process.host, process.pid), process)
        if (process.started, bool(process.exit), process.confirmed) >= (
            known.started,
            bool(known.exit),
            known.confirmed,
        ):
            latest[key] = process
    return list(latest.values())


def _current(processes: list[Process]) -> list[Process]:
    launchers = {(process.launch, process.launcher_pid) for process in processes}
    claimed = {(process.launch, process.rank) for process in processes if process.launcher_pid}
    # An ancestor is a rank too if it keeps a rank of its own, as Lightning's first process does.
    ranks = sorted(
        (
            p
            for p in processes
            if p.confirmed or (p.launch, p.pid) not in launchers or (p.launch, p.rank) not in claimed
        ),
        key=lambda process: process.started,
    )
    if not ranks:
        return []
    # Hosts count restarts separately, so attempts compare only within a launch.
    attempts = {process.launch: process.attempt for process in ranks}
    ranks = [process for process in ranks if process.attempt == attempts[process.launch]]
    newest = ([process for process in ranks if process.may_be_alive()] or ranks)[-1]
    ranks = _since_last_whole_start([process for process in ranks if process.run == newest.run])
    newest = ([process for process in ranks if process.may_be_alive()] or ranks)[-1]
    ranks = [process for process in ranks if process.rank < newest.world_size or process.may_be_alive()]

    # A name is reused. What ended before any of the present processes began is from an earlier run.
    latest_claims = {process.rank: process for process in ranks}
    ranks = [process for process in ranks if process is latest_claims[process.rank] or process.may_be_alive()]
    present = [process for process in ranks if process.may_be_alive()] or [newest]
    launches, began = {process.launch for process in present}, present[0].started
    return [
        process
        for process in ranks
        if process.launch in launches or (process.exit["time"] if process.exit else process.started) >= began
    ]


def _since_last_whole_start(by_start: list[Process]) -> list[Process]:
    """Without the processes from before the last start in which every rank came.

    A scheduler kills the sidecars too, so a killed run notes no exits, and from another host it looks alive for ever.
    `survivors.py` settles a start that is not whole.
    """
    whole_from = present_from = 0
    claimed: set[int] = set()
    for index, process in enumerate(by_start):
        claimed.add(process.rank)
        if len(claimed) >= process.world_size > 0 and claimed.issuperset(range(process.world_size)):
            whole_from, present_from, claimed = present_from, index + 1, set()
    return [process for process in by_start[:whole_from] if process.is_local] + by_start[whole_from:]
