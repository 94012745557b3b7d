"""Which errors a job did not survive.

torch tags an uncaught traceback with its rank, from 2.3 and once the rank has a group. Any other may have been caught
and printed. It counts only if the end of the job follows it closely, or if nothing else explains a failed exit.
"""

import re

from dbgext.protocol.places import is_in_torch
from dbgext.tables.error_kinds import kind_of
from dbgext.tables.logs.events import Error, Exit, Finish, GiveUp, Log, Standing, Stop, Termination, Timeout

REACH = 100  # Lines.
_LINES_OF_A_FRAME = 4
_LAUNCHERS_IN_TORCH = ("torch.distributed.run", "torch.distributed.launch", "torch.distributed.launcher")
_OTHER_LAUNCHERS = ("/accelerate/commands/", "/deepspeed/launcher/")
_RELAYS = re.compile(r"[\w.]*(ChildFailedError|TrainingFailedError|WorkerGroupError|ActorDiedError|RayActorError)\b")


def is_of_a_launcher(error: Error) -> bool:
    files = {frame.file for frame in error.stack}
    return any(is_in_torch(file, *_LAUNCHERS_IN_TORCH) or any(map(file.count, _OTHER_LAUNCHERS)) for file in files)


def only_relays(error: Error) -> bool:
    """That a worker has failed."""
    is_in_spawn = any(is_in_torch(frame.file, "torch.multiprocessing.spawn") for frame in error.stack[-1:])
    is_of_a_child = "CalledProcessError" in error.text and is_of_a_launcher(error)
    return is_in_spawn or is_of_a_child or bool(_RELAYS.match(error.text))


def last_words(log: Log, is_job_dead: bool) -> list[Error]:
    """In the order of the file. `is_job_dead` is what all files together show."""
    kept: list[Error] = []
    end_of_file = log.last_lines[-1].line if log.last_lines else 0
    next_end: int | None = None
    has_finished = is_exit_unexplained = False
    for event in reversed(log.events):
        if isinstance(event, Finish):
            has_finished = True
        elif isinstance(event, Exit | Stop | Timeout | Termination | GiveUp):
            next_end = event.at.line
            is_exit_unexplained |= isinstance(event, Exit) and (event.code or 0) > 0 and not kept
        elif isinstance(event, Error) and (error := _told_by(event)):
            is_near = next_end is not None and next_end - error.at.line <= REACH
            is_last = not has_finished and _ends_the_file(error, end_of_file, is_job_dead)
            needed = (
                Standing.PRINTED if is_near or is_last else Standing.LIKELY if is_exit_unexplained else Standing.FATAL
            )
            if error.standing >= needed:
                kept.append(error)
                next_end = error.at.line - _length_of(error)
                is_exit_unexplained &= error.standing < Standing.LIKELY
    return kept[::-1]


def _told_by(error: Error) -> Error | None:
    """Ray raises an error of its own from the worker's."""
    if error.standing == Standing.SURVIVED:
        return None
    if not only_relays(error):
        return error
    origin = error.origin
    is_telling = origin and not only_relays(origin) and error.standing >= Standing.LIKELY
    return Error(origin.at, origin.who, origin.text, Standing.FATAL, origin.stack) if origin and is_telling else None


def _length_of(error: Error) -> int:
    return _LINES_OF_A_FRAME * len(error.stack) + (_length_of(error.origin) if error.origin else 0)


def _ends_the_file(error: Error, last_line: int, is_job_dead: bool) -> bool:
    """C++ frames follow torch's errors. After any other, one line is enough to show that the program went on."""
    lines_after = last_line - error.at.line - error.text.count("\n")
    if lines_after > REACH:
        return False
    if is_job_dead or kind_of(error.text) in ("timeout", "lost_peer", "mismatch"):
        return True
    return error.standing == Standing.LIKELY and lines_after <= 0
