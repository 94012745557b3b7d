"""Host names, host lists and ports."""

import itertools
import queue
import re
import socket
import threading
import time
from collections.abc import Iterable

from dbgext.protocol.errors import DbgextError

# A sidecar takes the first of these that is free, from its local rank on, so that a host list is enough to find it.
PORTS = range(9740, 9772)
MAX_HOSTS = 200_000

_RESOLVERS = 32
_MOST_RANGES = 8
_IPV4 = re.compile(r"(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(?:25[0-5]|2[0-4]\d|1?\d?\d)", re.ASCII)
_HOST = re.compile(r"(?:[\w.%-]|\[[\d,-]+\])+", re.ASCII)


def is_loopback(address: str) -> bool:
    return address in ("::1", "localhost") or bool(re.fullmatch(r"127(\.\d+){3}", address))


def split_host_port(text: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.%\w]+)\]|([\w.-]+)):(\d{1,5})", text, re.ASCII)
    return (match[1] or match[2], int(match[3])) if match and int(match[3]) < 65536 else None


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def expand_hosts(text: str) -> list[str]:
    """Slurm's `gpu[01-03,7],login` as names. Empty if the text is no host list."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:\[[\d,-]*\]|[^,])+", text):
        if re.fullmatch(r"[0-9a-fA-F:]{2,45}", pattern) and pattern.count(":") > 1:
            hosts.append(pattern)
            continue
        if not _HOST.fullmatch(pattern):
            return []
        if pattern.count("[") > _MOST_RANGES:
            raise DbgextError(f"A name in the host list has over {_MOST_RANGES} ranges. One host of the job is enough.")
        parts = [_numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", pattern))]
        hosts += ("".join(each) for each in itertools.islice(itertools.product(*parts), MAX_HOSTS + 1))
        if len(hosts) > MAX_HOSTS:
            raise DbgextError(f"The host list names over {MAX_HOSTS:,} hosts. One host of the job is enough.")
    return list(dict.fromkeys(hosts))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < MAX_HOSTS - len(numbers):
            raise DbgextError(f"Cannot read [{ranges[:40]}] in the host list. Write it like gpu[01-04,07].")
        numbers += (str(n).zfill(len(match[1])) for n in range(int(match[1]), int(match[2] or match[1]) + 1))
    return numbers


def resolve(names: Iterable[str], timeout: float) -> dict[str, list[str]]:
    """Each name's addresses, or none. The resolver has no timeout of its own, so it runs on threads."""
    found = {name: [name] if _IPV4.fullmatch(name) else [] for name in names}
    todo = [name for name, known in found.items() if not known]
    done: queue.SimpleQueue[tuple[str, list[str]]] = queue.SimpleQueue()

    def work(share: list[str]) -> None:
        for name in share:
            try:
                answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            except (OSError, ValueError):
                answers = []
            done.put((name, list(dict.fromkeys(str(answer[4][0]) for answer in answers))))

    for start in range(min(_RESOLVERS, len(todo))):
        threading.Thread(target=work, args=[todo[start::_RESOLVERS]], daemon=True).start()
    deadline = time.monotonic() + timeout
    for _ in todo:
        try:
            found.update([done.get(timeout=max(deadline - time.monotonic(), 0))])
        except queue.Empty:
            break
    return found
