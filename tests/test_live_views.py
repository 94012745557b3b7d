"""A live view is live, or says that it is not: through slow jobs, reloads, and the end of a kernel or a job."""

import contextlib
import re

import psutil
import pytest
from playwright.sync_api import expect

from tests.harness import TESTS, jobs_in, wait_for
from tests.lab import NOTEBOOK, Lab, browser_page, button, command, enter, in_kernel, saved_cells, screenshot

pytestmark = pytest.mark.browser

LOAD = "%load_ext dbgext\n"
DASHBOARD = "%dist_dashboard --job night --interval 0.5"
WATCH = LOAD + "%dist_watch --job night --after 2"
BUSY = "import time; print('busy' * 2); time.sleep(600)"
UNTIL_FREED = "import os, time\nopen('held', 'w').close()\nwhile os.path.exists('held'): time.sleep(0.05)"
IDLING = "dist.init_process_group('gloo')\nprint('READY', flush=True)\nwhile True:\n    time.sleep(0.01)"
GREY = "rgb(136, 136, 136)"
CLOCK_AN_HOUR_AHEAD = "{ const now = Date.now; Date.now = () => now() + 3600_000; }"
KERNEL = f"{NOTEBOOK}.sessionContext.session.kernel"
LOG_EVENTS = """
from dbgext.results.events import Events
log, add = open("events", "w"), Events.add
Events.add = lambda self, event: (add(self, event), print(event.kind, end=" ", file=log, flush=True))
"""
# Holds up each refresh of a dashboard while the gate is shut.
GATE = """
import threading, dbgext.frontends.dashboard_parts as parts, dbgext.frontends.heartbeat as heartbeat
gate, refresh = threading.Event(), parts.Parts.refresh
parts.Parts.refresh = lambda self: gate.wait() and refresh(self)
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("live")) as started:
        yield started


@pytest.fixture(scope="module")
def lab(jobs):
    return Lab(jobs)


@pytest.fixture
def night(jobs, lab):
    job = jobs.start(TESTS / "stalling.py", name="night").wait_for_log("READY")
    yield job
    job.kill_ranks()
    (jobs.folder / "stall").unlink(missing_ok=True)


@pytest.fixture
def page(lab):
    with browser_page(width=1366, height=860) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        assert [error for error in errors if "/extensions/dbgext/" in error or "blob:" in error] == []
        page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")


@contextlib.contextmanager
def stopped_kernel(page):
    kernel = psutil.Process(int(in_kernel(page, "import os; print(os.getpid())")))
    kernel.suspend()
    try:
        yield
    finally:
        kernel.resume()


@contextlib.contextmanager
def away_from(page):
    address = page.url
    page.goto("about:blank")
    yield
    page.goto(address)


def expect_live(*views):
    for view in views:
        expect(view).to_have_attribute("data-live", "true")
        expect(view.locator(".dbgext-age").first).to_have_text(re.compile(r"^data \d s old$"))


def expect_halted(reason, *views):
    for view in views:
        expect(view).to_have_attribute("data-live", "false")
        expect(view.locator(".dbgext-halt").first).to_contain_text(reason)


def select_rank(board, rank):
    board.get_by_label("Go to rank").fill(str(rank))
    board.get_by_label("Go to rank").press("Enter")


def paused_ranks(job):
    ranks = job.connect().ranks().df
    return ranks["rank"][ranks["state"] == "paused"].tolist()


def test_every_view_says_when_its_kernel_is_silent_cut_off_or_gone(jobs, lab, night, page):
    page.add_init_script(CLOCK_AN_HOUR_AHEAD)
    lab.open(page, "silence", [WATCH, DASHBOARD])
    command(page, "dbgext:show")
    watch, board, panel = map(page.locator, (".dbgext-watch", ".dbgext-board", "#dbgext-panel"))
    bar = page.locator(".dbgext-status")
    expect(board.locator(".banner")).to_contain_text("HEALTHY")
    expect(bar).to_have_text("dbgext: night healthy")
    expect(bar).to_have_attribute("data-age", re.compile(r"^\d s old$"))
    expect_live(watch, board, panel)
    screenshot(page, "live")

    with stopped_kernel(page):
        expect_halted("The kernel does not answer", watch, board, panel)
        expect(board.locator(".banner")).to_have_css("border-left-color", GREY)
        expect(panel.locator(".dbgext-summary")).to_have_css("border-left-color", GREY)
        expect(panel).to_contain_text("rank 1")
        expect(bar).to_have_text("dbgext: night not live")
        screenshot(page, "silent")
    expect_live(watch, board, panel)

    # As JupyterLab leaves a connection that it has given up on.
    page.evaluate(f"{KERNEL}._clearSocket(), {KERNEL}._updateConnectionStatus('disconnected')")
    expect_halted("The connection to the kernel is lost", watch, board, panel)
    button(board, "Reconnect").click()
    expect_live(watch, board, panel)

    page.evaluate(f"{KERNEL}.restart()")
    expect_halted("The kernel has gone", watch, board)
    expect(page.locator(".jp-toast-message")).to_contain_text("night: no longer watched")
    screenshot(page, "restarted")
    for output in (cell.outputs[0].data for cell in saved_cells(page, jobs, "silence")):
        assert output["text/plain"].startswith("This is the last state")
        assert "application/vnd.jupyter.widget-view+json" not in output
    page.reload()
    for output in (page.locator(".dbgext-output").nth(number) for number in (0, 1)):
        expect(output).to_contain_text("The kernel has gone")
    expect(board.locator(".banner")).to_contain_text("HEALTHY")
    expect(board.locator(".banner")).to_have_css("border-left-color", GREY)
    expect(watch).to_contain_text("Started.")
    screenshot(page, "reopened")
    button(page, "Run the cell again").last.click()
    expect_live(board)


def test_the_dashboards_controls_and_a_refresh_that_is_slow_or_stuck(lab, night, page):
    lab.open(page, "controls", [LOAD + DASHBOARD])
    board, detail = page.locator(".dbgext-board"), page.get_by_label("The selected rank")
    expect_live(board)
    select_rank(board, 1)
    expect(detail).to_contain_text("stalling.py")
    for wrong in (99, -1, 0.5, ""):
        select_rank(board, wrong)
        expect(board.locator(".dbgext-bar")).to_contain_text("Give a rank from 0 to 1.")
    board.get_by_role("tab", name="Counters").click()
    table = board.get_by_role("tabpanel").locator(".scroll")
    expect(table).to_contain_text("most on")
    expect(detail.locator(".title").first).to_have_text("Rank 1")
    assert table.evaluate("(node) => node.scrollWidth - node.clientWidth") == 0
    screenshot(page, "counters")
    page.set_viewport_size({"width": 1366, "height": 500})
    button(board, "Pin").click()
    expect(page.locator(".pin .banner")).to_be_in_viewport()

    # Each of these once deleted a subshell, and cut the dashboard off.
    page.set_viewport_size({"width": 1366, "height": 860})
    command(page, "dbgext:console", job="night", rank=1)
    expect(board.locator(".banner")).to_contain_text("PAUSED")
    page.locator(".lm-TabBar-tab", has_text="pdb 1: night").locator(".lm-TabBar-tabCloseIcon").click()
    command(page, "dbgext:show")
    expect_live(page.locator("#dbgext-panel"))
    command(page, "notebook:create-new", kernelName="python3")
    expect(page.locator(".jp-NotebookPanel")).to_have_count(2)
    command(page, "docmanager:open", path="controls.ipynb")
    select_rank(board, 0)
    expect(detail.locator(".title").first).to_have_text("Rank 0")
    expect(board.locator(".banner")).not_to_contain_text("PAUSED")
    assert "Unknown subshell_id" not in lab.server.log

    in_kernel(page, GATE)
    board.evaluate(
        """(node) => new MutationObserver(() => (window.wasGrey ||= node.dataset.live === "false"))
            .observe(node, {attributeFilter: ["data-live"]})"""
    )
    expect(board.locator(".dbgext-age")).to_have_text(re.compile(r"data 1[2-9] s"))  # Longer than silence may last.
    assert page.evaluate("window.wasGrey") is False
    in_kernel(page, "heartbeat.GRACE_S = heartbeat._SLOWER = 0")
    expect_halted("The refresh is overdue", board)
    in_kernel(page, "heartbeat.GRACE_S = 30; gate.set()")
    expect_live(board)
    button(board, "Pause").click()
    expect_halted("until you resume it", board)


def test_a_watch_tells_what_a_page_missed_and_the_evidence_outlasts_the_job(jobs, lab, night, page):
    lab.open(page, "missed", [WATCH, DASHBOARD])
    watch, board, panel = map(page.locator, (".dbgext-watch", ".dbgext-board", "#dbgext-panel"))
    toasts, bar = page.locator(".jp-toast-message"), page.locator(".dbgext-status")
    stall, events = jobs.folder / "stall", jobs.folder / "events"
    expect_live(watch, board)
    saved_cells(page, jobs, "missed")
    in_kernel(page, LOG_EVENTS)
    with away_from(page):
        for action, awaited in [
            (stall.touch, "hung saved"),
            (stall.unlink, "recovered"),
            (stall.touch, "recovered hung"),
        ]:
            action()
            wait_for(lambda awaited=awaited: awaited in events.read_text(), events.read_text)
    expect(toasts.filter(has_text="away")).to_contain_text(re.compile(r"it hung at [\d:]+, recovered at [\d:]+\.$"))
    expect(toasts.filter(has_text="night: HUNG")).to_contain_text("rank 1")
    expect(watch).to_contain_text("2 hangs so far")
    expect(bar).to_have_text("dbgext: night hung")
    command(page, "dbgext:show")
    expect(button(panel, re.compile("^rank 1: culprit"))).to_be_visible()
    expect(board.get_by_role("tabpanel")).to_contain_text("stalls here")
    expect(board.locator(".tile.culprit").first).to_be_visible()
    shown = board.get_by_role("status").text_content()
    expect(board.get_by_role("status")).not_to_have_text(shown)  # The refresh that found the hang is over.

    night.kill_ranks()
    expect(toasts.filter(has_text="night: ENDED")).to_be_visible()
    expect(toasts.filter(has_text="night: HUNG")).to_have_count(0)
    expect_halted("The job has ended", watch, board)
    expect(board).to_contain_text(re.compile(r"ENDED.*Last seen at [\d:]+\. HUNG", re.S))
    expect(board.locator("button.tile.culprit")).to_have_text("▶ 1")
    expect(board.get_by_role("tabpanel")).to_contain_text(re.compile("As of.*stalls here", re.S))
    expect(panel).to_contain_text(re.compile(r"ENDED.*Last seen at [\d:]+\. HUNG.*culprit", re.S))
    expect(bar).to_have_text("dbgext: night ended")
    expect(toasts.filter(has_text="night: ENDED")).to_have_count(1)
    board.scroll_into_view_if_needed()
    screenshot(page, "ended")
    board.get_by_role("tab", name="Heatmap").click()
    expect(board.locator(".heatmap")).to_be_visible()
    expect(board.get_by_role("tabpanel")).not_to_contain_text("exited")


def test_consoles_come_back_after_a_reload_while_a_cell_runs(jobs, lab, page):
    job = jobs.start(IDLING, 4, name="day")
    job.wait_for_log("READY", 4)
    lease = "import dbgext.frontends.page as page; page.PAGE_LEASE_S = {}"
    cells = [LOAD + "%dist_connect day\n%dist_pdb --rank 0", "%dist_dashboard", lease.format(90), BUSY]
    lab.open(page, "paused", cells)
    board, bar = page.locator(".dbgext-board"), page.locator(".dbgext-status")
    in_cell, in_board = (page.locator(".jp-CodeCell").nth(number).locator(".dbgext-console") for number in (0, 1))
    in_tab = page.locator(".dbgext-console-tab .dbgext-console")
    expect(page.locator(".jp-OutputArea").last).to_contain_text("busybusy")
    expect(board.locator(".banner.paused")).to_contain_text("PAUSED: rank 0")
    saved_cells(page, jobs, "paused")
    select_rank(board, 1)
    button(board, "Open pdb on rank 1").click()
    command(page, "dbgext:console", job="day", rank=2)
    wait_for(lambda: page.wait_for_timeout(1) or paused_ranks(job) == [0, 1, 2], "the ranks to pause")
    expect(in_board.get_by_role("status")).to_have_text("stopped")
    page.reload()
    for rank, console in enumerate((in_cell, in_board, in_tab)):
        enter(console, "p 'rank ' + os.environ['RANK']")
        expect(console.get_by_role("log")).to_contain_text(f"'rank {rank}'")
    expect_live(in_cell, in_board, in_tab)
    expect(bar).to_have_text("dbgext: day paused")
    command(page, "dbgext:show")
    expect(page.get_by_role("region", name="day")).to_have_attribute("data-state", "paused")
    screenshot(page, "paused")
    page.locator(".lm-TabBar-tab", has_text="pdb 2: day").locator(".lm-TabBar-tabCloseIcon").click()
    wait_for(lambda: page.wait_for_timeout(1) or paused_ranks(job) == [0, 1], "the tab's rank to resume")
    button(board, "Refresh").click()
    expect(board.locator(".banner")).to_contain_text("PAUSED: ranks 0-1")

    wait_for(lambda: page.evaluate(f"{KERNEL}.status") == "busy", "the kernel to be shown as busy")

    # The cell still runs, and is no excuse for a page that has gone.
    subshell = page.evaluate(f"sessionStorage['dbgext:subshell:' + {KERNEL}.id]")
    in_kernel(page, lease.format(2), subshell)
    with away_from(page):
        wait_for(lambda: paused_ranks(job) == [], "the ranks to resume")
    expect_halted("The console has closed", in_cell)
    job.kill_ranks()


def test_widgets_without_the_extension_outlast_a_subshell_and_notice_silence(jobs, lab, night, page):
    page.route("**/extensions/dbgext/**", lambda request: request.abort())
    lab.open(page, "bare", [LOAD + DASHBOARD])
    board, console = page.locator(".jupyter-widgets .dbgext-board"), page.locator(".jupyter-widgets .dbgext-console")
    expect_live(board)
    button(board, "Pin").click()
    expect(page.locator(".pin .banner")).to_be_in_viewport()
    board.get_by_role("tab", name="Console").click()
    button(board, "Open pdb on rank 0").click()
    expect_live(console)

    # While the main shell is busy, the kernel's last request is the subshell's, and the widgets' threads send.
    subshell = page.evaluate(f"{KERNEL}.requestCreateSubshell({{}}).done.then((reply) => reply.content.subshell_id)")
    page.evaluate(f"void {KERNEL}.requestExecute({{code: {UNTIL_FREED!r}}})")
    wait_for((jobs.folder / "held").exists, "the main shell to be busy")
    in_kernel(page, "None", subshell)
    page.evaluate(f"{KERNEL}.requestDeleteSubshell({{subshell_id: '{subshell}'}}).done.then(() => null)")
    for _ in range(3):
        expect(board.get_by_role("status")).not_to_have_text(board.get_by_role("status").text_content())
    enter(console, "p 6 * 7")
    select_rank(board, 1)
    (jobs.folder / "held").unlink()
    expect(console.get_by_role("log")).to_contain_text("42")
    expect(page.get_by_label("The selected rank")).to_contain_text("Rank 1")

    with stopped_kernel(page):
        expect_halted("The kernel does not answer", board, console)
    expect_live(board)
