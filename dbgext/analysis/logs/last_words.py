"""Which errors a job did not survive.

torch tags an uncaught traceback with its rank, from 2.3 and once the rank has a group. Any other may have been caught
and printed. It counts only if the end of the job follows it closely.
"""

from dbgext.protocol.places import is_in_torch
from dbgext.tables.error_kinds import kind_of
from dbgext.tables.logs.events import Error, Exit, Finish, GiveUp, Log, Standing, Stop, Termination, Timeout

_REACH = 100  # Lines.
_LINES_OF_A_FRAME = 4
_LAUNCHERS_IN_TORCH = ("torch.distributed.run", "torch.distributed.launch", "torch.distributed.launcher")
_OTHER_LAUNCHERS = ("/accelerate/commands/", "/deepspeed/launcher/")
_RELAYS = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError", "CalledProcessError")


def is_of_a_launcher(error: Error) -> bool:
    files = [frame.file for frame in error.stack]
    return any(is_in_torch(file, *_LAUNCHERS_IN_TORCH) or any(map(file.count, _OTHER_LAUNCHERS)) for file in files)


def only_relays(error: Error) -> bool:
    """That a worker has failed."""
    is_in_spawn = any(is_in_torch(frame.file, "torch.multiprocessing.spawn") for frame in error.stack[-1:])
    kind = error.text.partition(":")[0]
    return is_in_spawn or (kind.endswith(_RELAYS) and (is_of_a_launcher(error) or "CalledProcess" not in kind))


def last_words(log: Log, is_job_dead: bool) -> list[Error]:
    """In the order of the file. `is_job_dead` is what all files together show."""
    kept: list[Error] = []
    end_of_file = log.last_lines[-1].line if log.last_lines else 0
    next_end: int | None = None
    for event in reversed(log.events):
        if isinstance(event, Finish) and next_end is None:
            end_of_file += _REACH
        elif isinstance(event, Exit | Stop | Timeout | Termination | GiveUp):
            next_end = event.at.line
        elif isinstance(event, Error) and event.standing > Standing.SURVIVED and not only_relays(event):
            is_near = next_end is not None and next_end - event.at.line <= _REACH
            if is_near or event.standing == Standing.FATAL or _ends_the_file(event, end_of_file, is_job_dead):
                kept.append(event)
                next_end = event.at.line - _length_of(event)
    return kept[::-1]


def _length_of(error: Error) -> int:
    return _LINES_OF_A_FRAME * len(error.stack) + (_length_of(error.origin) if error.origin else 0)


def _ends_the_file(error: Error, last_line: int, is_job_dead: bool) -> bool:
    """C++ frames follow torch's errors. After any other, a few lines are enough to show that the program went on."""
    lines_after = last_line - error.at.line - error.text.count("\n")
    if is_job_dead or kind_of(error.text) in ("timeout", "lost_peer", "mismatch"):
        return lines_after <= _REACH
    return error.standing == Standing.LIKELY and lines_after <= 0
