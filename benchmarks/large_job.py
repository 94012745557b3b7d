"""Each verb on 10,000 and 100,000 simulated ranks, as a whole process, and the heatmap in Chromium.

The ranks and their relays share this machine's cores with the client, so the timeout is long.
"""

import json
import os
import resource
import statistics
import sys
import time

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from benchmarks.timing import conclude, measured, report, scratch_jobs
from tests.harness import DBGEXT
from tests.lab import browser_page
from tests.mesh.layout import of_about
from tests.simulated_ranks import simulated_job

SIZES = [int(size) for size in os.environ.get("SIZES", "10000 100000").split()]
DRAWINGS = 15
TARGETS = {"stacks": (20, 1000), "diagnose": (30, 2000)}
# The least that any verb does: it finds the job, and hears from every rank. It makes no table.
BARE_STATUS = """
from dbgext.protocol.handlers import STATUS
from dbgext.sources.discovery import open_target
print(len(open_target("large", 50, None).ask(STATUS({"last": 1}), None, 50).answers))
"""


VERBS = ("stacks", "diagnose", "heatmap", "collectives", "ranks")


def answers(layout):
    return {
        "stacks": f"Rank {layout.absent} is at data.py:77",
        "diagnose": f"wait for rank {layout.absent}, which is blocked in queue.get (data.py:77)",
        "heatmap": f"rank {layout.absent} ",
        "collectives": f"rank {layout.mismatched} issued broadcast",
        "ranks": "unreachable",
    }


def timed(command):
    """Its seconds, those of its own CPU time, its memory and its output. The simulated ranks are another process's."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    took, memory, text = measured(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return took, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, memory, text


def time_to_draw(page, path):
    page.goto("about:blank")
    began = time.perf_counter()
    page.goto(path.as_uri())
    page.wait_for_selector(".hm image", state="attached")
    page.evaluate("new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)))")
    return time.perf_counter() - began


def draw(path):
    """In turns with the smallest figure, whose time is that of loading plotly itself."""
    smallest = path.with_name("four_cells.html")
    go.Figure(go.Heatmap(z=[[0, 1], [2, 3]])).write_html(smallest)
    with browser_page() as page:
        pairs = [(time_to_draw(page, smallest), time_to_draw(page, path)) for _ in range(DRAWINGS)]
        assert "culprit" in page.inner_text("body")
    peer, ours = map(statistics.median, zip(*pairs, strict=True))
    figure = f"{ours / peer:.2f}× a figure of four cells: {ours:.2f} s against {peer:.2f} s"
    report("its heatmap in Chromium", figure, "1.3×", ours <= 1.3 * peer)
    size = (len(path.read_bytes()) - len(get_plotlyjs().encode())) / 1e6
    report("that page", f"{ours:.2f} s, {size:.2f} MB beside plotly", "2 s, 2 MB", ours <= 2 and size < 2)


def main(verbs):
    figures = {}
    for size in SIZES:
        with scratch_jobs() as jobs, simulated_job("mesh", size, None):
            layout = of_about(size)
            first = measured([*DBGEXT, "jobs", "--json"])
            assert json.loads(first[2])["rows"][0]["ranks"] == layout.size
            print(f"jobs, {size:,} ranks: {first[0]:.1f} s to index them, then {measured([*DBGEXT, 'jobs'])[0]:.1f} s")
            bare, own, memory, text = timed([sys.executable, "-c", BARE_STATUS])
            assert int(text) == layout.size
            print(
                f"a bare status request, {size:,} ranks: {bare:.1f} s, {own:.1f} s of the client's CPU, {memory:.0f} MB"
            )
            for verb in verbs:
                options = ["--output", jobs.folder / "heatmap.html"] * (verb == "heatmap")
                took, own, memory, text = timed([*DBGEXT, verb, "--job", "large", "--timeout", 50, *options])
                assert answers(layout)[verb] in text, text
                figures[verb, size], figure = (
                    (took, memory),
                    f"{took:.1f} s, {own:.1f} s of the client's CPU, {memory:.0f} MB",
                )
                if size == 100_000 and verb == "diagnose":
                    report("diagnose ÷ a bare status request", f"{took / bare:.2f}×", "1.5×", took <= 1.5 * bare)
                if size == 100_000 and (target := TARGETS.get(verb)):
                    is_met = took <= target[0] and memory <= target[1]
                    report(f"{verb}, {size:,} ranks", figure, f"{target[0]} s, {target[1]} MB", is_met)
                else:
                    print(f"{verb}, {size:,} ranks: {figure}", flush=True)
            if size == SIZES[-1] and "heatmap" in verbs:
                draw(jobs.folder / "heatmap.html")
    for verb in verbs if SIZES[-1] == 10 * SIZES[0] else []:
        growth = [large / small for small, large in zip(*(figures[verb, size] for size in SIZES), strict=True)]
        report(
            f"{verb}, ten times the ranks",
            "{:.1f}× the time, {:.1f}× the memory".format(*growth),
            "12×",
            max(growth) <= 12,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or VERBS)
    conclude()
