"""Slow jobs: who is late, by how much, and where. Real jobs, whose looks some tests move to other hosts and clocks."""

import time
from dataclasses import replace

import pytest

from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.speed.stragglers import find_straggler
from dbgext.analysis.verdict import Evidence, judge
from dbgext.gathering import diagnosis
from dbgext.protocol.handlers import PING
from dbgext.protocol.process import Process
from tests.harness import TESTS, line_of

pytestmark = pytest.mark.torch

TRAINING, TWO_GROUPS = TESTS / "slow/training.py", TESTS / "slow/two_groups.py"


def start(jobs, script, fault, nproc=4):
    return jobs.start(script, nproc, arguments=[fault]).wait_for_log("READY")


def slow_verdict(running, culprits):
    verdicts = running.verdict_when(lambda verdict: verdict.state == "slow" and verdict.culprits == culprits)
    assert [verdict.summary for verdict in verdicts if not set(verdict.culprits) <= set(culprits)] == []
    print(verdicts[-1])
    return verdicts[-1]


def judged_on_hosts(running, hosts, ahead=0.0, unseen=0.0, error=0.0):
    """The job as if it ran on these hosts, with the clock of host b ahead, and `unseen` more than was measured."""
    look = diagnosis.gather(running.connect()._asker(None), None, with_reason=False)[0].look
    on_b = {rank: float(host == "b") for rank, host in enumerate(hosts)}
    moved = look.ranks["rank"].map(on_b)
    ranks = look.ranks.assign(
        host=list(hosts), time=look.ranks["time"] + moved * ahead, clock_offset=moved * ahead, clock_error=moved * error
    )
    created = look.entries["created"] + look.entries["rank"].map(on_b) * (ahead + unseen)
    look = replace(look, ranks=ranks, entries=look.entries.assign(created=created))
    return judge(Evidence(Assessment(look), look, straggler=find_straggler(look)))


def test_a_slow_dataset_is_found_by_every_verb(jobs, shell):
    running = start(jobs, TRAINING, "dataset")
    line = line_of(TRAINING, "# slow read")
    verdict = slow_verdict(running, [1])
    assert verdict.cause == "straggler"
    assert verdict.where == [{"rank": 1, "file": str(TRAINING), "line": line, "function": "__getitem__"}]
    assert f"goes to __getitem__ (training.py:{line})" in verdict.summary
    assert 60 < int(verdict.summary.partition("lose ")[2].partition("%")[0]) < 90  # 150 ms of 180.
    assert shell.value("%dist_heatmap --by lag").df.groupby("rank")["lag_ms"].median().idxmax() == 1

    profile = shell.value("%dist_profile --duration 1.5")
    shares = profile.breakdown.set_index("rank")
    assert profile.slow == [1]
    assert shares.loc[1, "data_pct"] > 55
    assert (shares.drop(1)["collective_pct"] > 55).all()
    assert shares[["compute_pct", "collective_pct", "data_pct", "other_pct"]].sum(axis=1).tolist() == pytest.approx(
        [100] * 4
    )
    assert "DataLoader" in profile.operators.index[0]
    assert profile.operators["outlier"].iloc[0] == 1
    assert "DataLoader" in profile.compare(0, 1).df["operator"][0]
    assert str(profile).startswith("Rank 1 holds up the others")
    ends = profile.df[profile.df["name"] == "gloo:all_reduce"].eval("end = start_us + duration_us")
    one_end = ends[ends["rank"] == 1]["end"].iloc[2]
    assert ((ends["end"] - one_end).abs().groupby(ends["rank"]).min() < 60_000).all()

    samples = shell.value("%dist_sample --duration 1.5")
    assert samples.slow == [1]
    assert f"in __getitem__ (training.py:{line})" in str(samples).partition("\n")[0]
    assert "Rank 1 against ranks 0,2-3" in samples.differential._repr_html_()
    assert not samples.df["thread"].str.startswith("native-").any()  # As the agent's threads would be named.

    far_apart = judged_on_hosts(running, "aabb", ahead=7.0)
    assert far_apart.culprits == [1]
    assert "not the host: rank 0 on host a is not slow" in far_apart.findings[0].evidence


def test_extra_compute_is_found_with_its_line_and_operator(jobs):
    running = start(jobs, TRAINING, "compute")
    verdict = slow_verdict(running, [2])
    assert [(place["function"], place["line"]) for place in verdict.where] == [
        ("augment", line_of(TRAINING, "# extra work"))
    ]
    profile = running.connect().profile(duration=1)
    assert profile.slow == [2]
    assert (profile.operators.index[0], profile.operators["outlier"].iloc[0]) == ("aten::mm", 2)
    assert profile.breakdown.set_index("rank")["compute_pct"].idxmax() == 2


def test_a_moving_straggler_is_slow_with_no_culprit(jobs):
    running = start(jobs, TRAINING, "moving")
    assert "the straggler moves" in slow_verdict(running, []).summary
    # Ranks are watched for a second at most, and a collection that outlasts that is not seen whole.
    verdict = running.verdict_when(lambda verdict: "garbage collection" in verdict.summary)[-1]
    assert (verdict.cause, verdict.where) == (None, [])


def test_a_rank_that_was_kept_waiting_in_another_group_is_not_blamed(jobs):
    verdict = slow_verdict(start(jobs, TWO_GROUPS, "3"), [3])
    assert [place["line"] for place in verdict.where] == [line_of(TWO_GROUPS, "# slow layer")]
    assert "rank 2 is late too, but only after waiting in another group" in str(verdict)


def test_a_slow_host_whose_ranks_are_on_time_for_each_other(jobs):
    running = start(jobs, TWO_GROUPS, "23")
    assert "host" not in slow_verdict(running, [2, 3]).summary
    judgement = judged_on_hosts(running, "aabb", ahead=-4.0)
    assert judgement.culprits == [2, 3]
    assert "all ranks of host b (ranks 2-3)" in judgement.summary
    assert "all ranks of" not in judged_on_hosts(running, "abab").summary


def test_jitter_and_skewed_clocks_get_no_finding(jobs, monkeypatch):
    running = start(jobs, TRAINING, "jitter")
    until = time.monotonic() + 4
    verdicts = running.verdict_when(lambda _: time.monotonic() > until)
    assert [str(verdict) for verdict in verdicts if verdict.state != "healthy" or verdict.findings] == []
    assert running.connect().profile(duration=2).slow == []
    assert judged_on_hosts(running, "aabb", ahead=5.0).findings == []
    # A clock that was measured wrongly looks like a straggler, unless its error is known.
    assert judged_on_hosts(running, "aaab", unseen=0.2).culprits == [3]
    assert judged_on_hosts(running, "aaab", unseen=0.2, error=0.3).findings == []

    monkeypatch.setattr(Process, "is_local", False)  # So that clocks are measured, as they are for other hosts.
    answers = running.connect()._ask(PING({}), None, None).answers
    assert all(abs(answer.clock_offset) <= answer.clock_error > 0 for answer in answers)
    assert running.connect().diagnose().findings == []


def test_the_line_of_a_step_too_long_to_watch_comes_from_heartbeats(jobs):
    running = jobs.start("""
        def slow_part():
            time.sleep(1.4)
        dist.init_process_group("gloo")
        print("READY", flush=True)
        while True:
            if dist.get_rank() == 1:
                slow_part()
            dist.all_reduce(torch.ones(1))
    """).wait_for_log("READY")
    assert [place["function"] for place in slow_verdict(running, [1]).where] == ["slow_part"]
