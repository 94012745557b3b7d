"""The user's state folder, and the secret that signs requests and replies."""

import contextlib
import os
from pathlib import Path

from dbgext.protocol.errors import DbgextError

TOKEN = "DBGEXT_TOKEN"
MIN_TOKEN_LENGTH = 16
_COPY_PREFIX = "key-from-token-"
_HOW_TO_MAKE = "Make one with: python -c 'import secrets; print(secrets.token_hex())'"


def state_folder() -> Path:
    if chosen := os.environ.get("DBGEXT_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "dbgext")


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # DBGEXT_DIR may name a folder with other uses, whose mode is not ours to change.
    if all(name.startswith("key") or name == "jobs" for name in os.listdir(folder)):
        with contextlib.suppress(OSError):
            folder.chmod(0o700)


def token_from_environment() -> bytes | None:
    token = os.environ.get(TOKEN, "").strip()
    if token and len(token) < MIN_TOKEN_LENGTH:
        raise DbgextError(f"DBGEXT_TOKEN is too short: it needs {MIN_TOKEN_LENGTH} characters. {_HOW_TO_MAKE}")
    return os.fsencode(token) or None


def load_secret(folder: Path) -> bytes:
    """DBGEXT_TOKEN if set, or else the key file, made on first use."""
    if token := token_from_environment():
        return token
    path = folder / "key"
    try:
        if not path.exists():
            _create_key(path, os.urandom(32).hex().encode())
        return read_key(path)
    except OSError as error:
        raise DbgextError(
            f"Cannot use the key {path}: {error.strerror}. Set DBGEXT_DIR to a folder that you can write."
        ) from None


def keep_copy(token: bytes, folder: Path) -> Path:
    """A private file with the token, for ranks that share the folder but do not inherit the variable.

    Its name is public, so it is random. The file is missing if the folder cannot be written.
    """
    for path in token_copies(folder):
        with contextlib.suppress(OSError, DbgextError):
            if read_key(path) == token:
                os.utime(path)  # Its age is that of its last use.
                return path
    path = folder / f"{_COPY_PREFIX}{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):
        _create_key(path, token)
    return path


def token_copies(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.name.startswith(_COPY_PREFIX)]
    except OSError:
        return []


def read_key(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        key = file.read(4096).strip()
    if hasattr(os, "geteuid") and (status.st_mode & 0o077 or os.geteuid() not in (0, status.st_uid)):
        raise DbgextError(f"Other users can read or change the key {path}. Delete it, and a new one is made.")
    if len(key) < MIN_TOKEN_LENGTH:
        raise DbgextError(f"The key {path} is damaged. Delete it, and a new one is made.")
    return key


def _create_key(path: Path, key: bytes) -> None:
    make_private(path.parent)
    draft = path.with_name(f"key.{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(key)
        # A link is atomic on NFS too: of many racing ranks one wins, and none reads half a key.
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
