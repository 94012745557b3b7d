"""Results as files: a page for people who have no kernel, or the data for programs."""

import re
import time
from collections.abc import Mapping
from typing import ClassVar

from dbgext.protocol.text import one_line
from dbgext.protocol.version import __version__
from dbgext.results.base import Result
from dbgext.results.files import FileName, Format, Formats, write_file
from dbgext.views import markup
from dbgext.views.surroundings import writing_a_file

Sections = Mapping[str, Result]
PAGES = (Format.HTML, Format.MARKDOWN, Format.TEXT)


class Savable(Result):
    """A result with a `save`. The verb calls `formats.choose` first, so that a bad name costs no measurement."""

    formats: ClassVar[Formats]
    _saved_as = ""

    def save(self, path: FileName) -> None:
        """Write the format that the extension names. An HTML page needs no network."""
        with writing_a_file():
            content = self._content(self.formats.choose(path))
        self._saved_as = str(write_file(path, content))

    def _content(self, kind: Format) -> bytes:
        return page(kind, "", {self.formats.noun.capitalize(): self}) if kind in PAGES else data(kind, self)


def data(kind: Format, result: Result) -> bytes:
    text = result.df.to_csv(index=False) if kind == Format.CSV else f"{result.to_json()}\n"
    return text.encode(errors="backslashreplace")


def page(kind: Format, job: str, sections: Sections) -> bytes:
    written = f"Written by dbgext {__version__} on {time.strftime('%Y-%m-%d at %H:%M:%S %z')}."
    lay_out = {Format.HTML: _as_html, Format.MARKDOWN: _as_markdown, Format.TEXT: _as_text}[kind]
    with writing_a_file():
        return lay_out(one_line(job), written, sections).encode()


def _title(job: str) -> str:
    return f"dbgext report on {job}" if job else "dbgext report"


def _as_html(job: str, written: str, sections: Sections) -> str:
    bodies = {title: result.bare_html() for title, result in sections.items()}
    style = markup.asset("results.css")
    return markup.render("report", title=_title(job), written=written, sections=bodies, style=style)


def _as_markdown(job: str, written: str, sections: Sections) -> str:
    """All that a job supplies is in code blocks, where no Markdown or HTML is read."""
    quoted_job = job and f"{_ticks(job, 1)} {job} {_ticks(job, 1)}"
    blocks = [f"# {_title(quoted_job)}", written]
    for title, result in sections.items():
        fence = _ticks(text := _text_of(result), 3)
        blocks += [f"## {title}", f"{fence}text\n{text}\n{fence}"]
    return "\n\n".join(blocks) + "\n"


def _as_text(job: str, written: str, sections: Sections) -> str:
    blocks = [f"{_title(job)}\n{written}"]
    for title, result in sections.items():
        blocks += [f"{title}\n{'=' * len(title)}", _text_of(result)]
    return "\n\n".join(blocks) + "\n"


def _text_of(result: Result) -> str:
    """Without the backticks that HTML draws as code. Those in a rank's source line or value stay, as they do there."""
    text = repr(result)
    for code in markup.code_in(result.bare_html()):
        text = text.replace(f"`{code}`", code)
    return text


def _ticks(text: str, fewest: int) -> str:
    """More backticks than any run in the text, which could otherwise end its block."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
