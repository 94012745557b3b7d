"""Host-by-host reachability, as a plotly figure and as text."""

from typing import TYPE_CHECKING, NamedTuple

from dbgext.analysis.hangs.network import Network
from dbgext.protocol.addresses import join_host_port
from dbgext.tables.rows import (
    ProbeRow,
    StuckRow,
    rows,
)
from dbgext.views import terminal
from dbgext.views.figures import THEME, inked, plotly_text, stepped_scale, title_of
from dbgext.views.terminal import Block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

STORE = "the store"
_MOST_HOSTS = 32
_STYLES = {"": "rgba(0,0,0,0)", "ok": "#cfe3f0", "some": "#f0e442", "cut": "#d55e00"}


class Cell(NamedTuple):
    state: str  # A key of _STYLES.
    label: str
    details: list[str]


Cells = dict[tuple[str, str], Cell]
_NOT_PROBED = Cell("", "", ["not probed"])


def _cells(network: Network) -> Cells:
    cells: Cells = {}
    probes = network.probes[network.probes["to"] == "sidecar"]
    for _, pair in probes.groupby(["from_host", "to_host"]):
        tried = rows(pair, ProbeRow)
        details = [f"{p.address} ({p.interface or '?'}): {p.result}" for p in tried]
        failed = [probe for probe in tried if probe.result != "ok"]
        if 0 < len(failed) < len(tried):
            cell = Cell("some", f"not on {failed[0].interface or failed[0].address}", details)
        else:
            cell = Cell("cut", failed[0].result, details) if failed else Cell("ok", "ok", details)
        cells[tried[0].from_host, tried[0].to_host] = cell
    for hosts, address in network.cuts().items():
        details = [*(cells[hosts].details if hosts in cells else []), f"the job uses {address}, and gets no answer"]
        cells[hosts] = Cell("cut", f"cut on {network.interface_of(hosts[1], address)}", details)
    for process in network.all:
        if process.store != "none" and cells.get((process.host, STORE), _NOT_PROBED).state != "cut":
            details = [f"{join_host_port(process.master, process.port)}: {process.store}"]
            cells[process.host, STORE] = Cell("ok" if process.store == "ok" else "cut", process.store, details)
    return cells


def _hosts(network: Network, cells: Cells) -> list[str]:
    troubled = [host for pair, cell in cells.items() if cell.state == "cut" for host in pair if host != STORE]
    every = list(dict.fromkeys([*network.hosts, *(end for _, end in cells if end != STORE)]))
    return every if len(every) <= _MOST_HOSTS else list(dict.fromkeys(troubled + every))[:_MOST_HOSTS]


def headline(network: Network, is_whole: bool) -> str:
    """`is_whole` says that every rank has answered."""
    cells, hosts = _cells(network), network.hosts
    if cut := [f"{start} cannot reach {end}" for (start, end), cell in cells.items() if cell.state == "cut"]:
        return "; ".join(cut[:3]) + (f"; and {len(cut) - 3} more." if len(cut) > 3 else ".")
    if not hosts:
        return "No rank has answered."
    if len(hosts) < 2:
        return "The job has one host." if is_whole else "The ranks that answered are on one host."
    probed = {start for start, end in cells if end != STORE}
    if unprobed := len(set(hosts) - probed):
        return f"No cut is seen, but {unprobed} of {len(hosts)} hosts had no live rank, or no live peer to probe."
    partly = ", but not on every interface" if any(cell.state == "some" for cell in cells.values()) else ""
    return f"All {len(hosts)} hosts {'' if is_whole else 'that answered '}reach each other{partly}."


def details(network: Network) -> list[str]:
    troubled = sorted(
        (cell.state, *hosts, cell.details) for hosts, cell in _cells(network).items() if cell.state != "ok"
    )
    lines = [f"{start} → {end}: {'; '.join(said)}" for _, start, end, said in troubled[:12]]
    on_loopback = dict.fromkeys(process.host for process in network.on_loopback() if process.chosen)
    lines += [f"{host} listens for its peers on loopback" for host in on_loopback if len(network.hosts) > 1][:4]
    for each in rows(network.stuck.head(12), StuckRow):
        how = (
            "is still connecting to" if each.state == "connecting" else f"has {each.unsent:,} bytes stuck on the way to"
        )
        lines.append(f"rank {each.rank} {how} {join_host_port(each.address, each.port)} ({each.to_host})")
    return lines


def as_blocks(network: Network, is_whole: bool) -> list[Block]:
    cells = _cells(network)
    hosts = _hosts(network, cells)
    matrix = [
        [start, *(cells.get((start, end), _NOT_PROBED).label or "·" for end in [*hosts, STORE])] for start in hosts
    ]
    return [
        terminal.styled(headline(network, is_whole), terminal.HEADLINE),
        terminal.table(["from \\ to", *hosts, STORE], matrix) if hosts else "",
        "\n".join(details(network)),
    ]


def as_figure(network: Network, is_whole: bool) -> "Figure":
    import plotly.graph_objects as go

    cells = _cells(network)
    hosts = _hosts(network, cells)
    grid = [[cells.get((start, end), _NOT_PROBED) for end in [*hosts, STORE]] for start in hosts]
    states = list(_STYLES)
    heatmap = {
        "type": "heatmap",
        "z": [[states.index(cell.state) for cell in row] for row in grid],
        "text": [[plotly_text(cell.label) for cell in row] for row in grid],
        "hovertext": [["<br>".join(map(plotly_text, cell.details)) for cell in row] for row in grid],
        "texttemplate": "%{text}",
        "hoverinfo": "text",
        "xgap": 2,
        "ygap": 2,
    }

    def axis(title: str, labels: list[str]) -> dict[str, object]:
        ticks: dict[str, object] = {
            "tickvals": list(range(len(labels))),
            "ticktext": [inked(plotly_text(label)) for label in labels],
        }
        return ticks | {
            "title": {"text": inked(title), "standoff": 12},
            "automargin": True,
            "showgrid": False,
            "zeroline": False,
        }

    title = [f"<b>{plotly_text(headline(network, is_whole))}</b>", *map(plotly_text, details(network)[:3])]
    layout = {
        "title": title_of(title, size=13),
        "xaxis": axis("to", [*hosts, STORE]),
        "yaxis": axis("from", hosts) | {"autorange": "reversed"},
        "height": 210 + 30 * len(hosts),
        "margin": {"t": 110},
    }
    return go.Figure({"data": [heatmap | stepped_scale(list(_STYLES.values()))], "layout": THEME | layout})
