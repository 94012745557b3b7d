"""HTML from templates, with everything escaped."""

import functools
import html
import re
from importlib import resources
from typing import TYPE_CHECKING

from dbgext.protocol.places import short_place
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import printable

if TYPE_CHECKING:
    import jinja2

# All values are escaped, so each `<` is a template's own.
_PARAGRAPH = re.compile(r"<p[ >].*?</p>", re.DOTALL)
_CODE_SPAN = re.compile(r"(?<![\w`])`([^`<>\s](?:[^`<>]*[^`<>\s])?)`(?!`)")
_TAG_OR_CODE_SPAN = re.compile(f"<[^>]*>|{_CODE_SPAN.pattern}")
_CODE_ELEMENT = re.compile(r"<code>([^<]*)</code>")


@functools.cache
def asset(name: str) -> str:
    return resources.files("dbgext.views").joinpath("static").joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dbgext.views"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"ranks": name_ranks, "place": lambda frame: short_place(frame.file, frame.line)}
    environment.filters["without_backticks"] = without_backticks
    return environment


def render(template: str, **values: object) -> str:
    """A paragraph is prose, whose `code spans` are drawn as code. Quotes from a rank go in lists, cells and divs."""
    escaped = printable(_environment().get_template(f"{template}.html").render(**values))
    return _PARAGRAPH.sub(lambda paragraph: _TAG_OR_CODE_SPAN.sub(_as_code, paragraph[0]), escaped)


def _as_code(tag_or_span: re.Match[str]) -> str:
    return f"<code>{tag_or_span[1]}</code>" if tag_or_span[1] else tag_or_span[0]


def code_in(rendered: str) -> set[str]:
    return set(map(html.unescape, _CODE_ELEMENT.findall(rendered)))


def without_backticks(prose: str) -> str:
    """For where code cannot be drawn, as in a notification, or where all is in its font, as in a table's cell."""
    return _CODE_SPAN.sub(r"\1", prose)


def with_fallback(drawing: str, text: str) -> str:
    """An untrusted notebook drops the style sheet and SVG, and then shows the text in place of the drawing."""
    return render("fallback", drawing=drawing, text=text)


def styled(body: str) -> str:
    """Each output carries its own style, so that it looks the same in a saved notebook."""
    style = re.sub(r"\s*\n\s*", "", asset("results.css"))
    # The classes keep MathJax from reading `$…$` in a source line as a formula.
    return f'<style>{style}</style><div class="dbgext tex2jax_ignore mathjax_ignore">{body}</div>'
