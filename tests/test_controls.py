"""The controls of the console, the palette and the panel, in a real browser, with two jobs to choose from."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness import PREAMBLE, jobs_in, line_of
from tests.lab import Lab, browser_page, command, enter, screenshot

pytestmark = pytest.mark.browser

PADDING = "\n".join(f"    # line {number}" for number in range(30))
LOOP = f"""
def train():
    step = 0  # far above
{PADDING}
    print("READY", flush=True)
    while True:
        time.sleep(0.01)
        step += 1  # count

dist.init_process_group("gloo")
train()
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("controls")) as started:
        yield started


@pytest.fixture(scope="module")
def script(jobs):
    return jobs.write(PREAMBLE + LOOP)


@pytest.fixture(scope="module")
def lab(jobs, script):
    started = [jobs.start(script, 2, name="first"), jobs.start(script, 1, name="second")]
    lab = Lab(jobs)
    for job, size in zip(started, (2, 1), strict=True):
        job.wait_for_log("READY", size)
    return lab


@pytest.fixture
def page(lab):
    with browser_page(width=1366, height=860) as page:
        yield page
        page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")


def test_a_console_loses_no_command_and_moves_only_when_told(lab, script, page):
    cells = ["%load_ext dbgext\n%dist_pdb --job first --rank 0", "%dist_pdb --job first --rank 1"]
    lab.open(page, "consoles", cells)
    console, other = (page.locator(".dbgext-console").nth(number) for number in (0, 1))
    log, mode, prompt = console.get_by_role("log"), console.get_by_role("status"), console.get_by_label("pdb command")
    expect(other.get_by_role("status")).to_have_text("stopped")

    def gutter(mark):
        return console.locator(".dbgext-gutter", has_text=re.compile(rf"^\W*{line_of(script, mark)}$"))

    def type_ahead(line):
        prompt.fill(line)
        prompt.press("Enter")
        expect(console.locator(".dbgext-queued")).to_contain_text(line)

    gutter("# far above").click()
    expect(console.locator(".dbgext-breakpoint")).to_contain_text("# far above")
    enter(console, "p 'two frames' + ' later'")
    expect(log).to_contain_text("two frames later")
    expect(gutter("# far above")).to_be_in_viewport()

    enter(console, "continue")
    expect(mode).to_have_text("running")
    type_ahead("p 6 * 7")
    gutter("# count").click()
    expect(console.locator(".dbgext-queued")).to_contain_text(re.compile("At the next stop.*break"))
    screenshot(console, "queued")
    console.get_by_role("button", name="Interrupt").click()
    expect(log).to_contain_text("(Pdb) p 6 * 7\n42")
    expect(console.locator(".dbgext-breakpoint")).to_have_count(2)

    enter(console, "print('sleep' + 'ing') or time.sleep(999)")
    expect(log).to_contain_text("sleeping")
    type_ahead("p 'after'")
    console.get_by_role("button", name="Interrupt").click()
    expect(log).to_contain_text(re.compile("Dropped.*p 'after'.*Interrupted", re.S))

    box = console.get_by_label("pdb on rank")
    box.press("ArrowUp")
    prompt.focus()
    expect(box).to_have_value("0")
    for wrong in ("99", "", "-1", "0.5"):
        box.fill(wrong)
        box.press("Enter")
        expect(console.get_by_role("alert")).to_have_text("Give a rank from 0 to 1.")
        prompt.focus()
        expect(console.get_by_role("alert")).to_have_text("")
    box.fill("1")
    box.press("Enter")
    expect(log).to_contain_text("Rank 1 has a console in this notebook already")
    expect(log).not_to_contain_text("--- rank")
    expect(box).to_have_value("0")

    enter(other, "continue")
    other.get_by_label("pdb command").fill("p 'never'")
    other.get_by_label("pdb command").press("Enter")
    other.get_by_role("button", name="Quit").click()
    expect(other.get_by_role("log")).to_contain_text("Dropped, since the console has closed: p 'never'")
    console.get_by_role("button", name="Quit").click()
    expect(mode).to_have_text("closed")


def test_the_palette_asks_for_the_job_and_the_rank_and_shows_what_it_inserts(lab, page):
    lab.open(page, "palette", ["print('\\n'.join(map(str, range(200))))"])
    expect(page.locator(".jp-OutputArea")).to_contain_text("199")
    dialog = page.locator(".jp-Dialog")

    def choose(job):
        expect(dialog.locator("option")).to_have_count(2)
        dialog.locator("select").select_option(job)
        dialog.get_by_role("button", name="Ok").click()

    command(page, "dbgext:stacks")
    choose("second")
    inserted = page.locator(".jp-CodeCell", has_text="%dist_stacks --job second")
    expect(inserted.locator(".dbgext")).to_be_in_viewport(ratio=0.99)

    command(page, "dbgext:console")
    choose("first")
    for wrong in ("", "99"):
        dialog.locator("input").fill(wrong)
        dialog.get_by_role("button", name="Ok").click()
        expect(dialog).to_contain_text("not one of the job's ranks. Give a rank from 0 to 1.")
        expect(dialog.locator("input")).to_have_value("0")
    dialog.locator("input").fill("1")
    dialog.get_by_role("button", name="Ok").click()
    expect(page.locator(".dbgext-console-tab .dbgext-mode")).to_have_text("stopped")
    expect(page.locator(".lm-TabBar-tab", has_text="pdb ")).to_have_text(["pdb 1: first"])
