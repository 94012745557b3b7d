"""Telling a failed job's stderr of its verdict. One sidecar does, through a client, which has the libraries for it."""

import contextlib
import os
import shlex
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

from dbgext.protocol.process import Process
from dbgext.protocol.registry import TOLD, Registry
from dbgext.sidecar import host_report

_CLIENT = [sys.executable, "-m", "dbgext.companion", "--obituary"]
_PATIENCE_S = 15.0  # Whoever reads the job's stderr to its end waits for us.


class Obituary:
    def __init__(self, process: Process, registry: Registry, stderr: int | None) -> None:
        self._process, self._registry, self._stderr = process, registry, stderr
        self._claim = registry.folder_of(process.job) / TOLD
        self._client: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def make_way(self) -> None:
        """An earlier run or attempt has had its own."""
        with contextlib.suppress(OSError):
            self._claim.unlink()

    def follow_stderr(self) -> None:
        """Let go of a pipe that the rank has let go of: its reader may be waiting for its end."""
        with self._lock, contextlib.suppress(OSError):
            if self._stderr is None or stat.S_ISREG((ours := os.fstat(self._stderr)).st_mode):
                return
            folder = Path(f"/proc/{self._process.pid}/fd")
            is_same = (folder / "2").exists() and os.path.samestat(ours, (folder / "2").stat())
            if not is_same and any(folder.iterdir()):  # One that is dying has no descriptors at all.
                os.close(self._stderr)
                self._stderr = None

    def say(self, text: str) -> None:
        lines = "".join(f"dbgext: {line}\n" for line in text.splitlines())
        with self._lock, contextlib.suppress(OSError):
            if self._stderr is not None:
                os.write(self._stderr, lines.encode(errors="replace"))

    def prepare(self) -> None:
        """At the first sign of a failure, so that the client's imports are done when the ranks have gone."""
        is_distributed = self._process.confirmed or self._process.world_size > 1
        with self._lock, contextlib.suppress(OSError):
            if self._stderr is None or self._client or not is_distributed:
                return
            self._claim.touch(0o600, exist_ok=False)
            self._client = subprocess.Popen(
                [*_CLIENT, self._process.job],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=Path(__file__).parents[2],  # Not among the job's files, which `-m` would let shadow modules.
                env=os.environ | {"DBGEXT_DIR": str(self._registry.folder), "OMP_NUM_THREADS": "1"},
            )

    def tell(self) -> None:
        """Once the rank has gone. The client is given that time, since a restart may follow."""
        if not (client := self._client):
            return
        ended = self._process.exit["time"] if self._process.exit else time.time()
        try:
            verdict = client.communicate(repr(ended).encode(), _PATIENCE_S)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            client.kill()
            client.wait()
        if client.returncode == 0:
            self.say(verdict)
        elif self._registry.folder.exists():  # It lacks its libraries, or the job is too large for the time.
            facts = [f"  {line}" for line in host_report.lines(self._registry, self._process)]
            command = f"dbgext diagnose --job {shlex.quote(self._process.job)}"
            self.say(
                "\n".join(
                    ["FAILED. On this host, in order:", *facts, f"For the verdict, with the full install: {command}"]
                )
            )
