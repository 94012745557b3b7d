"""Which job a process belongs to, and where its sidecar may listen. It is this process, or one being attached to."""

import hashlib
import os
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from dbgext.agent import settings
from dbgext.protocol import procfs
from dbgext.protocol.addresses import is_loopback
from dbgext.protocol.messages.channel import SidecarOptions
from dbgext.protocol.process import Process
from dbgext.protocol.registry import check_name, safe_name
from dbgext.protocol.secret import state_folder

_RUN_VARIABLES = ("SLURM_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


@dataclass
class Identity:
    environ: Mapping[str, str]
    pid: int
    parent_pid: int
    program: str
    rank: int
    world_size: int
    rendezvous: str = ""  # A tcp:// or file:// URL, where the environment does not name the store.

    @classmethod
    def of_this_process(cls, rank: int, world_size: int, rendezvous: str) -> "Identity":
        program = settings.program(sys.orig_argv)
        if program == "python" and sys.argv and sys.argv[0].endswith(".py"):  # A worker of mp.spawn.
            program = os.path.basename(sys.argv[0])
        return cls(os.environ, os.getpid(), os.getppid(), program, rank, world_size, rendezvous)

    def process(self, name: str) -> Process:
        environ = self.environ
        elastic_run = environ.get("TORCHELASTIC_RUN_ID", "none")
        run = elastic_run if elastic_run != "none" else next(filter(None, map(environ.get, _RUN_VARIABLES)), "")
        launch = environ.get(settings.LAUNCH) or f"{socket.gethostname()}/{self.parent_pid}"
        host, port = self.master()
        # An elastic run keeps its id over restarts, but not its master.
        shared = run if elastic_run != "none" else (f"{host}:{port}" if host else self.rendezvous or run or launch)
        suffix = hashlib.sha256(shared.encode()).hexdigest()[:6]
        owner_pid = environ.get(settings.OWNER, "").partition(" ")[0]
        return Process(
            job=check_name(name or f"{safe_name(self.program.removesuffix('.py'))}-{suffix}"),
            run=run,
            launch=launch,
            attempt=environ.get("TORCHELASTIC_RESTART_COUNT") or environ.get("SLURM_RESTART_COUNT") or "0",
            host=socket.gethostname(),
            pid=self.pid,
            rank=self.rank,
            world_size=self.world_size,
            script=self.program,
            master=(host, port),
            launcher_pid=int(owner_pid) if owner_pid.isdecimal() and int(owner_pid) != self.pid else None,
            started=time.time(),
            start_ticks=procfs.start_ticks(self.pid),
            pid_namespace=procfs.namespace("pid"),
            net_namespace=procfs.namespace("net"),
        )

    def sidecar_options(self) -> SidecarOptions:
        local_rank = settings.local_rank(self.environ)
        return {
            "folder": str(state_folder()),
            "bind": settings.get(settings.BIND),
            "one_host": self.has_one_host(),
            "local_rank": self.rank if local_rank is None else local_rank,
            "read_only": bool(settings.get(settings.READ_ONLY)),
            "py_spy": settings.get(settings.PY_SPY) or os.path.join(os.path.dirname(sys.executable), "py-spy"),
        }

    def master(self) -> tuple[str, int]:
        """The host and port of the job's store, or ("", 0)."""
        if self.rendezvous.startswith("tcp://"):
            url = urlsplit(self.rendezvous)
            return url.hostname or "", url.port or 0
        if self.rendezvous.startswith("file://"):
            return "", 0
        return self.environ.get("MASTER_ADDR", "").strip("[]"), self._number("MASTER_PORT") or 0

    def has_one_host(self) -> bool:
        """Never by resolving a name: on many clusters a node's own name resolves to loopback."""
        if is_loopback(self.master()[0]):
            return True
        if local_size := self._number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
            return self.world_size in (1, local_size)
        # Slurm's counts are those of one srun, and a job may have one for each node. Its world size is then a guess.
        has_several_nodes = any(mark in self.environ.get("SLURM_JOB_NODELIST", "") for mark in ",[")
        if has_several_nodes:
            return False
        tasks_here = self._number("SLURM_NTASKS") if self._number("SLURM_NNODES") == 1 else None
        return self.world_size in (1, tasks_here)

    def _number(self, *variables: str) -> int | None:
        return settings.number(self.environ, *variables)
