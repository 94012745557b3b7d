"""Results in a terminal: colour and widths there, plain text elsewhere, and a rank's text only ever as text."""

import re
import subprocess
import sys

import pytest
from rich.cells import cell_len

import dbgext
from dbgext.views import progress_bar, terminal
from tests.harness import TESTS
from tests.parsers import DUMPS
from tests.simulation import write
from tests.test_run import start_sleeper

SAMPLE = TESTS / "snapshots/version-1.zip"
COLOUR = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture
def in_terminal(monkeypatch, capsys):
    def show(result, columns):
        with monkeypatch.context() as patch:
            patch.delenv("NO_COLOR", raising=False)
            for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(columns)}.items():
                patch.setenv(name, value)
            terminal.show(result.__rich__())
        return capsys.readouterr().out

    return show


@pytest.mark.parametrize("verb", ["diagnose", "stacks", "heatmap", "collectives"])
def test_a_wide_terminal_shows_the_plain_text_in_colour(verb, in_terminal):
    result = getattr(dbgext.connect(SAMPLE), verb)()
    shown = in_terminal(result, columns=400)
    assert COLOUR.search(shown)
    assert [line.rstrip() for line in COLOUR.sub("", shown).splitlines()] == str(result).splitlines()
    assert "\x1b" not in str(result)


def test_a_table_folds_into_a_narrow_terminal(in_terminal):
    _headline, *table = COLOUR.sub("", in_terminal(dbgext.connect(SAMPLE).collectives(), columns=70)).splitlines()
    assert max(map(len, table)) <= 70 < max(map(len, str(dbgext.connect(SAMPLE).collectives()).splitlines()[1:]))


def test_wide_characters_line_up_and_markup_stays_text():
    rows = [["模型", "x"], ["[red]a[/red] :smile: \x1b[2J", "x"]]
    header, *lines = terminal.plain([terminal.table(["name", "x"], rows)]).splitlines()
    assert {cell_len(line) for line in lines} == {len(header)}
    assert lines[1].startswith("[red]a[/red] :smile: \\x1b[2J")


def test_progress_is_shown_in_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(progress_bar, "_QUIET_S", 0)
    for is_terminal in (False, True):
        with monkeypatch.context() as patch:
            patch.setenv("TERM", "xterm")
            patch.setattr(sys.stderr, "isatty", lambda is_terminal=is_terminal: is_terminal)
            with progress_bar.showing_progress("ranks") as progress:
                progress(1200, 5000)
        assert ("1,200 of 5,000 ranks" in capsys.readouterr().err) == is_terminal


def test_reading_files_and_asking_a_job_never_import_torch(jobs):
    start_sleeper(jobs, "one")
    program = f"""
import sys, IPython
sys.addaudithook(lambda event, details: event == "import" and details[0].startswith("torch") and sys.exit(details[0]))
IPython.InteractiveShell.instance().run_line_magic("load_ext", "dbgext")
import dbgext
for target in ["one", {str(SAMPLE)!r}, {str(write(jobs.folder / "dumps", DUMPS))!r}]:
    for verb in ["ranks", "collectives", "heatmap", "diagnose"]:
        result = getattr(dbgext.connect(target), verb)()
        str(result), result._repr_html_(), result.to_json()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
