"""The JupyterLab extension and the dashboard, in a real browser. One server and one hung job serve them all."""

import json
import re
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

import dbgext
from tests.harness import ROOT, TESTS, cli, jobs_in, wait_for
from tests.lab import (
    Lab,
    browser_page,
    button,
    click_cell,
    collect_errors,
    command,
    enter,
    in_kernel,
    page_beside,
    reload_with,
    saved_cells,
    screenshot,
    wait_for_kernel,
)

pytestmark = pytest.mark.browser

PLOTLYS_OWN = "(node) => Boolean(node.closest('.modebar, .plot-img'))"
# Not from dbgext: from ipywidgets and the debugger when a kernel goes, and from Notebook 7 as it starts.
NOT_OURS = re.compile(
    r"reading 'kernel'.*\n.*/@jupyter-widgets/|(restore the file browser|reading 'schema').*\n.*/notebook_core"
    r"|^Could not restore the debugger state"
)
THREADS = "import threading; print('threads:', sorted(t.name for t in threading.enumerate() if 'dbgext' in t.name))"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("lab")) as started:
        yield started


@pytest.fixture(scope="module")
def lab(jobs):
    job = jobs.start(
        jobs.write((ROOT / "dbgext/launching/demos/mismatch.py").read_text()), 4, name="train", torchrun=True
    )
    lab = Lab(jobs)
    job.wait_until_hung()
    return lab


@pytest.fixture
def page(lab):
    with browser_page(width=1366, height=860) as page:
        errors = collect_errors(page)
        page.on("dialog", lambda dialog: (errors.extend([dialog.message] * (dialog.type == "alert")), dialog.accept()))
        yield page
        assert [error for error in errors if not NOT_OURS.search(error)] == []
        page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")


def test_from_the_panel_to_a_rank_to_its_console_and_to_evidence_that_stays(jobs, lab, page):
    lab.write("panel", [""])
    page.goto(f"{lab.url}lab/workspaces/panel?token=test")
    page.locator(".dbgext-status").click()
    panel = page.locator("#dbgext-panel")
    expect(panel).to_contain_text("Open a notebook")
    command(page, "docmanager:open", path="panel.ipynb")
    job = panel.get_by_role("region", name="train")
    expect(job).to_contain_text("HUNG")
    expect(page.locator(".dbgext-status")).to_have_text("dbgext: train hung")

    for name, shows in [("Stacks", ".branch.odd"), ("Heatmap", ".jp-RenderedPlotly")]:
        button(job, name).click()
        expect(page.locator(f".jp-OutputArea {shows}")).to_be_visible()
    click_cell(page, row=1)
    card = page.get_by_role("dialog", name="Rank 1")
    expect(card).to_contain_text("dist.all_reduce(metric")
    screenshot(page, "card")
    button(card, "Open pdb on rank 1").click()
    expect(page.locator(".dbgext-console-tab .dbgext-locals")).to_contain_text("'reduce'")
    page.locator(".lm-TabBar-tab", has_text="pdb 1: train").locator(".lm-TabBar-tabCloseIcon").click()
    page.keyboard.press("Control+Shift+C")
    page.keyboard.type("Diagnose the Job")
    expect(page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text("Diagnose the Job")
    page.keyboard.press("Enter")
    expect(page.locator(".jp-OutputArea .banner.hung")).to_be_visible()
    sources = ["%load_ext dbgext\n%dist_stacks --job train", "%dist_heatmap --job train", "%dist_diagnose --job train"]
    assert [cell.source for cell in saved_cells(page, jobs, "panel")] == sources

    button(job, re.compile("^rank 2: culprit")).press("Enter")
    expect(button(job, "Console")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    console = page.locator(".dbgext-console-tab .dbgext-console")
    enter(console, "p config")
    expect(console.get_by_role("log")).to_contain_text("{'metrics': 'gather'}")
    page.evaluate("document.querySelector('.jp-WindowedPanel-outer').scrollTop = 0")
    screenshot(page, "panel")
    page.locator(".lm-TabBar-tab", has_text="pdb 2: train").locator(".lm-TabBar-tabCloseIcon").click()
    wait_for(lambda: cli("pdb", "--job", "train", "--rank", 2, "-c", "p 1").returncode == 0, "the console to be free")

    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    expect(panel).to_contain_text("Open a notebook")
    (jobs.folder / "mailed.ipynb").write_bytes((jobs.folder / "panel.ipynb").read_bytes())
    page.goto(f"{lab.url}lab/workspaces/mailed?token=test")
    expect(page.locator(".jp-Launcher")).to_be_visible()
    never = {"shouldStart": False, "canStart": False}
    command(page, "docmanager:open", path="mailed.ipynb", kernelPreference=never)
    expect(page.locator(".jp-OutputArea .branch.odd")).to_contain_text("dist.all_gather(parts, metric)")
    page.locator(".jp-RenderedPlotly").hover()  # Until then, it may show the picture that plotly saved.
    expect(page.locator(".jp-RenderedPlotly")).to_contain_text("culprit ▶ 2")
    expect(button(page, "Zoom")).to_have_count(1)
    expect(button(page, re.compile("Share chart"))).to_have_count(0)
    expect(page.locator(".jp-OutputArea .banner")).to_contain_text("HUNG")
    assert page.request.get(f"{lab.url}api/kernels?token=test").json() == []


def test_the_panel_and_a_console_through_a_busy_kernel_a_restart_and_a_reload(jobs, lab, page):
    lab.open(page, "busy", ["import sys, time\nsys.modules['dbgext'] = None\n'without' * 2"])
    expect(page.locator(".jp-OutputArea")).to_contain_text("withoutwithout")
    command(page, "dbgext:show")
    expect(page.locator("#dbgext-panel")).to_contain_text("This kernel cannot load dbgext")
    page.locator(".cm-content").first.fill("del sys.modules['dbgext']; print('busy' * 2); time.sleep(600)")
    command(page, "notebook:run-all-cells")
    expect(page.locator(".jp-OutputArea")).to_contain_text("busybusy")
    button(page, "Try again").click()
    job = page.locator("#dbgext-panel").get_by_role("region", name="train")
    expect(job).to_contain_text("HUNG")
    command(page, "dbgext:console", job="train", rank=1)
    console = page.locator(".dbgext-console-tab .dbgext-console")
    enter(console, "p 6 * 7")
    expect(console.get_by_role("log")).to_contain_text("42")

    page.evaluate("[...jupyterapp.shell.widgets('main')].find((w) => w.sessionContext).sessionContext.restartKernel()")
    expect(console).to_contain_text("The kernel has gone")
    expect(job).to_contain_text("HUNG")
    page.reload()
    expect(job).to_contain_text("HUNG")


def test_the_dashboard(jobs, lab, page):
    lab.open(page, "dashboard", ["%load_ext dbgext\n%dist_dashboard --job train --interval 0.5"])
    board, detail = page.locator(".dbgext-board"), page.get_by_label("The selected rank")
    expect(board.locator(".banner.hung")).to_contain_text("rank 2 calls all_gather")
    expect(board.locator("button.tile.culprit")).to_have_text("▶ 2")
    board.locator("summary").first.click()
    shown = board.get_by_role("status").text_content()
    button(board, "Refresh").click()
    expect(board.get_by_role("status")).not_to_have_text(shown)
    expect(board.locator("details[open]")).to_have_count(1)
    for tab, says in [("Store", "Joined: ranks 0-3"), ("Counters", "calls/s"), ("Profile", "Profile for 3 s")]:
        board.get_by_role("tab", name=tab).click()
        expect(board.get_by_role("tabpanel")).to_contain_text(says)

    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    button(board, re.compile("^rank 1, .* #7")).click()
    expect(detail).to_contain_text("this rank: all_reduce")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(detail).to_contain_text(re.compile("Rank 2.*#7.*this rank: all_gather.*dist.all_gather", re.S))
    screenshot(page.locator(".jp-OutputArea-output").first, "dashboard")

    button(board, "Pause").click()
    expect(board.get_by_role("status")).to_have_text("paused")
    saved_cells(page, jobs, "dashboard")
    reload_with(page, board)
    wait_for_kernel(page)
    expect(button(board, re.compile("^rank 2, .* #7"))).to_have_attribute("aria-pressed", "true")
    expect(board.get_by_role("status")).to_have_text("paused")
    button(board, "Resume").click()
    expect(board.get_by_role("status")).to_contain_text("updated")
    button(board, "Pin").click()
    expect(page.locator(".pin .heatmap")).to_be_visible()

    button(detail, "Open pdb on rank 2").click()
    enter(console := page.locator(".dbgext-console"), "p config")
    expect(console.get_by_role("log")).to_contain_text("'gather'")
    assert "dbgext-dashboard" in in_kernel(page, THREADS)
    button(board, "Close").click()
    expect(board).to_have_count(0)
    wait_for(lambda: "threads: []" in in_kernel(page, THREADS), "the polling to stop")
    pinned = saved_cells(page, jobs, "dashboard")[0].outputs[-1].data
    assert "this rank: all_gather" in pinned["text/html"]
    assert "HUNG" in pinned["text/plain"]


def test_a_watched_job_that_hangs_recovers_restarts_and_ends(jobs, lab, page):
    job = jobs.start(TESTS / "stalling.py", name="night").wait_for_log("READY")
    cells = ["%load_ext dbgext\n%dist_watch --job night --after 2", "%dist_dashboard --job night --interval 0.5"]
    lab.open(page, "watch", cells)
    board, log = page.locator(".dbgext-board"), page.locator(".jp-OutputArea").first
    expect(page.locator(".dbgext-status")).to_have_text("dbgext: night watched")
    expect(board.get_by_role("img", name="Progress over time")).to_be_visible()
    (jobs.folder / "stall").touch()
    expect(page.locator(".jp-toast-message")).to_contain_text(re.compile("night: HUNG.*rank 1"))
    expect(page.locator(".dbgext-status")).to_have_text("dbgext: night hung")
    expect(log).to_contain_text("Saved")
    expect(board.locator(".banner")).to_contain_text("HUNG")
    screenshot(page, "watch")
    (jobs.folder / "stall").unlink()
    expect(log).to_contain_text("RECOVERED")
    expect(board.locator(".banner")).not_to_contain_text("HUNG")
    in_kernel(page, "%dist_watch --job night --stop")
    expect(log).to_contain_text("Watched night: 1 hang.")

    (jobs.folder / "stop").touch()
    assert job.finish() == 0
    expect(board.locator(".banner")).to_contain_text("ENDED")
    (jobs.folder / "stop").unlink()
    job = jobs.start(TESTS / "stalling.py", name="night").wait_for_log("READY")
    expect(board).to_contain_text("The job has restarted")
    expect(board.locator(".banner")).to_contain_text(re.compile("HEALTHY|SLOW"))

    # Nobody closes the widget here: no page shows it any more.
    in_kernel(page, "import dbgext.frontends.page as page; page.PAGE_LEASE_S = 0")
    command(page, "notebook:clear-all-cell-outputs")
    (jobs.folder / "stop").touch()
    job.finish()
    wait_for(lambda: time.sleep(3) or "threads: []" in in_kernel(page, THREADS), "the polling to stop")


def test_notebook_7_has_the_magics_the_widgets_and_the_panel(lab, page):
    cells = ["%load_ext dbgext\n%dist_connect train", "%dist_heatmap", "%dist_dashboard", "%dist_pdb --rank 3"]
    lab.open(page, "seven", cells, app="notebook")
    expect(page.locator(".jp-RenderedPlotly")).to_contain_text("culprit ▶ 2")
    enter(console := page.locator(".dbgext-console"), "p config")
    expect(console.get_by_role("log")).to_contain_text("'reduce'")
    button(console, "Quit").click()
    expect(page.locator(".dbgext-board .banner")).to_contain_text("HUNG")
    # As where there is no extension: the kernel adds the output.
    page.locator(".dbgext-board").evaluate("(node) => node.addEventListener('dbgext-pin', (e) => e.stopPropagation())")
    button(page, "Pin").click()
    expect(page.locator(".pin .banner")).to_contain_text("HUNG")
    command(page, "dbgext:show")
    expect(page.locator("#dbgext-panel").get_by_role("region", name="train")).to_contain_text("HUNG")


def test_the_launcher_starts_one_demo_and_the_panel_ends_it(lab, page):
    page.goto(f"{lab.url}lab/workspaces/demo?token=test")
    page.locator(".jp-LauncherCard", has_text="Debug a Hang").click()
    command(page, "dbgext:demo")  # The second half of a double click.
    expect(page.locator(".dbgext-board .banner")).to_contain_text("rank 2 calls all_gather", timeout=150_000)
    expect(page.locator(".jp-NotebookPanel")).to_have_count(1)
    panel = page.locator("#dbgext-panel")
    demo = panel.get_by_role("region", name="demo-mismatch")
    expect(demo).to_contain_text("HUNG")
    expect(button(panel, "End the demo")).to_have_count(1)
    button(demo, "End the demo").click()
    expect(demo).to_contain_text("ENDED")


@pytest.fixture
def hostile_job(jobs):
    running = jobs.start(TESTS / "hostile.py", 3, name="hostile")
    running.wait_until_hung()
    yield running.connect()
    running.kill_ranks()


def test_hostile_text_stays_text(jobs, lab, hostile_job, page):
    job, trace = hostile_job, jobs.folder / "rank0.trace.json"
    operator = {"ph": "X", "cat": "cpu_op", "name": "<img src=x onerror=alert(6)>", "pid": 1, "tid": 1, "ts": 0}
    trace.write_text(json.dumps({"distributedInfo": {"rank": 0}, "traceEvents": [operator | {"dur": 9000}]}))
    (jobs.folder / "profile.html").write_text(dbgext.connect(trace).profile()._repr_html_())
    verbs = ["diagnose", "ranks", "stacks --locals", "collectives", "collectives --raw", "heatmap", "store", "env"]
    verbs += ["eval text", "net", "sample --duration 0.3"]
    cells = ["%load_ext dbgext\n%dist_connect hostile", *(f"%dist_{verb}" for verb in verbs)]
    lab.open(page, "hostile", [*cells, "%dist_watch --after 1", "%dist_dashboard", "%dist_pdb --rank 0"])

    def assert_is_text():
        markup = page.locator(":is(.jp-OutputArea, #dbgext-panel, .jp-toast-message) :is(img, a, mjx-container)")
        assert [
            each.evaluate("(node) => node.outerHTML") for each in markup.all() if not each.evaluate(PLOTLYS_OWN)
        ] == []

    enter(console := page.locator(".dbgext-console"), "where")
    expect(console.get_by_role("log")).to_contain_text("<img src=x onerror=alert(5)>")
    expect(page.locator(".jp-toast-message")).to_contain_text("hostile: HUNG")
    expect(page.locator(".jp-toast-message")).not_to_contain_text("\u202e")
    for number in range(1, len(cells)):
        expect(page.locator(".jp-OutputArea").nth(number)).to_contain_text("<img src=x")
    page.locator(".jp-RenderedPlotly .nsewdrag").first.hover(force=True, position={"x": 15, "y": 15})
    expect(page.locator(".hovertext")).to_be_visible()
    board = page.locator(".dbgext-board")
    board.locator("button.tile.culprit").click()
    for tab in ("Store", "Stacks", "Heatmap"):
        board.get_by_role("tab", name=tab).click()
        expect(board.get_by_role("tab", name=tab)).to_have_attribute("aria-selected", "true")
        expect(board.get_by_role("tabpanel").locator("table, .branch").first).to_be_visible()
        assert_is_text()
    board.locator(".heatmap button").last.click()
    expect(page.get_by_label("The selected rank")).to_contain_text("in group <img src=x")
    button(board, "Pin").click()
    expect(page.locator(".pin")).to_contain_text("<img src=x")
    command(page, "dbgext:show")
    expect(page.locator("#dbgext-panel").get_by_role("region", name="hostile")).to_contain_text("<img src=x")
    count = page.locator(".jp-CodeCell").count()
    command(page, "dbgext:stacks", job="x\nimport os")
    expect(page.locator(".jp-toast-message", has_text="not the name of a job")).to_be_visible()
    assert page.locator(".jp-CodeCell").count() == count
    assert_is_text()

    in_terminal = ["diagnose", "stacks", "heatmap", "collectives", "store", "env", "ranks", "net"]
    for text in [*(repr(getattr(job, verb)()) for verb in in_terminal), repr(job.save(jobs.folder / "hostile.zip"))]:
        assert "<img src=x" in text
        assert not re.search("[\x1b\x07\u202e]", text)
    job.diagnose(output=jobs.folder / "report.md")
    command(page, "markdownviewer:open", path="report.md")
    expect(page.locator(".jp-MarkdownViewer pre")).to_have_count(7)
    expect(page.locator(".jp-MarkdownViewer :is(img, a[href$='//x'])")).to_have_count(0)
    for verb in ("diagnose", "heatmap"):
        getattr(job, verb)(output=jobs.folder / f"{verb}.html")
    for verb in ("profile", "diagnose", "heatmap"):
        with page_beside(page) as alone:
            alone.goto((jobs.folder / f"{verb}.html").as_uri())
            expect(alone.locator("body")).to_contain_text("<img src=x")
            expect(alone.locator("img, a:not(.modebar a)")).to_have_count(0)


def test_the_committed_extension_is_built_from_these_sources():
    stamp = subprocess.check_output([sys.executable, ROOT / "labextension/stamp.py"], text=True)
    assert stamp == (ROOT / "labextension/prebuilt/sources.sha256").read_text(), "run `make extension`"
