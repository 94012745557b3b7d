"""What the launchers print of their workers: torchrun, mp.spawn, DeepSpeed's, Lightning's, mpirun and Ray."""

from dbgext.tables.logs.events import (
    Event,
    Exit,
    Finish,
    GiveUp,
    Introduction,
    MemoryKill,
    Quote,
    Size,
    Start,
    Stop,
    Termination,
    Who,
)
from dbgext.tables.logs.forms import Forms, Found
from dbgext.tables.logs.prefixes import number
from dbgext.tables.signals import Signal, signal_name

forms = Forms()
_BY_TORCHRUN = r"(?:[\d.]{8} (\d{1,18}) \S{1,300} )?"  # Its pid, between the time and the source line.
_BY_SHELL = range(129, 160)  # A shell reports a signal as 128 plus its number.


def exit_code(text: str) -> int:
    return 128 - int(text) if int(text) in _BY_SHELL else int(text)


def worker_of(at: Quote, rank: int | None = None, local: int | None = None, pid: int | None = None) -> Who:
    """It is on the node of the launcher that speaks."""
    return Who(rank, local, at.speaker.task, pid, at.speaker.origin)


@forms.reads(
    "failed (exitcode: ",
    pattern=_BY_TORCHRUN + r"failed \(exitcode: (-?\d{1,4})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})",
)
def _torchrun_failed(at: Quote, found: Found) -> Event:
    who = worker_of(at, local=int(found[3]), pid=int(found[4]))
    return Exit(at, who, exit_code(found[2]), launcher=int(found[1] or 0))


@forms.reads("closing signal", pattern=_BY_TORCHRUN + r"Sending process (\d{1,9}) closing signal")
def _torchrun_stop(at: Quote, found: Found) -> Event:
    return Stop(at, int(found[2]), launcher=int(found[1] or 0))


@forms.reads("Terminating process", pattern=r"Terminating process (\d{1,9}) via signal")
@forms.reads("Killing subprocess", pattern=r"Killing subprocess (\d{1,9})\b")
def _stop(at: Quote, found: Found) -> Event:
    return Stop(at, int(found[1]))


@forms.reads("Unable to shutdown process", pattern=r"shutdown process (\d{1,9})\b")
def _force(at: Quote, found: Found) -> Event:
    return Stop(at, int(found[1]), is_forced=True)


@forms.reads("Terminating StepId", "Terminating job step")
def _stop_all(at: Quote, _: Found) -> Event:
    return Stop(at, None)


@forms.reads("ChildFailedError", pattern=r"errors\.ChildFailedError|raise ChildFailedError")
def _give_up(at: Quote, _: Found) -> Event:
    return GiveUp(at)


@forms.reads("death signal, shutting down", pattern=r"Received (?:Signals\.)?(\w{1,12}) death signal")
@forms.reads("SignalException: Process", pattern=r"got signal: (\d{1,3})\b")
@forms.reads("Main process received", pattern=r"received (SIG[A-Z]{1,8}), exiting")
def _launcher_signalled(at: Quote, found: Found) -> Event:
    name = signal_name(int(found[1])) if found[1].isdecimal() else found[1]
    return Termination(at, f"the launcher got {name} from outside")


@forms.reads("Detected KeyboardInterrupt")
def _lightning_interrupted(at: Quote, _: Found) -> Event:
    return Termination(at, "the job was interrupted with Ctrl-C")


@forms.reads("Setting OMP_NUM_THREADS environment variable for each process", "Starting elastic_operator")
def _start(at: Quote, _: Found) -> Event:
    return Start(at)


@forms.reads("exits successfully.", pattern=r"Process \d+ exits")
def _deepspeed_finish(at: Quote, _: Found) -> Event:
    return Finish(at, is_of_one_rank=True)


@forms.reads("worker group successfully finished")
@forms.reads("`Trainer.fit` stopped: `max_", is_sign=False)
def _finish(at: Quote, _: Found) -> Event:
    return Finish(at)


@forms.reads("nproc_per_node", "nproc-per-node", pattern=r"(?:--|  )nproc.per.node[ =:]{1,24}(\d{1,3})\b", is_hint=True)
def _per_node(at: Quote, found: Found) -> Event:
    return Size(at, per_node=int(found[1]))


@forms.reads("nproc_per_node", "nproc-per-node", "num_local_procs", pattern=r"nnodes[ =](\d{1,5})\b", is_hint=True)
def _nodes(at: Quote, found: Found) -> Event:
    return Size(at, nodes=int(found[1]))


@forms.reads(
    "terminated with signal",
    "terminated with exit code",
    pattern=r"process (\d{1,4}) terminated with (?:signal (SIG[A-Z]{1,8})|exit code (\d{1,3}))",
)
def _spawned_exit(at: Quote, found: Found) -> list[Event]:
    code = exit_code(found[3]) if found[3] else -Signal.__members__.get(found[2], 0)
    return [Exit(at, worker_of(at, local=int(found[1])), code), GiveUp(at)]


@forms.reads("exits with return code", pattern=r"exits with return code = (-?\d{1,3})\b")
def _deepspeed_exit(at: Quote, found: Found) -> list[Event]:
    """It does not say which process, and the command that it quotes is always the last rank's."""
    return [Exit(at, worker_of(at), exit_code(found[1])), GiveUp(at)]


@forms.reads(
    "subprocess.CalledProcessError",
    pattern=r"--local.rank=.{0,3000}(?:died with <Signals\.\w{1,12}: (\d{1,2})>|non-zero exit status (\d{1,3}))",
)
def _old_launch_exit(at: Quote, found: Found) -> list[Event]:
    """As with DeepSpeed's launcher, which is a copy of it."""
    return [Exit(at, worker_of(at), -int(found[1]) if found[1] else exit_code(found[2])), GiveUp(at)]


@forms.reads("spawned with command", pattern=r"process (\d{1,9}) spawned with .{0,400}?--local_rank=(\d{1,4})\b")
def _deepspeed_worker(at: Quote, found: Found) -> Event:
    return Introduction(at, worker_of(at, local=int(found[2]), pid=int(found[1])))


@forms.reads("Child process with PID", pattern=r"\[rank: (\d{1,7})\] Child .{0,40} terminated with code (-?\d{1,3})\b")
def _lightning_exit(at: Quote, found: Found) -> Event:
    return Exit(at, worker_of(at, rank=int(found[1])), exit_code(found[2]))


@forms.reads(
    "noticed that process rank",
    pattern=r"process rank (\d{1,7}) with PID \d+ on node (\S{1,200})(?: exited on(?: signal (\d{1,2}))?)?",
)
def _mpi_signalled(at: Quote, found: Found) -> Event:
    signalled = number(found[3])
    return Exit(at, Who(task=int(found[1])), signalled and -signalled, host=found[2])


@forms.reads("A worker died or was killed", pattern=r"Worker PID: (\d{1,9})\b")
def _ray_exit(at: Quote, found: Found) -> Event:
    return Exit(at, Who(pid=int(found[1])), None)


@forms.reads("due to the node running low on memory", "killed due to memory pressure")
def _ray_memory(at: Quote, _: Found) -> Event:
    return MemoryKill(at, None)
