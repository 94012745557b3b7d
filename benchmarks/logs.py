"""The verdict on a 1 GB log, beside `grep -c NCCL`, whatever fills it: `python -m benchmarks.logs [WORD…]`.

The deciding lines are a real log of the zoo. Its rank's traceback goes in the middle, and the launcher's part last.
"""

import json
import random
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.timing import conclude, measured, report, seconds
from tests.harness import DBGEXT, TESTS

BYTES = 10**9
_PIECE_BYTES = 10**7  # Made once, and repeated.
_LOG = (TESTS / "logs/raises.log").read_text()
_OWN = "".join(line for line in _LOG.splitlines(keepends=True) if line.startswith("[rank2]"))
_VICTIM = "".join(line for line in _LOG.splitlines(keepends=True) if line.startswith("[rank0]"))
_LAUNCHER = _LOG[_LOG.index("\nW") :]
_CAUGHT = (
    'Traceback (most recent call last):\n  File "/w/data.py", line 31, in load\n    return read(path)\nOSError: {}\n'
)
_RANKS = 8192
_chance = random.Random(0)


def _junk():
    return _chance.randbytes(12).hex()


def _prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def _victim(number):
    return _VICTIM.replace("[rank0]", f"[rank{3 + number % _RANKS}]")


def _interleaved(number):
    tracebacks = [_victim(number * 64 + each).splitlines(keepends=True) for each in range(64)]
    return "".join(line for lines in zip(*tracebacks, strict=True) for line in lines)


FILLERS = {
    "training lines": lambda n: f"step {n} | loss {_chance.random():.4f} | {_chance.randrange(10**6)} tokens/s\n",
    "coloured lines of ranks": lambda n: (
        f"[rank{n % 3}]:\x1b[31mstep: {n} \x1b[32mloss: {_chance.random():.4f}\x1b[39m\n"
    ),
    "NCCL INFO": lambda n: f"n1:9:9 [0] NCCL INFO comm 0x{_junk()} rank {n % 3} nranks 3 cudaDev 0 - Init COMPLETE\n",
    "NCCL WARN": lambda n: f"n1:9:{n} [0] misc/socket.cc:49 NCCL WARN Connection closed by remote peer n2<{n}>\n",
    "one line of progress bars": lambda n: f"\r{n % 100:3}%|█████▍    | {n}/999999 [01:02<03:04, 5.67it/s]",
    "one line with no break": lambda n: f"{_junk()} ",
    "short lines": lambda n: f"{n % 10}\n",
    "tracebacks in warnings": lambda n: _prefixed(
        f"[rank1]:W0412 21:55:37.{n % 10**6:06} 8 a.py:1] ", _CAUGHT.format(n)
    ),
    "caught tracebacks": lambda n: f"WARNING: skipping\n{_CAUGHT.format(_junk())}" + "step\n" * (n % 3),
    "ignored exceptions": lambda n: f"Exception ignored in: <function close at 0x{_junk()}>\n{_CAUGHT.format(n)}",
    f"tracebacks of {_RANKS:,} ranks": _victim,
    "the same, interleaved": _interleaved,
    "watchdog's chatter": lambda n: (
        f"[rank{n % 3}]:[I101 00:00:00 a.cpp:1] [PG ID 1 PG GUID 1 Rank 0] last enqueued work: {n}\n"
    ),
}


def write_log(path, filler, size):
    piece, numbers = bytearray(), count()
    while len(piece) < _PIECE_BYTES:
        piece += filler(next(numbers)).encode()
    with path.open("wb") as file:
        for deciding in (_OWN, _LAUNCHER):
            for _ in range(max(round(size / 2 / len(piece)), 1)):
                file.write(piece)
            file.write(deciding.encode())


def measure(path):
    def grep():
        subprocess.run(["grep", "-c", "NCCL", path], capture_output=True)  # Into /dev/null, it would stop at the first.

    grep()  # Both then read from the page cache.
    grep_s = seconds(grep)
    took, megabytes, output = measured([*DBGEXT, "diagnose", "--job", path, "--json"])
    verdict = json.loads(output)
    assert (verdict["cause"], verdict["culprits"]) == ("raised", [2]), verdict["summary"]
    return took, grep_s, megabytes


def main(words):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for name, filler in FILLERS.items():
            if words and not any(word in name for word in words):
                continue
            write_log(path, filler, BYTES // 10)
            tenth_s = measure(path)[0]
            write_log(path, filler, BYTES)
            took, grep_s, megabytes = measure(path)
            figure = f"{took:.1f} s, {took / grep_s:.1f}× grep, {took / tenth_s:.1f}× a tenth, {megabytes:.0f} MB"
            is_met = took <= max(10 * grep_s, 30) and took <= 10 * tenth_s and megabytes < 300
            report(f"1 GB of {name}", figure, "10× grep or 30 s, 10× a tenth, 300 MB", is_met)


if __name__ == "__main__":
    main(sys.argv[1:])
    conclude()
