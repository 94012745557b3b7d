"""The magics and the pdb widget in JupyterLab, and the terminal console in a terminal.

With SCREENSHOTS set to a folder, the browser tests leave their pictures there.
"""

import re
import shlex
import subprocess

import pytest
from playwright.sync_api import expect

from dbgext.frontends.page import PAGE_LEASE_S
from tests.harness import DBGEXT, ROOT, TESTS, line_of, need_program, wait_for
from tests.lab import (
    Lab,
    browser_page,
    button,
    click_cell,
    collect_errors,
    enter,
    open_notebook,
    reload_with,
    screenshot,
)
from tests.test_console import LOOP, moves

pytestmark = pytest.mark.browser


def test_from_the_heatmap_to_a_variable_in_the_culprit(jobs):
    script = jobs.write((ROOT / "dbgext/launching/demos/mismatch.py").read_text())
    jobs.start(script, 4, torchrun=True).wait_until_hung()
    with browser_page(height=1220) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        open_notebook(jobs, page, ["%load_ext dbgext\n%dist_stacks", "%dist_heatmap", "%dist_pdb --rank 2"])
        expect(page.locator(".js-plotly-plot .heatmaplayer image").first).to_be_visible()
        expect(page.locator(".js-plotly-plot").first).to_contain_text("culprit ▶ 2")
        console = page.locator(".dbgext-console")
        expect(console.locator(".dbgext-source .dbgext-current")).to_contain_text("dist.all_gather(parts, metric)")
        prompt, transcript = console.get_by_label("pdb command"), console.get_by_role("log")
        prompt.press_sequentially("p conf")
        prompt.press("Tab")
        expect(prompt).to_have_value("p config")
        prompt.press("Enter")
        expect(transcript).to_contain_text("{'metrics': 'gather'}")
        page.evaluate("document.querySelector('.jp-WindowedPanel-outer').scrollTop = 0")
        screenshot(page.locator(".jp-NotebookPanel-notebook"), "lab")

        prompt.press("ArrowUp")
        expect(prompt).to_have_value("p config")
        enter(console, "print('<b>' + 'bold</b>')")
        expect(transcript).to_contain_text("<b>bold</b>")
        console.get_by_label("pdb on rank").fill("0")
        console.get_by_label("pdb on rank").press("Enter")
        expect(transcript).to_contain_text("--- rank 0 ---")
        expect(console.locator(".dbgext-locals")).to_contain_text("'reduce'")
        assert errors == []


def test_stepping_with_buttons_through_a_reload_and_a_closed_tab(jobs):
    job = jobs.start(LOOP).wait_for_log("READY")
    with browser_page() as page:
        open_notebook(jobs, page, ["%load_ext dbgext\n%dist_pdb --rank 1", "%dist_diagnose"], "JupyterLab Dark")
        console = page.locator(".dbgext-console")
        current = console.locator(".dbgext-source .dbgext-current")
        expect(console.get_by_role("status")).to_have_text("stopped")
        console.locator(".dbgext-gutter", has_text=re.compile(f"^{line_of(job.script, '# call')}$")).click()
        expect(console.locator(".dbgext-breakpoint")).to_contain_text("# call")
        for name, line in [("Continue", "# call"), ("Step", "def scale"), ("Next", "# in scale")]:
            console.get_by_role("button", name=name, exact=True).click()
            expect(console.get_by_role("log")).to_contain_text(re.compile(rf"{name.lower()}\n(.*\n)*-> .*{line}"))
            expect(current).to_contain_text(line)
        expect(console.locator(".dbgext-locals")).to_contain_text("factor = 2")
        console.get_by_role("button", name="train train.py").click()
        expect(current).to_contain_text("# call")
        for key in [*"for i in 6, 7:", "Enter", *"print(i * i)", "Enter", "Enter"]:
            console.get_by_label("pdb command").press(key.replace(" ", "Space"))
        expect(console.get_by_role("log")).to_contain_text("36\n49")
        screenshot(page, "stepping")

        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        reload_with(page, console)
        expect(console.get_by_role("log")).to_contain_text("36\n49")
        enter(console, "p 'still', stop")
        expect(console.get_by_role("log")).to_contain_text("('still', 0)")
    wait_for(lambda: "paused" not in set(job.connect().ranks().df["state"]), "the rank to resume", PAGE_LEASE_S + 15)
    moves(job)


def test_an_nccl_job_in_the_dark_theme(jobs):
    script = TESTS / "nccl/op_mismatch.py"
    job = jobs.start(script, 3, env={"EMULATOR_SLEEPS": "1"}, emulated=True)
    job.wait_until_hung()
    with browser_page(height=1100, width=1200) as page:
        open_notebook(jobs, page, ["%load_ext dbgext\n%dist_heatmap", "%dist_dashboard"], "JupyterLab Dark")
        board = page.locator(".dbgext-board")
        expect(board).to_have_attribute("data-live", "true")
        expect(board.locator("button.tile.culprit")).to_have_text("▶ 2")
        expect(page.locator(".gtitle tspan tspan").first).to_have_css("fill", "rgb(255, 255, 255)")
        click_cell(page, row=2)
        card = page.get_by_role("dialog", name="Rank 2")
        expect(card).to_contain_text("y[0].item()")
        screenshot(page, "nccl-dark")
        button(card, "Open pdb on rank 2").click()
        enter(console := page.locator(".dbgext-console"), "p 'step', step")
        expect(console.get_by_role("log")).to_contain_text("('step', 5)")
        job.kill_ranks()
        expect(board).to_have_attribute("data-live", "false")
        expect(board).to_contain_text(re.compile("ENDED.*Last seen.*rank 2 calls broadcast", re.S))


def test_a_job_that_diverges_is_announced_and_drawn(jobs):
    source = """
    dist.init_process_group("gloo")
    rank, kept = dist.get_rank(), []
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003)
    torch.manual_seed(rank)
    for step in range(10**6):
        time.sleep(0.03)
        kept += [torch.ones(2**18)] * (rank == 1 and step < 300)
        (model(torch.randn(32, 16)).square().mean() * (torch.nan if (rank, step) == (2, 200) else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 220:
            print("READY", flush=True)
    """
    job = jobs.start(source, 4, options=["--numerics"], env={"PRELOAD": "torch._dynamo"})
    with browser_page(height=1500) as page:
        lab = Lab(jobs)
        job.wait_for_log("READY")
        lab.open(page, "nan", ["%load_ext dbgext\n%dist_watch", "%dist_history", "%dist_dashboard"])
        history, board = page.locator(".history").first, page.locator(".dbgext-board")
        expect(history).to_contain_text(re.compile("rank 1: .* MB.*not finite from step 200", re.S))
        expect(board.locator(".banner.diverged")).to_contain_text("in step 200, the loss was NaN on rank 2")
        expect(board.locator("button.tile.culprit")).to_have_text("▶ 2")
        board.get_by_role("tab", name="History").click()
        expect(board.locator(".history svg")).to_have_count(3)
        expect(page.get_by_text("job0: DIVERGED: in step 200").first).to_be_visible()
        expect(page.locator(".dbgext-status")).to_have_attribute("data-state", "diverged")
        screenshot(history, "history")
        screenshot(page, "diverged")


def test_the_wait_graph_is_drawn(jobs):
    verdict = jobs.start(TESTS / "zoo/transitive_tp_dp.py", 4).wait_until_hung()
    with browser_page(height=500) as page:
        page.set_content(verdict._repr_html_())
        boxes = {name: page.locator(".box", has_text=f"rank {name}").bounding_box()["x"] for name in "023"}
        assert boxes["0"] < boxes["2"] < boxes["3"]
        expect(page.locator(".culprit text")).to_have_text("rank 3")
        screenshot(page.locator(".dbgext"), "verdict")


def test_a_group_in_the_widget_from_a_divergence_to_a_plot(jobs):
    script = jobs.write((ROOT / "dbgext/launching/demos/branch.py").read_text())
    jobs.start(script, 4).wait_for_ranks("is paused at the breakpoint", 4)
    with browser_page(height=1000) as page:
        errors = collect_errors(page)
        open_notebook(jobs, page, ["%load_ext dbgext\n%dist_pdb --ranks all", "%dist_eval --fetch batches"])
        console = page.locator(".dbgext-console")
        log, line = console.get_by_role("log"), lambda text: console.locator(".dbgext-line", has_text=text)
        expect(console.get_by_label("pdb on ranks")).to_have_value("0-3")
        expect(page.locator(".jp-OutputArea").last).to_contain_text("array(float32, shape=[20, 16]")
        for branch in ("if rank == 0:", "if loss > limit:"):
            button(console, "Diverge").click()
            expect(log).to_contain_text(branch + "\n  rank ")
        expect(line("continue").locator(".dbgext-tag")).to_have_text("2")
        expect(line("gradient = weight").locator(".dbgext-tag")).to_have_text("0-1,3")
        expect(console.locator(".dbgext-locals > div").first).to_have_class("dbgext-differing")
        screenshot(page, "group")

        console.locator(".dbgext-set", has_text="0-1,3").click()
        expect(console.locator(".dbgext-prompt")).to_contain_text("(Pdb 0-1,3)")
        enter(console, "n")
        enter(console, "n")
        expect(console.locator(".dbgext-sets")).to_contain_text("all_reduce #13, which rank 2 has not joined")
        expect(console).to_have_attribute("data-ready", "true")
        screenshot(page, "group-waiting")
        button(console, "Focus on all").click()
        enter(console, "p step")
        expect(log).to_contain_text("[0-3] 12")

        console.get_by_label("pdb on ranks").fill("0,3")
        console.get_by_label("pdb on ranks").press("Enter")
        expect(log).to_contain_text("--- ranks 0,3 ---")
        assert errors == []


def in_a_terminal(jobs, *arguments):
    tmux = [need_program("tmux"), "-S", str(jobs.folder / "tmux")]
    command = shlex.join([*DBGEXT, *arguments]) + "; echo left; read line"
    jobs.spawn([*tmux, "new-session", "-d", "-x", "120", "-y", "60", command]).finish()

    def type_and_see(keys, text, count=1):
        subprocess.run([*tmux, "send-keys", *keys], check=True)
        screen = lambda: subprocess.check_output([*tmux, "capture-pane", "-p"], text=True)  # noqa: E731
        wait_for(lambda: screen().count(text) >= count, screen, timeout=20)

    return type_and_see


def test_a_group_in_a_terminal(jobs):
    job = jobs.start(LOOP).wait_for_ranks("READY", 2)
    type_and_see = in_a_terminal(jobs, "pdb", "--ranks", "all")
    type_and_see([""], "[0-1] > train.py")
    type_and_see(["div", "Tab"], "diverge")
    type_and_see(["C-u", "diverge", "Enter"], "have not diverged so far")
    type_and_see(["C-c"], "Interrupted before the ranks diverged")
    type_and_see(["focus 1", "Enter"], "(Pdb 1)")
    type_and_see(["c", "Enter"], "which rank 0 has not joined\n(Pdb 1)")
    type_and_see(["C-d"], "left")
    moves(job)


def test_the_terminal_console_has_completion_and_history(jobs):
    job = jobs.start(LOOP).wait_for_log("READY")
    type_and_see = in_a_terminal(jobs, "pdb")
    type_and_see([""], "(Pdb)")
    type_and_see(["p scal", "Tab"], "p scale")
    type_and_see(["(21)", "Enter"], "42\n(Pdb)")
    type_and_see(["Up", "Enter"], "42\n(Pdb)", 2)
    type_and_see(["print('sleep' + 'ing') or time.sleep(999)", "Enter"], "sleeping")
    type_and_see(["C-c"], "Interrupted.\n(Pdb)")
    type_and_see(["C-d"], "left")
    moves(job)
