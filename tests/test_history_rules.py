"""The rules on histories, with made-up series that pass through the sidecar's own bounded stores."""

import math
import random
import time

import pytest

from dbgext.analysis.explain.judgement import Judgement
from dbgext.analysis.explain.over_time import with_history
from dbgext.analysis.numerics.bands import lay_out
from dbgext.gathering.history import _singled_out
from dbgext.protocol.messages.history import HistoryReply
from dbgext.protocol.numerics import tick_of
from dbgext.protocol.replies import Answer, Replies
from dbgext.results.history import History
from dbgext.sidecar import memory
from dbgext.sidecar.timeline import Timeline
from dbgext.sources.checking import checked
from dbgext.tables.history import read_histories

MB, START = 1e6, 1.7e9
HEALTHY = Judgement("healthy", "HEALTHY: it moves.")


def steady(_):
    return 0.1


def lived(seconds, step_time=steady, private=lambda _: 0, on_gpu=None, checks=lambda _: []):
    """A rank's timeline. `step_time` and `checks` are functions of the step, and the memories of the time."""
    timeline, now, step, next_beat, ended, told = Timeline(0), 0.0, 0, 0.0, [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: START + now)
        patch.setattr(memory, "resident", lambda _: (int(900 * MB + private(now)), int(500 * MB + private(now))))
        while now < seconds:
            now += (took := step_time(step))
            ended.append((step, START + now, took))
            told += checks(step)
            step += 1
            if now > next_beat or now >= seconds:
                device = (int(on_gpu(now)), 80_000_000_000) if on_gpu else None
                timeline.note({"steps": ended, "device_memory": device, "checks": told})
                timeline.sample_memory(step)
                next_beat, ended, told = now + max(0.5, seconds / 3000), [], []
    return timeline


def replies(*timelines, **params):
    bodies = [{**each.describe({"readings": "few", **params}), "host_room": 6_000_000_000} for each in timelines]
    answers = [Answer(rank, "node", 1, checked(body, HistoryReply)) for rank, body in enumerate(bodies)]
    return Replies(answers, world_size=len(answers))


def judged(*timelines, earlier=HEALTHY):
    return with_history(earlier, read_histories(replies(*timelines, most_rows=256)), has_ended=False)


def causes(*timelines):
    return [finding.cause for finding in judged(*timelines).findings]


def noise(size):
    dice = random.Random(0)
    return lambda: dice.uniform(0, size)


@pytest.mark.parametrize("seconds", [25, 40, 75, 130, 600])
@pytest.mark.parametrize(
    "shape",
    [
        lambda t: 400 * MB * min(t / 10, 1),
        lambda t: 900 * MB * (1 - math.exp(-t / 6)),
        lambda t: 20 * MB * (t % 3),
        lambda t: 20 * MB * (t % 11),
        lambda t: 500 * MB * (t > 20),
        lambda t, wobble=noise(200 * MB): wobble(),  # noqa: B008
    ],
    ids=["warm-up", "cache", "sawtooth", "long sawtooth", "one allocation", "noise"],
)
def test_memory_that_is_bounded_is_no_finding(shape, seconds):
    assert causes(lived(seconds, private=shape)) == []


@pytest.mark.parametrize("seconds", range(170, 400, 23))
def test_a_tooth_that_is_longer_than_the_window_is_known_by_the_one_before(seconds):
    assert causes(lived(seconds, private=lambda t: 10 * MB * (t % 80))) == []


@pytest.mark.parametrize(
    ("seconds", "shape"),
    [
        (30, lambda t: 5 * MB * t),
        (200, lambda t: 5 * MB * t + 50 * MB * (t % 4)),
        (900, lambda t: 5 * MB * max(t - 700, 0)),
        (900, lambda t, wobble=noise(100 * MB): 5 * MB * t + wobble()),  # noqa: B008
    ],
    ids=["plain", "under a sawtooth", "late", "under noise"],
)
def test_a_leak_is_found_with_its_pace_and_its_end(seconds, shape):
    verdict = judged(lived(seconds), lived(seconds, private=shape))
    assert (verdict.state, verdict.cause, verdict.culprits) == ("healthy", None, [])
    assert [(finding.cause, finding.culprits) for finding in verdict.findings] == [("memory_growth", [1])]
    assert float(verdict.summary.partition("grows by ")[2].split()[0]) == pytest.approx(300, rel=0.1)
    assert int(verdict.summary.partition("runs out in about ")[2].split()[0]) in range(18, 22)


def test_ranks_share_their_hosts_memory_but_not_a_gpus():
    on_host = lived(60, private=lambda t: 5 * MB * t)
    assert "the host runs out in about 10 min" in judged(on_host, lived(60, private=lambda t: 4.9 * MB * t)).summary
    on_gpu = lived(60, on_gpu=lambda t: 100 * MB * t)
    assert "the GPU runs out in about 12 min" in judged(on_gpu, on_gpu).summary


@pytest.mark.parametrize("seconds", [15, 33, 70, 400])
@pytest.mark.parametrize(
    "step_time",
    [
        lambda step: 3.0 if step < 3 else 0.1,
        lambda step: 4.0 if step % 60 == 59 else 0.1,
        lambda step: 2.0 if step % 20 == 19 else 0.001,
        lambda step: 9.0 if step == 150 else 0.1,
        lambda step: 0.002 + step * 1e-8,
    ],
    ids=["warm-up", "evaluations", "a host that runs ahead", "one pause", "too little"],
)
def test_steps_that_have_not_grown_are_no_finding(step_time, seconds):
    assert causes(lived(seconds, step_time)) == []


def test_a_step_time_that_has_grown_is_told_with_how():
    assert "from 20 ms to 2" in judged(lived(30, lambda step: 0.01 + 0.001 * step)).summary
    (finding,) = judged(lived(9000, lambda step: 0.3 if step >= 86_000 else 0.1)).findings
    assert (finding.cause, finding.culprits) == ("slowing", [])
    assert finding.step == pytest.approx(86_000, rel=0.01)


def test_a_history_stays_bounded_and_keeps_its_start_and_its_latest_steps():
    long_run = lived(20_000, checks=lambda step: [check(step)] if step < 20_000 else [])
    (answer,) = replies(long_run, readings="all").answers
    steps = [row[0] for row in answer.body["steps"]]
    assert len(steps) <= 1536
    assert len(answer.body["memory"]) <= 257
    assert len(answer.body["numerics"]["pieces"][0]["readings"]) <= 8200
    assert steps[0] == 0
    assert steps[-1000:] == list(range(steps[-1] - 999, steps[-1] + 1))


def test_an_outlier_is_drawn_apart_from_the_band():
    drawn = replies(*[lived(30)] * 5, lived(30, private=lambda _: 1800 * MB))
    seconds, used = lay_out(read_histories(drawn), 50)
    assert (list(seconds.outliers), list(used.outliers), used.high.max()) == ([], [5], 900 * MB)
    result = History(drawn, is_sample=False, has_ended=False)
    assert "rank 5: 2.7 GB" in result._repr_html_()
    assert "memory, rank 5" in [trace.name for trace in result.figure.data]


def check(
    step,
    phase=None,
    total=None,
    norm=4.0,
    is_scaled=False,
    value="nan",
    loss=1.0,
    replicas="0:3:1",
    tie="exact",
    batch=None,
):
    piece = {"name": "<b>weight", "part": 0, "replicas": replicas, "tie": tie}
    flaw = {"step": step, "phase": phase, "tensor": "x", "value": value, "site": None, "is_scaled": is_scaled}
    reading = tick_of(step + 1, 1), step, float(step) / 1000 if total is None else total, norm, False
    return {
        "step": step,
        "loss": loss,
        "flaw": flaw if phase else None,
        "is_held": False,
        "batch": None if batch is None else (step, batch),
        "plan": 1,
        "readings": [(piece, reading)],
        "data_groups": ["0:3:1"],
        "learning_rates": [],
    }


def checked_ranks(options_of, count=3, seconds=30):
    """`options_of(rank, step)` gives what is special in a check."""
    return [lived(seconds, checks=lambda step, r=rank: [check(step, **options_of(r, step))]) for rank in range(count)]


SPOILED = {"phase": "loss", "total": "nan", "norm": "nan"}


def test_an_earlier_flaw_that_was_handled_is_not_the_origin():
    def options_of(rank, step):
        if step in (100, 99) and rank == 0:
            return {"phase": "gradient", "is_scaled": True} if step == 99 else {"total": "nan"}
        if step == 100:
            return {"phase": "input" if rank == 2 else None, "total": "nan"}
        return SPOILED if step > 100 else {"phase": "loss" if (rank, step) == (1, 50) else None}

    verdict = judged(*checked_ranks(options_of))
    assert (verdict.state, verdict.culprits, verdict.findings[0].step) == ("diverged", [2], 100)


@pytest.mark.parametrize(("first", "culprits", "suspects"), [({0, 1}, [0, 1], []), ({2, 3}, [], [2, 3])])
def test_ranks_that_go_wrong_together_are_blamed_only_if_they_are_replicas(first, culprits, suspects):
    ranks = checked_ranks(lambda rank, step: SPOILED if step > 100 - (rank in first) else {}, count=4)
    assert (judged(*ranks).culprits, judged(*ranks).suspects) == (culprits, suspects)


@pytest.mark.parametrize(("phase", "value"), [("gradient", "nan"), ("loss", "inf")])
def test_overflows_count_only_once_a_scaler_has_tried_every_scale(phase, value):
    def overflowing_from(first):
        flawed = {"phase": phase, "value": value, "is_scaled": True, "total": 1.0}
        return checked_ranks(lambda rank, step: flawed if rank == 1 and step >= first else {"total": 1.0})

    assert causes(*overflowing_from(270)) == []
    assert judged(*overflowing_from(150)).culprits == [1]


def test_the_first_rank_of_a_blow_up_is_only_a_suspect():
    ranks = checked_ranks(lambda rank, step: SPOILED if step > 20 - (rank == 1) else {"loss": 10.0**step})
    assert (judged(*ranks).culprits, judged(*ranks).suspects) == ([], [1])


def test_a_job_that_has_gone_back_to_a_checkpoint_is_healthy_again():
    assert causes(*checked_ranks(lambda _, step: SPOILED if 100 <= step < 150 else {})) == []


@pytest.mark.parametrize(
    ("tie", "gap", "found"), [("exact", 1e-6, []), ("exact", 1e-3, ["drift"]), ("close", 1e-2, [])]
)
def test_rounding_is_no_drift(tie, gap, found):
    assert causes(*checked_ranks(lambda rank, _: {"tie": tie, "total": 1 + gap * (rank == 1)})) == found


def test_of_two_replicas_that_differ_neither_is_blamed():
    verdict = judged(*checked_ranks(lambda rank, step: {"total": float(rank * (step > 9))}, count=2))
    assert (verdict.state, verdict.culprits, verdict.suspects) == ("diverged", [], [0, 1])


def test_replicas_that_never_reduce_get_a_note_and_no_verdict():
    verdict = judged(*checked_ranks(lambda rank, _: {"tie": "loose", "total": float(rank)}))
    assert (verdict.state, verdict.cause) == ("healthy", None)
    assert "as local SGD does" in verdict.summary


def test_one_made_up_batch_is_not_the_same_data():
    assert causes(*checked_ranks(lambda *_: {"batch": 7})) == []
    (finding,) = judged(*checked_ranks(lambda rank, step: {"batch": step * (1 + rank % 2)})).findings
    assert (finding.cause, finding.culprits) == ("same_data", [0, 2])


def test_the_digests_of_a_large_job_single_out_its_odd_ranks():
    usual, drifted, leaking, origin = (
        lived(30, checks=lambda step: [check(step, "loss" if step > 280 else None)]),
        lived(30, checks=lambda step: [check(step, total=9.0)]),
        lived(30, private=lambda t: 5 * MB * t),
        lived(30, checks=lambda step: [check(step, "loss" if step > 279 else None)]),
    )
    facts_by_kind = {timeline: timeline.facts() for timeline in (usual, drifted, leaking, origin)}
    facts = {}
    for rank in range(10_000):
        for fact in facts_by_kind[{7001: drifted, 8002: leaking, 9003: origin}.get(rank, usual)]:
            facts.setdefault(fact, []).append(f"{rank}:1:1")
    chosen = _singled_out(Replies(facts=facts))
    assert {7001, 8002, 9003} <= set(chosen)
    assert len(chosen) < 100
