"""Verdicts on real jobs, through a real IPython shell. The answers in both truth.json files are model-labelled."""

import json
import time

import pytest

from dbgext.sources import survey
from tests.harness import TESTS

ZOO = json.loads((TESTS / "zoo/truth.json").read_text())
FAULTS = json.loads((TESTS / "faults/truth.json").read_text())
WATCH_S = 4.5  # Over twice the shortest standstill that counts as a hang.


def answer(verdict):
    return {"state": verdict.state, "culprits": verdict.culprits, "cause": verdict.cause}


def check(job, shell, truth):
    """The verdict comes to the truth, accuses nobody else on its way, and stays there."""
    expected = {key: truth[key] for key in ("state", "culprits", "cause")}
    job.wait_for_log("READY")
    if truth["state"] == "healthy":
        until = time.monotonic() + WATCH_S
        on_the_way = job.verdict_when(lambda _: time.monotonic() > until)
        assert [verdict.summary for verdict in on_the_way if answer(verdict) != expected] == []
    else:
        on_the_way = job.verdict_when(lambda verdict: answer(verdict) == expected)
        assert [v.summary for v in on_the_way if not set(v.culprits) <= set(truth["culprits"])] == []
    verdict = shell.value("%dist_diagnose")
    print(verdict)
    assert answer(verdict) == expected
    with pytest.MonkeyPatch.context() as patch:  # As a large job is asked: through relays, for digests.
        patch.setenv("DBGEXT_DIRECT_RANKS", "0")
        patch.setattr(survey, "_RARE", 0)
        assert answer(shell.value("%dist_diagnose")) == expected
    assert "<p" in verdict._repr_html_()
    heatmap = shell.value("%dist_heatmap")
    print(heatmap)
    assert str(heatmap).count("◀ culprit") == len(truth["culprits"]) * bool(len(heatmap.df))
    return verdict


@pytest.mark.parametrize("name", ZOO)
def test_zoo(name, jobs, shell):
    truth, script = ZOO[name], TESTS / "zoo" / f"{name}.py"
    verdict = check(jobs.start(script, truth["nproc"], torchrun=True), shell, truth)
    if truth["line"]:
        found = {(place["rank"], place["file"], place["line"]) for place in verdict.where}
        assert found & {(rank, str(script), truth["line"]) for rank in truth["culprits"]}
        assert {place["rank"] for place in verdict.where} == set(truth["culprits"])
    assert {place["rank"] for place in verdict.where} <= set(truth["culprits"])

    stacks, collectives = shell.value("%dist_stacks"), shell.value("%dist_collectives")
    print(stacks, collectives, shell.value("%dist_ranks"), sep="\n")
    silent = set(truth["culprits"]) if truth["cause"] in ("gil_held", "stopped", "exited") else set()
    exited = silent if truth["cause"] == "exited" else set()
    assert set(stacks.df["rank"]) == set(range(truth["nproc"])) - exited
    assert set(stacks.failures) == exited
    assert set(collectives.failures) == silent
    assert set(stacks.df.loc[stacks.df["source"] == "py-spy", "rank"]) == silent - exited
    assert ("from py-spy" in str(stacks)) == bool(silent - exited)


@pytest.mark.parametrize("name", FAULTS)
def test_further_jobs(name, jobs, shell):
    truth, script = FAULTS[name], TESTS / "faults" / f"{name}.py"
    source = script.read_text()
    preload = {"PRELOAD": "torch._dynamo"} if "device_mesh" in source or "pipelining" in source else {}
    verdict = check(jobs.start(script, truth["nproc"], env=preload), shell, truth)
    marked = {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# culprit")}
    assert {place["line"] for place in verdict.where} == marked
    assert truth.get("says", "") in str(verdict)
    if not marked and name != "recurring_checkpoint":
        assert verdict.findings == []
