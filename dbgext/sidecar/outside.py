"""What a rank's training waits for outside torch: a lock, a file, a key, a pipe, its helpers, or another call."""

import re
from collections.abc import Callable

from dbgext.protocol import procfs
from dbgext.protocol.messages.stacks import OutsideWait, Poll, StackFrame, ThreadStack, Via
from dbgext.protocol.places import Owner, is_in_torch, is_pythons_own, owner_of
from dbgext.sidecar import locks
from dbgext.sidecar.effort import Effort
from dbgext.sidecar.history import History

Peek = Callable[[int, list[str]], dict[str, str]]  # From a thread's id and names of variables to their values.

_ON_A_FILE_LOCK = re.compile(r"lock_inode_wait|setlk|lock_file_wait|flock")
_CALLS_A_FILE_LOCK = re.compile(r"\b(flock|lockf)\(")
_GIVES_A_FILE_PROBE = re.compile(r"\.(exists|isfile|is_file|isdir|is_dir)\b")  # As to `wait_until(path.exists)`.
_ON_SOMETHING_ELSE = re.compile(r"poll|select|pipe_|do_wait|wait_woken|wait_for_partner|unix_|sk_|accept|tty")
_WAITS_FOR_HELPERS = re.compile(r"/(multiprocess(ing)?|concurrent)/|/(subprocess|threading|queue)\.py$")
_NEAREST_FRAMES = 3  # A loop may be in its probe, or in a helper that sleeps.


class OutsideWaits:
    def __init__(self, pid: int, history: History, effort: Effort, peek: Peek) -> None:
        self._pid, self._history, self._effort, self._peek = pid, history, effort, peek

    def find(self, thread: ThreadStack, threads: list[ThreadStack]) -> OutsideWait | None:
        if thread.get("awaits_handle") or not (wait := self._classify(thread, threads)):
            return None
        if wait["via"] == "pipe":  # Whatever else goes on, a writer that does not wake is not being read.
            return {**wait, "rested": wait["seconds"]}
        is_looking = wait["via"] in ("lock", "file", "key", "condition")  # That takes some CPU, and is no work.
        workers = [each for each in threads if not (each is thread and is_looking)]
        is_helped = any(_works(each) for each in workers if each is not thread)
        wait["rested"] = 0.0 if is_helped else self._effort.rested(each.get("tid") or 0 for each in workers)
        return wait

    def is_helped(self, thread: ThreadStack, threads: list[ThreadStack]) -> bool:
        own = [each for each in threads if each is not thread and _users_frames(each)]
        return any(map(_works, own)) or self._effort.has_worked(each.get("tid") or 0 for each in own)

    def _classify(self, thread: ThreadStack, threads: list[ThreadStack]) -> OutsideWait | None:
        frames = [frame for frame in thread["frames"] if owner_of(frame["file"]) != Owner.DBGEXT]
        outer = [frame for frame in frames if not is_pythons_own(frame["file"])][::-1]
        kernel_wait = thread.get("kernel_wait", "")
        if not frames:
            return None
        if keys := thread.get("awaited_keys"):
            return {**self._wait("key"), "names": keys}
        if outer and "/filelock/" in outer[0]["file"]:
            return self._on_filelock(thread)
        if _ON_A_FILE_LOCK.search(kernel_wait) or (kernel_wait and _CALLS_A_FILE_LOCK.search(_code(frames[-1]))):
            return _with_lock(self._wait("lock"), locks.wanted(self._pid))
        if outer and is_in_torch(outer[0]["file"], "torch.utils.file_baton"):
            return {**self._wait("file"), "values": self._peek(thread["id"], ["self.lock_file_path"])}
        wait = None
        if frame := next((frame for frame in outer[:_NEAREST_FRAMES] if "poll" in frame), None):
            wait = self._in_loop(thread, frame, frame["poll"])
        if any(map(_is_joining_at_exit, threads)) and (not wait or wait["via"] == "condition"):
            return self._wait("exit")
        return wait or self._in_kernel(frames, kernel_wait)

    def _wait(self, via: Via, lines: tuple[int, int] | None = None) -> OutsideWait:
        return {"via": via, "seconds": self._history.stayed_for(lines), "rested": 0.0}

    def _on_filelock(self, thread: ThreadStack) -> OutsideWait:
        """The package polls, and has the file open only for a moment."""
        path = self._peek(thread["id"], ["lock_filename"]).get("lock_filename")
        return _with_lock(self._wait("lock"), locks.named(path)) if path else self._wait("lock")

    def _in_loop(self, thread: ThreadStack, frame: StackFrame, poll: Poll) -> OutsideWait:
        wait: OutsideWait = {**self._wait(poll["via"], poll["lines"]), "probe": poll["probe"]}
        if poll["via"] == "lock":
            return _with_lock(wait, locks.wanted(self._pid))
        callers = (_code(each) for each in _users_frames(thread)[-_NEAREST_FRAMES:] if each is not frame)
        if poll["via"] == "condition" and (given := next(filter(_GIVES_A_FILE_PROBE.search, callers), None)):
            wait |= {"via": "file", "probe": given}
        if poll["variables"]:
            wait["values"] = self._peek(thread["id"], poll["variables"])
        if line := poll.get("writer"):
            wait["writer"] = {"function": "", "file": frame["file"], "line": line}
        # A file that could not be read may write anything.
        own = _users_frames(thread) or [frame]
        wait["has_no_writer"] = not any(each.get("writes_files", True) for each in (frame, *own))
        return wait

    def _in_kernel(self, frames: list[StackFrame], kernel_wait: str) -> OutsideWait | None:
        if "sleep(" in _code(frames[-1]):  # Before Python 3.11 that is a select.
            return None
        if "nanosleep" in kernel_wait and (wanted := locks.wanted(self._pid)).holder:  # As SQLite polls, natively.
            return _with_lock(self._wait("lock"), wanted)
        if "futex" in kernel_wait or (kernel_wait and any(_WAITS_FOR_HELPERS.search(f["file"]) for f in frames[-2:])):
            return self._wait("helper")  # It may wake at each timeout, and only its helpers can end the wait.
        if not _ON_SOMETHING_ELSE.search(kernel_wait):
            return None
        wait = self._wait("pipe" if "pipe_write" in kernel_wait else "call")
        return {**wait, "seconds": min(wait["seconds"], self._effort.asleep())}


def _users_frames(thread: ThreadStack) -> list[StackFrame]:
    return [frame for frame in thread["frames"] if owner_of(frame["file"]) == Owner.USER]


def _code(frame: StackFrame) -> str:
    return frame.get("code", "")


def _with_lock(wait: OutsideWait, wanted: locks.Wanted) -> OutsideWait:
    wait["names"] = wanted.paths
    if wanted.holder and wanted.holder > 0:
        wait["holder"] = wanted.holder, procfs.read_text(f"/proc/{wanted.holder}/comm")
    return wait


def _is_joining_at_exit(thread: ThreadStack) -> bool:
    return any(
        frame["function"] == "_shutdown" and frame["file"].endswith("/threading.py") for frame in thread["frames"]
    )


def _works(thread: ThreadStack) -> bool:
    """Beside the use of the CPU: the user's code in a sleep that ends by itself, which one in a `while` may not."""
    own = _users_frames(thread)
    is_repeated = any(kind == "while" for frame in own for kind, _, _ in frame.get("blocks", []))
    return bool(own) and "sleep(" in _code(own[-1]) and not is_repeated
