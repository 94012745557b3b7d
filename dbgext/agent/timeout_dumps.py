"""Where torch writes its recorder when NCCL times out. By default, all of a user's jobs write the same files."""

import contextlib
import hashlib
import os

from dbgext.agent import rank, settings
from dbgext.protocol import channel
from dbgext.protocol.process import Process
from dbgext.protocol.registry import DUMPS, Registry
from dbgext.protocol.secret import state_folder

_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


def give_them_a_folder(backend: str) -> None:
    """Just before the first group. Not in `os.environ`, so whatever the job sets there wins."""
    if not rank.current or backend == "gloo" or not settings.keeps_black_box():
        return
    process = rank.current.process
    with contextlib.suppress(OSError):
        prefix = next(filter(None, map(os.environ.get, _VARIABLES)), None) or _redirect(process)
        rank.current.link.tell(channel.TIMEOUT_DUMP.encode({"path": os.path.abspath(f"{prefix}{process.rank}")}))


def _redirect(process: Process) -> str:
    # What all hosts of one attempt share.
    attempt = hashlib.sha256(repr((process.run, process.master, process.attempt)).encode()).hexdigest()[:8]
    folder = Registry(state_folder()).folder_of(process.job) / f"{DUMPS}-{attempt}"
    folder.mkdir(mode=0o700, exist_ok=True)
    prefix = str(folder / "comm_lib_trace_rank_")
    os.putenv(_VARIABLES[0], prefix)
    return prefix
