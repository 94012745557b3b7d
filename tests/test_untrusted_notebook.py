"""A notebook from someone else: JupyterLab drops its style sheets and SVG, and each result must still read."""

import os

import pytest
from playwright.sync_api import expect

import dbgext
from dbgext.protocol.replies import Answer, Replies
from dbgext.results.samples import Samples
from tests.lab import Lab, browser_page, command, screenshot, wait_for_kernel
from tests.recordings import replayed
from tests.test_replays import SETTLED_S
from tests.test_snapshots import SAMPLE
from tests.test_traces import trace, write

pytestmark = pytest.mark.browser
THEMES = ["Light", "Dark"] if os.environ.get("SCREENSHOTS") else ["Light"]


def samples():
    """Rank 1 spends its time in `augment`."""
    names = ["main", "step", "augment", "forward"]
    frames = [{"function": name, "file": "/job/train.py", "line": line} for line, name in enumerate(names, 1)]

    def answer(rank, augmenting):
        counts = {2: augmenting, 3: 100 - augmenting}
        stacks = [{"thread": "main", "main": True, "frames": [0, 1, leaf], "count": n} for leaf, n in counts.items()]
        return Answer(rank, "node", 1, {"frames": frames, "stacks": stacks})

    return Samples(Replies([answer(0, 10), answer(1, 80)]), [1], all_threads=False)


def write_with_outputs(folder, results):
    """Nobody has signed it. Running a cell shows the same output again, trusted."""
    import nbformat

    cells = []
    for name, result in results.items():
        (folder / f"{name}.html").write_text(result._repr_html_())
        bundle = {"text/plain": repr(result), "text/html": result._repr_html_()}
        source = f"from IPython.display import HTML; HTML(filename='{name}.html')"
        cells.append(nbformat.v4.new_code_cell(source, outputs=[nbformat.v4.new_output("display_data", bundle)]))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "theirs.ipynb")


@pytest.mark.parametrize("theme", THEMES)
def test_drawings_give_way_to_text_until_the_notebook_is_trusted(theme, jobs):
    hung, saved = replayed("zoo/transitive_tp_dp", SETTLED_S), dbgext.connect(SAMPLE)
    results = {
        "sample": samples(),
        "profile": write(jobs.folder / "traces", a=trace(0), b=trace(1, work=800), c=trace(2)).profile(),
        "diagnose": hung.diagnose(),
        **{verb: getattr(saved, verb)() for verb in ("stacks", "collectives", "heatmap", "ranks", "net", "counters")},
    }
    write_with_outputs(jobs.folder, results)
    lab = Lab(jobs, f"JupyterLab {theme}")
    with browser_page(height=3000) as page:
        page.goto(f"{lab.url}lab/tree/theirs.ipynb?token=test")
        wait_for_kernel(page)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        output = {name: page.locator(".jp-OutputArea .dbgext").nth(number) for number, name in enumerate(results)}
        expect(output["counters"]).to_be_visible()
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        expect(page.locator(".jp-OutputArea :is(style, .dbgext svg)")).to_have_count(0)
        screenshot(page, f"untrusted-{theme}")

        # The style sheet of one trusted output reaches all the others on the page.
        page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 6")
        command(page, "notebook:run-cell")
        expect(page.locator(".jp-OutputArea style")).to_have_count(1)
        assert "80% +70% augment (train.py:3)" in " ".join(output["sample"].inner_text().split())
        assert output["sample"].inner_text().count("main (train.py:1)") == 2  # Once for each graph.
        assert "rank 1  ████" in output["profile"].inner_text()
        expect(output["profile"].locator(".timeline")).to_be_hidden()
        assert output["diagnose"].inner_text().splitlines()[2].startswith("rank 1 → rank 3")
        outer, inner = (output["stacks"].locator(".ranks").nth(depth).bounding_box()["x"] for depth in (0, 1))
        assert outer < inner

        command(page, "notebook:run-all-cells")
        for drawing in (".flames", ".timeline svg", ".box.culprit"):
            expect(page.locator(drawing).first).to_be_visible()
        expect(page.locator(".jp-OutputArea style")).to_have_count(len(results))
        expect(page.locator(".fallback:visible")).to_have_count(0)
        page.evaluate("document.querySelector('.jp-WindowedPanel-outer').scrollTop = 0")
        screenshot(page, f"trusted-{theme}")
