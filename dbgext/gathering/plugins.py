"""Findings from other packages, through the `dbgext.findings` entry points."""

import functools
from importlib import metadata

from dbgext.analysis.explain.findings import Finding
from dbgext.protocol.text import one_line
from dbgext.results.verdict import Verdict


@functools.cache
def _entry_points() -> list[metadata.EntryPoint]:
    return list(metadata.entry_points(group="dbgext.findings"))


def extra_findings(job: object, verdict: Verdict) -> list[Finding]:
    """They add to the verdict, and change neither its state nor its culprits."""
    found = []
    for point in _entry_points():
        try:
            for item in point.load()(job, verdict) or []:
                texts = {name: str(item.get(name, "")) for name in ("remedy", "next_step")}
                evidence = [str(line) for line in item.get("evidence", [])]
                found.append(
                    Finding(
                        str(item["summary"]), evidence=evidence, remedy=texts["remedy"], next_step=texts["next_step"]
                    )
                )
        except Exception as error:
            found.append(Finding(f"the plug-in {point.name} failed: {one_line(repr(error))}"))
    return found
