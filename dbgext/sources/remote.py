"""Finding a job over the network: from one `host:port`, a URL, or a host list."""

import html
import re
from collections.abc import Sequence
from dataclasses import asdict
from urllib.parse import urlsplit

from dbgext.protocol import addresses, store
from dbgext.protocol.attempts import current_processes
from dbgext.protocol.client import WRONG_SECRET, Client
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import Failure
from dbgext.protocol.fanout import Request, fan_out_whole
from dbgext.protocol.handlers import MEET
from dbgext.protocol.messages.network import StoreReply
from dbgext.protocol.process import Process, process_from
from dbgext.protocol.redaction import redact
from dbgext.protocol.registry import Registry
from dbgext.protocol.relaying import Router
from dbgext.protocol.survivors import without_killed_runs
from dbgext.protocol.wire import format_message
from dbgext.sources.base import Source
from dbgext.sources.checking import checking_client
from dbgext.sources.debug_server import DebugServerSource, StoreSource
from dbgext.sources.live import LiveSource

_DEBUG_KEY = re.compile(r"debug_server/rank(\d+)")
_DEBUG_LINE = re.compile(r"debug_server/rank(\d+): b(?:'|&#39;)(http://[^'&<\s]+)")
_PROBLEMS = {
    "refused": "refuses connections. Check the port, and that the job still runs",
    "dropped": "does not answer. A firewall may drop the port; from outside the cluster, use ssh -L",
    "unreachable": "cannot be reached from this host. From outside the cluster, use ssh -L",
    "silent": "accepts a connection and stays silent. Its process may be stopped; try another rank",
    "foreign": "speaks another protocol. Give the port of a rank, of the job's store, or of torch's debug server",
}
_MOST_ASKED = 64
_MOST_INTRODUCED = 1000


class Seeds:
    """Sidecars that tell of the job's other processes, for a client that cannot read its registry."""

    def __init__(self, client: Client, found: list[Process], timeout: float) -> None:
        self._client, self._timeout = client, timeout
        self._known = {process.address_label: process for process in found}
        self._reached = {process.address_label: process.reached_at for process in found}

    def processes(self) -> list[Process]:
        alive = [process for process in self._known.values() if process.exit is None]
        by_host = {p.host_key: p for p in sorted(alive, key=lambda p: (p.address_label in self._reached, -p.rank))}
        seeds = [process for process in by_host.values() if process.address_label in self._reached][:_MOST_ASKED]
        # Where the master cannot be reached, this is how the sidecars learn of each other.
        others = (
            [asdict(process) for process in alive[:_MOST_INTRODUCED] if not process.trouble] if len(seeds) > 1 else []
        )
        meeting = MEET({"wants_all": True, "may_ask": True, "processes": others})
        replies = self._client.ask(seeds, meeting, self._timeout)
        if replies.interrupted:
            raise Interruption
        if not replies.answers:
            replies = self._client.ask(alive[:_MOST_ASKED], meeting, self._timeout)
        told = [process_from(record) for answer in replies.answers for record in answer.body["processes"]]
        self._known = {process.address_label: process for process in current_processes([*self._known.values(), *told])}
        for label, process in self._known.items():
            process.reached_at = self._reached.get(label)
        return without_killed_runs(self._client, list(self._known.values()), self._timeout)


def open_hosts(hosts: list[str], name: str | None, registry: Registry, timeout: float) -> Source | None:
    """None if not one of the names is a host."""
    resolved = {host: found for host, found in addresses.resolve(hosts, timeout / 2).items() if found}
    if not resolved:
        return None
    client = checking_client(registry)
    found, problems = client.identify(
        [(each, port) for each in resolved.values() for port in addresses.PORTS], min(timeout / 2, 2)
    )
    if not found:
        ports = f"ports {addresses.PORTS[0]}-{addresses.PORTS[-1]}"
        why = (
            f"A rank is there, but {WRONG_SECRET}"
            if WRONG_SECRET in problems
            else "Check that the job runs under `dbgext run`, and that a firewall lets these ports through"
        )
        raise DbgextError(f"No rank answers on {ports} of {', '.join(list(resolved)[:4])}. {why}.")
    return _from_sidecars(client, [process for process in found if name in (None, process.job)] or found, timeout)


def _from_sidecars(client: Client, found: list[Process], timeout: float) -> Source:
    if len(names := sorted({process.job for process in found})) > 1:
        raise DbgextError(f"Several jobs run there: {', '.join(names)}. Choose one, as in {names[0]}@HOSTS.")
    return LiveSource(names[0], Seeds(client, found, min(timeout, 3)).processes, Router(client))


def open_via(via: str, name: object, registry: Registry, timeout: float) -> Source:
    """The whole job of the sidecar at this port, which passes every request on."""
    if not (endpoint := addresses.split_host_port(via)):
        raise DbgextError(f"Cannot read --via {via[:80]!r}. Give the HOST:PORT of one rank, like localhost:9740.")
    if not (found := addresses.resolve([endpoint[0]], timeout)[endpoint[0]]):
        raise DbgextError(f"The name {endpoint[0]!r} does not resolve. Check its spelling, or give an address.")
    client = checking_client(registry)
    identified, problems = client.identify([(found, endpoint[1])], timeout)
    if not identified:
        hint = "" if problems[0] == WRONG_SECRET else f". Forward it to a rank's port, such as {addresses.PORTS[0]}"
        raise DbgextError(f"No rank answers at --via {via}: {problems[0]}{hint}.")
    (door,) = identified
    if name not in (None, "", door.job):
        raise DbgextError(f"--via {via} leads to the job {door.job}, not to {name}. Leave out --job.")

    def list_processes() -> list[Process]:
        replies = client.ask([door], MEET({"wants_all": True, "may_ask": True}), timeout)
        if replies.interrupted:
            raise Interruption
        if not replies.answers:
            why = replies.failures[door.rank]
            raise DbgextError(f"Rank {door.rank} at --via {via} failed: {why}. Forward the port to another rank.")
        return [process_from(record) for record in replies.answers[0].body["processes"]]

    return LiveSource(door.job, list_processes, Router(client, door))


def open_address(host: str, port: int, is_http: bool, registry: Registry, timeout: float) -> Source:
    where = addresses.join_host_port(host, port)
    if not (found := addresses.resolve([host], timeout)[host]):
        raise DbgextError(f"The name {host!r} does not resolve. Check its spelling, or give an address.")
    # The store first: HTTP would make it log a warning in the job.
    how = "http" if is_http else store.probe(found, port, timeout / 2)
    if how == "ok":
        return _from_store(host, found, port, registry, timeout)
    may_be_http = how in ("http", "silent", "foreign")
    if may_be_http and (source := _from_http(where, found, port, registry, timeout if is_http else timeout * 0.45)):
        return source
    raise DbgextError(f"{where} {_PROBLEMS.get(how, _PROBLEMS['foreign'])}.")


def _from_store(host: str, found: list[str], port: int, registry: Registry, timeout: float) -> Source:
    names = {host, *found}
    for job in registry.names():
        masters = {process.master for process in registry.processes(job) if process.may_be_alive()}
        if any(at == port and names.intersection([name, *addresses.resolve([name], 1)[name]]) for name, at in masters):
            return LiveSource.from_registry(registry, job)
    client = checking_client(registry)
    beside, _ = client.identify([(found, each) for each in addresses.PORTS], min(timeout / 4, 1))
    if own := [process for process in beside if process.master[1] == port]:
        return _from_sidecars(client, own, timeout)
    source = StoreSource(addresses.join_host_port(host, port), found, port)
    items = source.read({"filter": "debug_server/rank", "most": store.MAX_KEYS}, timeout)["items"]
    urls = {int(match[1]): url for key, url, _ in items if (match := _DEBUG_KEY.search(key))}
    return DebugServerSource(source.name, urls, source.read) if urls else source


def _from_http(where: str, found: list[str], port: int, registry: Registry, timeout: float) -> Source | None:
    def get(path: str) -> tuple[int, dict[str, str], str]:
        request = Request(found, port, lambda: format_message(f"GET {path} HTTP/1.1", {"Host": where}, b""))
        (outcome,) = fan_out_whole([request], timeout)
        if isinstance(outcome, Failure):
            how = outcome.code.value if outcome.code.value in _PROBLEMS else "foreign"
            raise DbgextError(f"{where} {_PROBLEMS[how]}.")
        return outcome.status, outcome.headers, outcome.body.decode(errors="replace")

    status, headers, page = get("/tcpstore")
    if "dbgext" in headers.get("www-authenticate", ""):
        client = checking_client(registry)
        identified, problems = client.identify([(found, port)], timeout)
        if not identified:
            raise DbgextError(f"{where} is a rank, but {problems[0]}.")
        return _from_sidecars(client, identified, timeout)
    if status == 200 and (urls := {int(rank): url for rank, url in _DEBUG_LINE.findall(page)}):
        return DebugServerSource(
            where, urls, lambda params, _: _store_page(get("/tcpstore")[2], params.get("filter", ""))
        )
    if "dump_traceback" in get("/handler/")[2]:
        raise DbgextError(
            f"{where} is one rank of torch's debug server. Give the job's store or front end, or all ranks' URLs."
        )
    return None


def _store_page(page: str, containing: str) -> StoreReply:
    """The store as torch's front end prints it, with values cut short."""
    lines = re.findall(
        r"^\s*(\S.*?): b(?:['\"]|&#3[49];)(.*?)(?:['\"]|&#3[49];)?$", page.partition("<pre>")[2], re.MULTILINE
    )
    items: list[tuple[str, str, int | None]] = [
        (html.unescape(key), "<bytes>" if "\\x" in value else redact(key, html.unescape(value)), None)
        for key, value in lines
    ]
    chosen = [item for item in items if containing in item[0]]
    return {"items": chosen, "count": len(chosen), "joined": store.joined_ranks(key for key, _ in lines)}


def open_urls(urls: Sequence[str], registry: Registry, timeout: float) -> Source:
    """One base URL for each rank, in rank order."""
    if not urls or not all(isinstance(url, str) for url in urls):
        raise DbgextError("A list as target holds one URL for each rank, like ['http://node1:41000', …].")
    by_rank = {rank: url if "//" in url else f"http://{url}" for rank, url in enumerate(urls)}
    source = DebugServerSource(f"{len(urls)} URLs", by_rank, None)
    if endpoint := source.first_sidecar(timeout):
        return open_address(*endpoint, True, registry, timeout)
    return source


def split_url(url: str) -> tuple[str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname:
            return parts.hostname, parts.port or 80
    except ValueError:
        pass
    raise DbgextError(f"Cannot use the URL {url[:80]!r}. Write it like http://node1:25999.")
