"""A process that reads dumps for `dump_pool`. Started as a script, without site packages, it is up in milliseconds.

A few bytes of pickle can describe a value without end, so each file gets memory and CPU time by its size.
"""

import contextlib
import gc
import marshal
import os
import signal
import sys
from pathlib import Path

_BASE_BYTES, _BYTES_PER_BYTE = 256 << 20, 40
_BASE_S, _BYTES_PER_S = 2.0, 2e6


def _allow(size: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    signal.setitimer(signal.ITIMER_PROF, _BASE_S + size / _BYTES_PER_S)  # Its signal ends this process.
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (_BASE_BYTES + _BYTES_PER_BYTE * size, hard))


def main() -> None:
    from dbgext.sources.dump_files import MAX_DUMP_BYTES, WorkerReply, try_to_read

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            path, last, raw = marshal.load(sys.stdin.buffer)
            _allow(MAX_DUMP_BYTES)
            reply: WorkerReply
            try:
                dump = try_to_read(Path(path), last, raw, _allow)
            except Exception as error:
                reply = None, [], repr(error)
            else:
                # As bytes, the parent can tell alike stacks at a glance.
                stacks = [] if isinstance(dump, str) else [marshal.dumps(stack, 2) for stack in dump["stacks"]]
                reply = dump if isinstance(dump, str) else {**dump, "stacks": []}, stacks, ""
            data = marshal.dumps(reply)  # type: ignore[arg-type]  # A TypedDict is a dict.
            sys.stdout.buffer.write(len(data).to_bytes(8, "big") + data)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    main()
