"""Reading many dumps on all cores. Only their compact form comes into this process."""

import contextlib
import functools
import marshal
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from pathlib import Path

from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.messages.communication import Recorded
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.text import one_line
from dbgext.sources.dump_files import EXPANDS, WorkerReply

_WORKER = Path(__file__).with_name("dump_worker.py")
_MOST_WORKERS = 32
_FILES_FOR_A_WORKER = 8
# The worker's limit on CPU time, and a stack that overflows: only the file brings these about.
_SIGNALS_OF_THE_FILE = ("SIGPROF", "SIGSEGV", "SIGBUS")


def read_dumps(
    paths: list[Path], last: int | None, raw: bool
) -> Generator[tuple[Path, Recorded | Failure], None, None]:
    """Each dump, or why it cannot be read, as they get ready. Closing the generator ends the workers."""
    todo = iter(paths)
    done: queue.SimpleQueue[tuple[Path, Recorded | Failure]] = queue.SimpleQueue()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    load_stack = functools.cache(marshal.loads)  # So that alike stacks of all ranks are one object.
    workers = [_Worker(load_stack) for _ in range(min(cores, _MOST_WORKERS, len(paths) // _FILES_FOR_A_WORKER + 1))]

    def work(worker: _Worker) -> None:
        for path in todo:
            if worker.is_cancelled:
                break
            done.put((path, worker.read(path, last, raw)))
        worker.end()

    threads = [threading.Thread(target=work, args=[worker], daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        for _ in paths:
            yield done.get()
    finally:
        for worker in workers:
            worker.cancel()
        for thread in threads:
            thread.join(1.0)  # A worker on a dead mount cannot be ended.


class _Worker:
    """Not multiprocessing, which would fork a kernel's threads or run the user's script again."""

    def __init__(self, load_stack: Callable[[bytes], list[StackFrame]]) -> None:
        self.is_cancelled = False
        self._load_stack = load_stack
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, path: Path, last: int | None, raw: bool) -> Recorded | Failure:
        read = self._try(path, last, raw)
        is_ours = isinstance(read, Failure) and read.code == Code.OUR_FAULT
        return self._try(path, last, raw) if is_ours and not self.is_cancelled else read

    def _try(self, path: Path, last: int | None, raw: bool) -> Recorded | Failure:
        pipe, command = subprocess.PIPE, [sys.executable, "-I", "-S", str(_WORKER)]
        try:
            process = self._process or subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        except OSError as error:
            return Failure(Code.OUR_FAULT, f"no process could be started to read it: {error}")
        self._process = process
        assert process.stdin and process.stdout  # noqa: PT018
        try:
            process.stdin.write(marshal.dumps((str(path), last, raw)))
            process.stdin.flush()
            reply: WorkerReply = marshal.loads(process.stdout.read(int.from_bytes(process.stdout.read(8), "big")))
        except (OSError, EOFError, ValueError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1.0)
            self.end()
            return _death(process.returncode)
        dump, stacks, fault = reply
        if dump is None:
            return Failure(Code.OUR_FAULT, f"dbgext failed to read it ({one_line(fault, 120)}). The file may be sound")
        if isinstance(dump, str):
            return Failure(Code.UNREADABLE, dump)
        dump["stacks"] = list(map(self._load_stack, stacks))
        return dump

    def cancel(self) -> None:
        self.is_cancelled = True
        if process := self._process:
            process.kill()

    def end(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


def _death(status: int) -> Failure:
    name = next((each.name for each in signal.Signals if each == -status), None)
    if name in _SIGNALS_OF_THE_FILE:
        return Failure(Code.UNREADABLE, EXPANDS)
    how = f"was ended by {name}" if name else f"exited with status {status}"
    return Failure(
        Code.OUR_FAULT, f"the process that read it {how}. The file may be sound: check the memory, and try again"
    )
