"""The options of `dbgext run`, for ranks whose launcher forwards only some variables to other hosts.

DeepSpeed forwards a few prefixes, and `mpirun -x PYTHONPATH` one name. Whatever starts the agent has forwarded
PYTHONPATH, so the options travel there too, as an entry that names no folder: `/dbgext-options/VARIABLE=VALUE/…/end`.
Launchers put it on command lines, so it holds no secret, and nothing that a shell or pdsh would expand.

Every Python process under `dbgext run` imports this, before it is safe to import more than `os`.
"""

import os

from dbgext.agent import settings

_START = "/dbgext-options/"  # boot/sitecustomize.py has it too.
_END = "/end"
_ESCAPE = "+"
_BOOT = os.path.join("dbgext", "agent", "boot")


def path_entry(variables: dict[str, str]) -> str:
    pairs = [f"{variable}={_escaped(value)}" for variable, value in variables.items()]
    return _START + "/".join(pairs) + _END


def restore() -> None:
    """Put back the variables that the launcher has dropped. One that the job's own scripts have set stays."""
    for variable, value in _forwarded().items():
        if not os.environ.get(variable):
            os.environ[variable] = value


def are_options_lost() -> bool:
    """After `restore`: whether the start-up hook has come here without them."""
    has_hook = any(os.path.normpath(entry).endswith(_BOOT) for entry in _python_path())
    return has_hook and settings.LAUNCH not in os.environ


def _python_path() -> list[str]:
    return os.environ.get("PYTHONPATH", "").split(os.pathsep)


def _forwarded() -> dict[str, str]:
    """Those of the innermost `dbgext run`. Nothing if its entry is damaged: the missing part may be --read-only."""
    entry = next((entry for entry in _python_path() if entry.startswith(_START)), "")
    if not entry.endswith(_END):
        return {}
    pairs = entry.removeprefix(_START).removesuffix(_END).split("/")
    try:
        escaped = dict(pair.split("=") for pair in pairs)
        return {variable: _unescaped(value) for variable, value in escaped.items()}
    except ValueError:
        return {}


def _escaped(value: str) -> str:
    def spelled(byte: int) -> str:
        is_plain = bytes([byte]).isalnum() or byte in b"_.-"
        return chr(byte) if is_plain else f"{_ESCAPE}{byte:02x}"

    return "".join(map(spelled, os.fsencode(value)))


def _unescaped(text: str) -> str:
    first, *rest = text.split(_ESCAPE)
    parts = [bytes.fromhex(part[:2]) + part[2:].encode() for part in rest]
    return first + os.fsdecode(b"".join(parts))
