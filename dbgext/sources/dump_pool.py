"""Reading many dumps on all cores. Only their compact form comes into this process."""

import contextlib
import functools
import marshal
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Generator
from pathlib import Path

from dbgext.protocol.replies import Json
from dbgext.sources.dump_files import EXPANDS

_WORKER = Path(__file__).with_name("dump_worker.py")
_MOST_WORKERS = 32
_FILES_FOR_A_WORKER = 8


def read_dumps(paths: list[Path], last: int | None, raw: bool) -> Generator[tuple[Path, Json | str], None, None]:
    """Each dump, or why it cannot be read, as they get ready. Closing the generator ends the workers."""
    todo = iter(paths)
    done: queue.SimpleQueue[tuple[Path, Json | str]] = queue.SimpleQueue()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = [_Worker() for _ in range(min(cores, _MOST_WORKERS, len(paths) // _FILES_FOR_A_WORKER + 1))]

    def work(worker: _Worker) -> None:
        for path in todo:
            if worker.is_cancelled:
                break
            done.put((path, worker.read(path, last, raw)))
        worker.end()

    threads = [threading.Thread(target=work, args=[worker], daemon=True) for worker in workers]
    shared_stack = functools.cache(marshal.loads)
    try:
        for thread in threads:
            thread.start()
        for _ in paths:
            path, dump = done.get()
            if isinstance(dump, dict):
                dump["stacks"] = list(map(shared_stack, dump["stacks"]))
            yield path, dump
    finally:
        for worker in workers:
            worker.cancel()
        for thread in threads:
            thread.join(1.0)  # A worker on a dead mount cannot be ended.


class _Worker:
    """Not multiprocessing, which would fork a kernel's threads or run the user's script again."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, path: Path, last: int | None, raw: bool) -> Json | str:
        try:
            pipe, command = subprocess.PIPE, [sys.executable, "-I", "-S", str(_WORKER)]
            process = self._process or subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            self._process = process
            assert process.stdin and process.stdout  # noqa: PT018
            process.stdin.write(marshal.dumps((str(path), last, raw)))
            process.stdin.flush()
            dump: Json | str = marshal.loads(process.stdout.read(int.from_bytes(process.stdout.read(8), "big")))
        except (OSError, EOFError) as error:
            self.end()
            return EXPANDS if isinstance(error, EOFError) else f"no process could be started to read it: {error}"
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
