"""The verdict on real logs: those of the zoo in tests/logs, and other people's in the shared folder."""

import json
import re

import pytest

from dbgext.gathering.logs import judge_logs
from dbgext.results.verdict import Verdict
from tests.harness import SHARED, TESTS

MADE, PUBLIC = TESTS / "logs", SHARED / "data/logs"
TRUTH = json.loads((MADE / "truth.json").read_text())
PUBLIC_TRUTH = json.loads((PUBLIC / "truth.json").read_text()) if PUBLIC.exists() else {}


def verdict_on(*paths):
    files = [file for path in paths for file in (sorted(path.rglob("*.log")) if path.is_dir() else [path])]
    judged = judge_logs(files)
    return Verdict(judged.judgement, judged.failures)


def cited_lines(verdict):
    evidence = [line for finding in verdict.findings for line in finding["evidence"]]
    lists = [found[1] for line in evidence if (found := re.match(r"(?:also at )?lines? ([\d, ]+)", line))]
    return {int(number) for listed in lists for number in re.findall(r"\d+", listed)}


def test_every_log_has_an_answer():
    assert {path.name for path in MADE.iterdir() if path.suffix == ".log" or any(path.glob("**/*.log"))} == set(TRUTH)


@pytest.mark.parametrize("name", TRUTH)
def test_a_log_of_the_zoo_gets_its_answer(name):
    truth, verdict = TRUTH[name], verdict_on(MADE / name)
    for key in ("state", "cause", "culprits", "suspects"):
        assert getattr(verdict, key) == truth[key], verdict
    assert set(truth.get("lines", [])) <= {each["line"] for each in verdict.where if each["file"].endswith("train.py")}
    assert verdict.summary.startswith(f"{truth['state'].upper()}: ")
    assert ("last of several" in verdict.summary) == (name == "restarts.log")
    assert verdict.state == "finished" or (verdict.findings[0]["remedy"] and verdict.findings[0]["next_step"])


@pytest.mark.parametrize("name", PUBLIC_TRUTH or [pytest.param("", marks=pytest.mark.skip("needs the shared folder"))])
def test_a_public_log_gets_its_answer(name):
    truth, verdict = PUBLIC_TRUTH[name], verdict_on(PUBLIC / name)
    assert verdict.state in truth["states"]
    assert verdict.culprits in truth["culprits"]
    assert truth["cause"] in (None, verdict.cause)
    for wanted in truth.get("where", []):
        found = [each for each in verdict.where if wanted["rank"] in (None, each["rank"])]
        assert any(each["file"].endswith(wanted["file"]) and each["line"] == wanted["line"] for each in found)
    assert all(str(pid) in verdict.summary for pid in truth.get("culprit_pids", []))
    assert cited_lines(verdict) & set(truth["deciding_lines"])
    lines = (PUBLIC / name).read_bytes().decode().split("\n")
    for number, quoted in re.findall(r"^ +line (\d+): .*?(\w{4,})", str(verdict), re.MULTILINE):
        assert quoted in lines[int(number) - 1]


@pytest.mark.parametrize(
    ("node", "state", "culprits", "suspects"), [("node1", "failed", [1], []), ("node2", "failed", [], [0, 1])]
)
def test_one_nodes_log_blames_none_of_its_victims(node, state, culprits, suspects):
    verdict = verdict_on(MADE / f"two_nodes_killed/{node}.log")
    assert (verdict.state, verdict.culprits, verdict.suspects) == (state, culprits, suspects)


def test_with_several_files_a_quote_names_its_file():
    evidence = verdict_on(MADE / "log_dir_raises").findings[0]["evidence"]
    assert evidence[0] == "2/stderr.log, line 5: [rank2]: KeyError: 'bird'"


def test_the_attempt_before_the_last_is_told_too():
    assert "The one before it failed: rank 2 raised KeyError" in str(verdict_on(MADE / "restarts.log"))


def test_the_signs_of_a_job():
    signs = judge_logs([MADE / "srun_killed.log"]).signs
    assert (signs.world_size, signs.slurm_jobs, signs.hosts) == (4, {1}, {"node1", "node2"})
    assert re.fullmatch(r"\d\d-\d\d \d\d:\d\d:\d\d", signs.last_time)
