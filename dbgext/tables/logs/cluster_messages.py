"""What schedulers, the shell, the kernel and the GPU's driver print."""

from dbgext.tables.logs.events import Event, Exit, GiveUp, MemoryKill, Quote, Size, SlurmJob, Termination, Who, Xid
from dbgext.tables.logs.forms import Forms, Found
from dbgext.tables.logs.launcher_messages import exit_code
from dbgext.tables.logs.prefixes import number
from dbgext.tables.signals import Signal

forms = Forms()
_MOST_TASKS = 256  # In one line, which is about one node.
_BY_REASON = {
    "TIME LIMIT": "Slurm ended the job at its time limit",
    "PREEMPTION": "Slurm preempted the job",
    "NODE FAILURE": "Slurm ended the job, since a node had failed",
    "JOB REQUEUE": "Slurm ended the job to requeue it",
}
_SIGNAL_BY_WORDS = {
    "Killed": Signal.SIGKILL,
    "Out Of Memory": Signal.SIGKILL,
    "Terminated": Signal.SIGTERM,
    "Aborted": Signal.SIGABRT,
    "Segmentation fault": Signal.SIGSEGV,
    "Bus error": Signal.SIGBUS,
    "Illegal instruction": Signal.SIGILL,
    "Floating point exception": Signal.SIGFPE,
}


@forms.reads(
    " CANCELLED AT ",
    pattern=r"\*\*\* ?(JOB|STEP) (\d{1,12})\S{0,20} (?:ON \S{1,200} )?CANCELLED AT \S{1,40}"
    r"(?: DUE TO ([A-Z ]{1,20}))?",
)
def _cancelled(at: Quote, found: Found) -> list[Event]:
    """The node that it names only reports it."""
    reason = (found[3] or "").strip()
    if how := _BY_REASON.get(reason):
        termination = Termination(at, how, is_of_the_job=True, may_requeue=reason != "TIME LIMIT")
    else:
        termination = Termination(at, "the Slurm job was cancelled", is_of_the_job=found[1] == "JOB")
    return [SlurmJob(at, int(found[2])), termination]


@forms.reads("srun: error: ", pattern=r"srun: error: Node failure on ")
def _node_failed(at: Quote, _: Found) -> Event:
    return Termination(at, _BY_REASON["NODE FAILURE"], is_of_the_job=True, may_requeue=True)


@forms.reads("PBS: job killed: walltime", "TERM_RUNLIMIT: job killed", is_sign=False)
def _out_of_time(at: Quote, _: Found) -> Event:
    return Termination(at, "the scheduler ended the job at its time limit", is_of_the_job=True)


@forms.reads(
    *(f" {words:<11}" for words in ("Killed", "Aborted", "Segmentation fault", "Bus error")),
    pattern=rf"line \d{{1,6}}: +\d{{1,9}} ({'|'.join(_SIGNAL_BY_WORDS)}) .{{0,400}}?"
    r"(?:torchrun|torch\.distributed\.|accelerate launch|deepspeed )",
)
def _launcher_died(at: Quote, found: Found) -> list[Event]:
    """A job's script may well kill its other commands."""
    return [Exit(at, Who(), -_SIGNAL_BY_WORDS[found[1]]), GiveUp(at)]


@forms.reads(
    "srun: error: ",
    pattern=r"srun: error: (\S{1,200}): tasks? (\d{1,7}(?:[,-]\d{1,7}){0,99}): "
    rf"(?:Exited with exit code (\d{{1,3}})|({'|'.join(_SIGNAL_BY_WORDS)}))",
)
def _tasks_ended(at: Quote, found: Found) -> list[Event]:
    spans = [part.split("-") for part in found[2].split(",")]
    tasks = [task for span in spans for task in range(int(span[0]), int(span[-1]) + 1)[:_MOST_TASKS]][:_MOST_TASKS]
    code = exit_code(found[3]) if found[3] else -_SIGNAL_BY_WORDS[found[4]]
    exits: list[Event] = [Exit(at, Who(task=task), code, host=found[1]) for task in tasks]
    memory: list[Event] = [MemoryKill(at, None)] if found[4] == "Out Of Memory" else []
    return [*memory, *exits, Size(at, ranks=max(tasks, default=0) + 1)]


@forms.reads("oom_kill event", "oom-kill event", pattern=r"Detected \d+ oom.kill event")
@forms.reads("exceeded memory limit", pattern=r"slurmstepd.{0,100} exceeded memory limit")
@forms.reads("PBS: job killed: mem", "TERM_MEMLIMIT: job killed", is_sign=False)
def _step_out_of_memory(at: Quote, _: Found) -> Event:
    return MemoryKill(at, None)


@forms.reads("ut of memory: Kill", pattern=r"memory: Kill(?:ed)? process (\d{1,9})\b")
def _kernel_out_of_memory(at: Quote, found: Found) -> Event:
    return MemoryKill(at, int(found[1]))


@forms.reads("NVRM: Xid (", pattern=r"Xid \((?:PCI:)?([\w:.]{1,20})\): (\d{1,4}),(?: pid=(\d{1,9}))?")
def _xid(at: Quote, found: Found) -> Event:
    return Xid(at, found[1], int(found[2]), number(found[3]))
