"""What `dbgext run` tells the ranks, through the environment. Light enough for every Python process to import."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

NAME = "DBGEXT_NAME"
BIND = "DBGEXT_BIND"
READ_ONLY = "DBGEXT_READ_ONLY"
POST_MORTEM = "DBGEXT_POST_MORTEM"
NUMERICS = "DBGEXT_NUMERICS"
HOLD = "DBGEXT_HOLD"
LAUNCH = "DBGEXT_LAUNCH"
PY_SPY = "DBGEXT_PY_SPY"
BLACK_BOX = "DBGEXT_BLACK_BOX"  # 0 switches it off.
FOLDER = "DBGEXT_DIR"
TOKEN_COPY = "DBGEXT_TOKEN_COPY"  # The job has a token. This file holds it, for ranks that do not inherit it.
GPU_TIMING = "TORCH_NCCL_ENABLE_TIMING"
OWNER = "DBGEXT_OWNER"  # Set by a rank, so that its children know that they are not ranks.
IN_GROUP = "DBGEXT_IN_GROUP"  # A rank's pid and world size, while it has a default group.
DEFAULT_HOLD_S = 600.0

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "torch.distributed.run", "torch.distributed.launch", "dbgext"}

given: dict[str, str] = {}  # Arguments of dbgext.start(), which win over the environment.


def get(variable: str) -> str:
    return given.get(variable) or os.environ.get(variable, "")


def keeps_black_box() -> bool:
    return get(BLACK_BOX) != "0"


def checks_numerics() -> bool:
    return get(NUMERICS) == "1"


def number(environ: Mapping[str, str], *variables: str) -> int | None:
    values = (environ.get(variable, "") for variable in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def local_rank(environ: Mapping[str, str]) -> int | None:
    return number(environ, "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def rank_from(environ: Mapping[str, str]) -> tuple[int, int] | None:
    """The rank and the world size, both from the same launcher. The size is 0 if it gives none."""
    for rank_variable, size_variable in zip(_RANK_VARIABLES, _SIZE_VARIABLES, strict=True):
        if (rank := number(environ, rank_variable)) is not None:
            return rank, number(environ, size_variable) or 0
    return None


def owner_mark() -> str:
    """This process and the variables that made it a rank. A launcher changes them for the ranks that it starts."""
    variables = (*_RANK_VARIABLES, "LOCAL_RANK", "TORCHELASTIC_RUN_ID")
    return f"{os.getpid()} " + ",".join(os.environ.get(variable, "") for variable in variables)


def looks_like_a_rank() -> bool:
    """Whether this process is a rank, as far as can be told before it calls init_process_group."""
    if rank_from(os.environ) is None or program(sys.orig_argv) in LAUNCHERS:
        return False
    if OWNER not in os.environ:
        return True
    owner_pid, _, owner_variables = os.environ[OWNER].partition(" ")
    pid, _, variables = owner_mark().partition(" ")
    if owner_pid == pid:
        return True  # The rank replaced itself with exec.
    return owner_variables != variables and not any("multiprocessing." in word for word in sys.orig_argv[:8])


def note_group_size(world_size: int | None) -> None:
    """The variable exists from the start: adding one is not safe once torch has threads that read the environment."""
    os.environ[IN_GROUP] = f"{os.getpid()} {world_size}" if world_size else ""


def is_helper_of_a_rank(world_size: int) -> bool:
    """Whether a group that this process joins only serves the rank that started it, as for `async_save`.

    A process that is alone in its own group and starts a larger one is a launcher.
    """
    pid, _, size = os.environ.get(IN_GROUP, "").partition(" ")
    return pid not in ("", str(os.getpid())) and (size != "1" or world_size == 1)


def program(command: list[str]) -> str:
    """The script or module that an interpreter runs, without its folder."""
    words = iter(command[1:])
    for word in words:
        if word in ("-W", "-X"):
            next(words, None)
        elif word == "-c":
            break
        elif not word.startswith("-"):
            return os.path.basename(word)
    return "python"
