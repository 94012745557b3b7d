"""How a rank is set up: versions, variables, interfaces, devices and its script. Secrets do not leave here."""

import contextlib
import glob
import hashlib
import os
import re

from dbgext.protocol import procfs
from dbgext.protocol.messages.channel import RankSetup
from dbgext.protocol.redaction import redact
from dbgext.sidecar.listening import interface_addresses

_VARIABLES = re.compile(
    r"(NCCL|RCCL|GLOO|TORCH|PYTORCH|MASTER|CUDA|HIP|ROCR|UCX|FI|CCL)_|TORCH(DYNAMO|INDUCTOR)_"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)$|OMP_NUM_THREADS$|LD_(LIBRARY_PATH|PRELOAD)$"
)
_MAX_SCRIPT_BYTES = 16 * 1024 * 1024


def describe(pid: int, inside: RankSetup | None) -> dict[str, str]:
    """`inside` is what the agent said, if it could. /proc has the environment only as it was at the start."""
    environ = (
        (inside and inside["environ"]) or procfs.environ(pid) or os.environ
    )  # Ours is a copy, and outlasts the rank.
    found = {name: redact(name, value)[:1000] for name, value in sorted(environ.items()) if _VARIABLES.match(name)}
    found |= _versions_from_outside(pid) | (inside["facts"] if inside else {})
    found["interfaces"] = " ".join(sorted({name for name, _ in interface_addresses()}))
    found["devices"] = _devices()
    if digest := _script_hash(pid, inside["script"] if inside else None):
        found["script hash"] = digest
    return found


def _versions_from_outside(pid: int) -> dict[str, str]:
    found = {}
    maps = procfs.read_text(f"/proc/{pid}/maps")
    if library := re.search(r"(/.*/torch)/lib/libtorch", maps):
        version = re.search(r"__version__ = .([^'\"]+)", procfs.read_text(f"{library[1]}/version.py"))
        found["torch"] = version[1] if version else "?"
    if python := re.search(r"python(3\.\d+)", maps):
        found["python"] = python[1]
    return found


def _devices() -> str:
    """From the driver's files: asking CUDA would start it in the rank."""
    cards = [
        procfs.read_text(path).partition("\n")[0].partition(":")[2].strip()
        for path in glob.glob("/proc/driver/nvidia/gpus/*/information")
    ]
    counted = [f"{cards.count(model)}× {model}" for model in sorted(set(cards))]
    return ", ".join(counted + sorted(map(os.path.basename, glob.glob("/sys/class/infiniband/*")))) or "none"


def _script_hash(pid: int, script: str | None) -> str | None:
    script = script or next((word for word in procfs.command(pid)[1:] if word.endswith(".py")), None)
    with contextlib.suppress(OSError):
        if script:
            with open(os.path.join(f"/proc/{pid}/cwd", script), "rb") as file:
                return hashlib.sha256(file.read(_MAX_SCRIPT_BYTES)).hexdigest()[:12]
    return None
