"""One page for a bug report: the verdict, and the evidence under it."""

import os
import re
import time

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import one_line
from dbgext.protocol.version import __version__
from dbgext.results.base import Result, write_file
from dbgext.results.verdict import Verdict
from dbgext.views import markup

Sections = dict[str, Result]


def check_name(path: str | os.PathLike[str]) -> None:
    if not os.fspath(path).lower().endswith((".html", ".htm", ".md")):
        raise DbgextError(f"Cannot tell the kind of report from {os.fspath(path)!r}. End its name in .html or .md.")


def write(path: str | os.PathLike[str], job: str, verdict: Verdict, evidence: Sections) -> None:
    sections: Sections = {"Verdict": verdict, **evidence}
    written = f"Written by dbgext {__version__} on {time.strftime('%Y-%m-%d at %H:%M:%S %z')}."
    page = _as_markdown if os.fspath(path).lower().endswith(".md") else _as_html
    verdict.saved_as = str(write_file(path, page(one_line(job), written, sections).encode()))


def _as_html(job: str, written: str, sections: Sections) -> str:
    bodies = {title: result.bare_html() for title, result in sections.items()}
    return markup.render("report", job=job, written=written, sections=bodies, style=markup.asset("results.css"))


def _as_markdown(job: str, written: str, sections: Sections) -> str:
    """All that a job supplies is in code blocks, where no Markdown or HTML is read."""
    blocks = [f"# dbgext report on {_ticks(job, 1)} {job} {_ticks(job, 1)}", written]
    for title, result in sections.items():
        fence = _ticks(text := repr(result), 3)
        blocks += [f"## {title}", f"{fence}text\n{text}\n{fence}"]
    return "\n\n".join(blocks) + "\n"


def _ticks(text: str, fewest: int) -> str:
    """More backticks than any run in the text, which could otherwise end its block."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
