"""A verdict from digests and a few ranks' detail is the verdict from all ranks' detail. Each seed is one job."""

import random

import pytest

from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.heatmap.build import build_grid
from dbgext.analysis.verdict import Evidence, judge
from dbgext.protocol import digests
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources import census, survey
from dbgext.tables.reading import read_look
from tests.draws import draws
from tests.large_jobs import live_body
from tests.simulation import Call, Run, in_step

SEEDS = range(draws(6))
NOW = 1_760_000_100.0
TP, DP, PP = 4, 10, 2
SIZE = TP * DP * PP


@pytest.fixture(autouse=True)
def _one_rank_speaks_even_for_a_rare_kind(monkeypatch):
    monkeypatch.setattr(census, "_RARE", 0)


def three_way_job(rng, backend):
    """Tensor, data and pipeline parallelism. Each replica has its own sequence length."""
    tp = [list(range(first, first + TP)) for first in range(0, SIZE, TP)]
    dp = [list(range(stage * TP * DP + lane, (stage + 1) * TP * DP, TP)) for stage in range(PP) for lane in range(TP)]
    groups, descs = [list(range(SIZE)), *tp, *dp], ["default_pg", *["tp"] * len(tp), *["dp"] * len(dp)]
    steps = [(Call(0, "all_reduce"), None)]
    for _ in range(3):
        steps += [(Call(1 + n, "all_reduce", 100 + n), None) for n in range(len(tp))]
        if backend == "nccl":
            steps += [(Call(0, "send", peer=rank + TP * DP), rank) for rank in range(TP * DP)]
        op = rng.choice(["all_reduce", "reduce_scatter"])
        steps += [(Call(1 + len(tp) + n, op, 64), None) for n in range(len(dp))]
    return groups, descs, in_step(groups, [*steps, (Call(0, "barrier"), None)])


def bodies_with_fault(seed, fault):
    rng = random.Random(f"{fault}{seed}")
    backend = "nccl" if fault == "device" else rng.choice(["nccl", "gloo"])
    groups, descs, programs = three_way_job(rng, backend)
    rank, dead_device = rng.randrange(SIZE), None
    program = programs[rank]
    index = rng.choice([i for i, call in enumerate(program[:-1]) if i > 3 and call.peer is None])
    if fault == "absent":
        del program[index:]
    elif fault == "many absent":
        for each in range(0, SIZE // PP, TP):
            del programs[each][4:]
    elif fault == "mismatch":
        program[index] = program[index]._replace(**rng.choice([{"size": 3}, {"dtype": "Half"}, {"op": "broadcast"}]))
    elif fault == "swap":
        program[index : index + 2] = program[index + 1], program[index]
    else:
        dead_device = rank, index
    ahead = rng.choice([0, 3, 50]) if backend == "nccl" else 0
    dumps = Run(groups, programs, dead_device).dumps(ahead, backend=backend)
    described = [(str(n), descs[n], tuple(members)) for n, members in enumerate(groups)]
    return {rank: live_body(dump, [g for g in described if rank in g[2]], NOW) for rank, dump in dumps.items()}


def surveyed(bodies, later=None):
    """`later` is what the ranks say by the time that they are asked for detail."""

    def ask(query, ranks):
        replies = Replies(world_size=len(bodies))
        for rank in bodies if ranks is None else ranks:
            body = (later if later and query.name == "detail" else bodies)[rank]
            facts = digests.of_look(rank, body)
            if query.name == "digest":
                replies.add_digest(Answer(rank, "", 1, {"facts": facts}))
            else:
                replies.answers.append(Answer(rank, "", 1, body | {"own_facts": facts}))
        return replies

    replies = survey.look(ask, {})
    replies.likeness |= {"hosts": [""] * len(bodies), "pids": [1] * len(bodies)}
    return replies


def judged(replies):
    look = read_look(replies, is_live=True)
    assessment = Assessment(look, Assessment(look))
    return look, judge(Evidence(assessment, look))


def cells(replies):
    look = read_look(replies, is_live=True)
    evidence = Evidence(Assessment(look, Assessment(look)), look)
    return build_grid(evidence, judge(evidence), list(range(SIZE)), None, False).table()


@pytest.mark.parametrize("fault", ["absent", "many absent", "mismatch", "swap", "device"])
@pytest.mark.parametrize("seed", SEEDS)
def test_digests_give_the_verdict_that_detail_gives(seed, fault):
    bodies = bodies_with_fault(seed, fault)
    whole = judged(Replies([Answer(rank, "", 1, body) for rank, body in bodies.items()], world_size=SIZE))
    replies = surveyed(bodies)
    assert len(replies.answers) < SIZE
    look, judgement = judged(replies)
    assert judgement.state == "hung" or fault == "swap"
    assert (judgement.summary, judgement.culprits, judgement.cause) == (
        whole[1].summary,
        whole[1].culprits,
        whole[1].cause,
    )
    assert [(a.waiters, a.awaited) for a in judgement.arrows] == [(a.waiters, a.awaited) for a in whole[1].arrows]
    assert look.last_seq == whole[0].last_seq


def test_the_heatmap_from_digests_marks_the_same_cells():
    bodies = bodies_with_fault(0, "mismatch")
    whole = cells(Replies([Answer(rank, "", 1, body) for rank, body in bodies.items()], world_size=SIZE))
    part = cells(surveyed(bodies))
    assert (whole["state"] == "mismatched").sum() == 1
    assert whole.merge(part, how="outer").shape == whole.shape


@pytest.mark.parametrize("seed", SEEDS)
def test_too_many_kinds_blame_no_other_rank(seed, monkeypatch):
    bodies = bodies_with_fault(seed, "absent")
    culprits = judged(surveyed(bodies))[1].culprits
    monkeypatch.setattr(survey, "MOST_DETAILED", 1 + seed)
    replies = surveyed(bodies)
    replies.answers += [Answer(rank, "", 1, {"status": {"state": "not_asked"}}) for rank in replies.failures]
    assert set(judged(replies)[1].culprits) <= set(culprits)


def test_ranks_caught_between_two_calls_are_not_stuck():
    """Rank 0 has long waited for two that train together. Their stacks show a call that their recorders have ended."""
    groups = [[0, 1, 2], [1, 2]]
    dumps = Run(groups, {0: [Call(0, "barrier")], 1: [Call(1, "all_reduce")], 2: [Call(1, "all_reduce")]}).dumps(
        backend="gloo"
    )
    described = [("0", "default_pg", (0, 1, 2)), ("1", "", (1, 2))]
    bodies = [live_body(dumps[rank], described[: 1 + bool(rank)], NOW - 99.99 * bool(rank)) for rank in dumps]
    for body in bodies:
        body["stacks"] = bodies[0]["stacks"]
    assert (
        judged(Replies([Answer(rank, "", 1, body) for rank, body in enumerate(bodies)], world_size=3))[1].state
        == "healthy"
    )


def test_a_job_that_has_moved_on_since_its_digests_is_not_hung():
    rng = random.Random(0)
    groups, descs, programs = three_way_job(rng, "gloo")
    described = [(str(n), descs[n], tuple(members)) for n, members in enumerate(groups)]
    dumps = Run(groups, programs).dumps(backend="gloo")
    finished = {rank: live_body(dump, [g for g in described if rank in g[2]], NOW) for rank, dump in dumps.items()}
    judgement = judged(surveyed(bodies_with_fault(0, "many absent"), later=finished))[1]
    assert (judgement.state, judgement.culprits) == ("healthy", [])


@pytest.mark.parametrize("state", ["unreachable", "stopped"])
def test_a_rank_that_froze_inside_a_collective_is_blamed_and_not_the_peer_that_it_left_there(state):
    """Rank 1 got all that it needed from rank 0, and rank 2 did not."""
    world = [0, 1, 2]
    dumps = Run([world], in_step([world], [(Call(0, "all_reduce"), None)] * 9), (2, 6)).dumps(backend="gloo")
    bodies = {rank: live_body(dump, [("0", "default_pg", tuple(world))], NOW) for rank, dump in dumps.items()}
    bodies[0] = {"status": {"state": state}}
    judgement = judged(Replies([Answer(rank, "", 1, body) for rank, body in bodies.items()], world_size=3))[1]
    assert (judgement.cause, judgement.culprits) == (state, [0])
