"""HTML from templates, with everything escaped."""

import functools
import re
from importlib import resources
from typing import TYPE_CHECKING

from dbgext.protocol.places import short_place
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import printable

if TYPE_CHECKING:
    import jinja2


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
    return environment


def render(template: str, **values: object) -> str:
    return printable(_environment().get_template(f"{template}.html").render(**values))


def styled(body: str) -> str:
    """Each output carries its own style, so that it looks the same in a saved notebook."""
    style = re.sub(r"\s*\n\s*", "", asset("results.css"))
    # The classes keep MathJax from reading `$…$` in a source line as a formula.
    return f'<style>{style}</style><div class="dbgext tex2jax_ignore mathjax_ignore">{body}</div>'
