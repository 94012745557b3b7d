"""A verdict from digests and a few ranks' detail is the verdict from all ranks' detail. Each seed is one job."""

import random

import pytest

from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.heatmap.build import build_grid
from dbgext.analysis.verdict import Evidence, judge
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources import census, survey
from dbgext.tables.folding import partition
from dbgext.tables.reading import read_look
from tests.draws import draws
from tests.large_jobs import ELSEWHERE, MAIN_THREAD, live_body
from tests.recordings import sidecar_with
from tests.simulation import Call, Run, in_step

SEEDS = range(draws(6))
NOW = 1_760_000_100.0
TP, DP, PP = 4, 8, 4
SIZE = TP * DP * PP
FAULTS = ["absent", "many absent", "mismatch", "many mismatch", "swap", "many swap", "device"]
UNREACHABLE = {"status": {"state": "unreachable"}}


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
            steps += [(Call(0, "send", peer=rank + TP * DP), rank) for rank in range(SIZE - TP * DP)]
        op = rng.choice(["all_reduce", "reduce_scatter"])
        steps += [(Call(1 + len(tp) + n, op, 64), None) for n in range(len(dp))]
    return groups, descs, in_step(groups, [*steps, (Call(0, "barrier"), None)])


def bodies_with_fault(seed, faults):
    rng = random.Random(f"{faults}{seed}")
    backend = "nccl" if "device" in faults else rng.choice(["nccl", "gloo"])
    groups, descs, programs = three_way_job(rng, backend)
    dead_device = None
    for fault in faults:
        rank = rng.choice([rank for rank, program in programs.items() if len(program) > 6])
        index = rng.choice([i for i, call in enumerate(programs[rank][:-1]) if i > 3 and call.peer is None])
        wrong = rng.choice([{"size": 3}, {"dtype": "Half"}, {"op": "broadcast"}])
        # A bug in the code strikes at the same place of every replica.
        stage = rank // (TP * DP) * TP * DP
        for each in range(stage + rank % TP, stage + TP * DP, TP) if fault.startswith("many") else [rank]:
            program = programs[each]
            if fault.endswith("absent"):
                del program[index:]
            elif fault.endswith("mismatch"):
                program[index : index + 1] = [call._replace(**wrong) for call in program[index : index + 1]]
            elif fault.endswith("swap"):
                program[index : index + 2] = program[index : index + 2][::-1]
            else:
                dead_device = rank, index
    ahead = rng.choice([0, 3, 50]) if backend == "nccl" else 0
    dumps = Run(groups, programs, dead_device).dumps(ahead, backend=backend)
    described = [(str(n), descs[n], tuple(members)) for n, members in enumerate(groups)]
    return {rank: live_body(dump, [g for g in described if rank in g[2]], NOW) for rank, dump in dumps.items()}


def surveyed(bodies, later=None, silent=()):
    """`later` is what the ranks say by the time that they are asked for detail."""

    def ask(query, ranks):
        replies = Replies(world_size=len(bodies))
        for rank in bodies if ranks is None else ranks:
            answer = Answer(rank, f"node{rank // TP}", 1, (later if later and query.name == "detail" else bodies)[rank])
            if rank in silent:
                replies.failures[rank] = Failure(Code.SILENT, "no answer")
                continue
            answer.body = sidecar_with(answer).call(query.name, query.params)
            replies.answers.append(answer) if query.name == "detail" else replies.add_digest(answer)
        return replies

    replies = survey.look(ask, {})
    replies.answers += [Answer(rank, f"node{rank // TP}", 1, UNREACHABLE) for rank in silent]
    replies.likeness |= {"hosts": [f"node{rank // TP}" for rank in bodies], "pids": [1] * len(bodies)}
    return replies


def in_detail(bodies, silent=()):
    answers = [Answer(r, f"node{r // TP}", 1, UNREACHABLE if r in silent else body) for r, body in bodies.items()]
    return Replies(answers, world_size=len(bodies))


def evidence_of(replies, may_fold):
    look = read_look(replies, is_live=True, may_fold=may_fold)
    return Evidence(Assessment(look, Assessment(look)), look)


def judged(replies, may_fold=True):
    evidence = evidence_of(replies, may_fold)
    return evidence.look, judge(evidence)


def cells(replies, may_fold=True):
    evidence = evidence_of(replies, may_fold)
    return build_grid(evidence, judge(evidence), None, None, False).table()


def blame(judgement):
    causes = {rank: finding.cause for finding in judgement.findings for rank in finding.culprits}
    return judgement.state, causes, judgement.suspects


@pytest.mark.parametrize("fault", ["absent", "many absent", "mismatch", "swap", "device"])
@pytest.mark.parametrize("seed", SEEDS)
def test_digests_give_the_verdict_that_detail_gives(seed, fault):
    bodies = bodies_with_fault(seed, [fault])
    whole_look, whole = judged(in_detail(bodies))
    replies = surveyed(bodies)
    assert len(replies.answers) < SIZE
    look, judgement = judged(replies)
    assert look.crowd
    assert judgement.state == "hung" or fault == "swap"
    assert (judgement.summary, judgement.culprits, judgement.cause) == (whole.summary, whole.culprits, whole.cause)
    assert [(each.where, each.next_step[:20]) for each in judgement.findings[:1]] == [
        (each.where, each.next_step[:20]) for each in whole.findings[:1]
    ]
    assert waiters_by_depth(judgement) == waiters_by_depth(whole)
    unfolded = look.unfold()
    assert counts_by_members(unfolded) == counts_by_members(whole_look)


def waiters_by_depth(judgement):
    return {(arrow.depth, rank) for arrow in judgement.arrows for rank in arrow.waiters}


def counts_by_members(look):
    return {look.group[key].members: counts for key, counts in look.last_seq.items()}


@pytest.mark.parametrize("seed", range(draws(30)))
def test_several_faults_and_silent_hosts_are_blamed_as_in_detail(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(partition, "_MOST_KEPT_APART", rng.choice([0, 256]))
    bodies = bodies_with_fault(seed, rng.sample(FAULTS, rng.choice([1, 2])))
    hosts = rng.sample(range(SIZE // TP), rng.choice([0, 3]))
    silent = {host * TP + lane for host in hosts for lane in range(TP)}
    whole = judged(in_detail(bodies, silent))[1]
    replies = surveyed(bodies, silent=silent)
    assert blame(judged(replies)[1]) == blame(judged(replies, may_fold=False)[1]) == blame(whole)


@pytest.mark.parametrize("may_fold", [True, False])
def test_the_heatmap_from_digests_marks_the_same_cells(may_fold):
    bodies = bodies_with_fault(0, ["mismatch"])
    whole, part = cells(in_detail(bodies)), cells(surveyed(bodies), may_fold)
    assert (whole["state"] == "mismatched").sum() == 1
    assert whole.merge(part, how="outer").shape == whole.shape


def one_group_job(size, absent):
    """All but the absent wait in their ninth collective."""
    world = list(range(size))
    programs = in_step([world], [(Call(0, "all_reduce"), None)] * 9)
    for rank in absent:
        programs[rank].pop()
    dumps = Run([world], programs).dumps(backend="gloo")
    return {rank: live_body(dump, [("0", "default_pg", tuple(world))], NOW) for rank, dump in dumps.items()}


def test_every_kind_gives_detail_however_many_there_are():
    bodies = one_group_job(600, absent=[599])
    for rank in range(599):
        thread = bodies[rank]["stacks"]["threads"][0]
        thread["frames"] = [{"function": "caller", "file": "/app/many.py", "line": rank + 1}, *thread["frames"]]
    replies = surveyed(bodies)
    assert (len(replies.answers), replies.failures) == (600, {})
    assert blame(judged(replies)[1]) == ("hung", {599: "absent"}, [])


def test_a_speaker_that_has_gone_is_replaced():
    bodies = one_group_job(40, absent=[7])
    asked = []

    def ask(query, ranks):
        replies = Replies(world_size=len(bodies))
        for rank in bodies if ranks is None else ranks:
            answer = Answer(rank, "", 1, bodies[rank])
            answer.body = sidecar_with(answer).call(query.name, query.params)
            if query.name == "digest":
                replies.add_digest(answer)
            elif asked.append(rank) or rank == 0:
                replies.failures[rank] = Failure(Code.SILENT, "no answer")
            else:
                replies.answers.append(answer)
        return replies

    assert set(survey.look(ask, {}).failures) == {0}
    assert sorted(asked) == [0, 7, 39]


def test_ranks_that_count_their_groups_differently_are_asked_for_their_names():
    bodies = bodies_with_fault(0, ["absent"])
    assert any(members.startswith("~") for _, _, members, _ in surveyed(bodies).likeness["groups"])
    made = {"name": "7", "desc": "", "members": "0:2:1", "timeout": None, "started": 1.0, "finished": 2.0}
    bodies[5]["communication"]["creations"] = [made]
    assert all(name.isdecimal() for _, name, _, _ in surveyed(bodies).likeness["groups"])


@pytest.mark.parametrize(("stood", "is_settled"), [(3, False), (30, True)])
def test_only_a_wait_that_has_long_stood_needs_no_second_look(stood, is_settled):
    bodies = one_group_job(4, absent=[2])
    for body in bodies.values():
        body["status"]["time"] = body["communication"]["time"] = NOW - 100 + stood
    assessment = Assessment(read_look(in_detail(bodies), is_live=True))
    assert (assessment.has_ripe_fault, bool(assessment.settled)) == (True, is_settled)


def with_heartbeat(body, rank, still):
    """Another thread has used a group of its own five times a second, each rank a little differently far."""
    recorded, beats = body["communication"]["recorders"][0], 300 + rank % 3
    recorded["calls"].append(recorded["calls"][0] | {"group": "9", "desc": "beat", "pg_id": "9", "thread": 99})
    for beat in range(1, beats + 1):
        created = int((NOW - (beats - beat) * 0.2 - 0.01) * 1e9)
        added = {"call": len(recorded["calls"]) - 1, "record": 100 + beat, "seq": beat, "p2p_seq": 0, "done": True}
        for name, value in (added | {"created_ns": created}).items():
            recorded[name].append(value)
    recorded["calls"][0]["thread"] = MAIN_THREAD
    groups = body["communication"]["groups"]
    groups.append(groups[0] | {"name": "9", "desc": "beat", "issued": beats})
    body["stacks"]["threads"].append({"name": "beat", "id": 99, "main": False, "frames": ELSEWHERE})
    body["status"] |= {"idle": 0.01, "still": still}


@pytest.mark.parametrize("still", [60.0, 0.0], ids=["blocked", "polling"])
def test_a_heartbeat_on_many_ranks_hides_no_hang(still, monkeypatch):
    monkeypatch.setattr(survey, "_MOST_MOVING", 4)
    bodies = one_group_job(60, absent=range(40, 50))
    for rank, body in bodies.items():
        with_heartbeat(body, rank, 0.0 if rank in range(40, 50) else still)
    replies = surveyed(bodies)
    assert len(replies.answers) < 5
    assert blame(judged(replies)[1]) == ("hung", dict.fromkeys(range(40, 50), "absent"), [])


def test_ranks_that_train_on_are_neither_culprits_nor_suspects(monkeypatch):
    monkeypatch.setattr(survey, "_MOST_MOVING", 4)
    bodies = one_group_job(60, absent=[3, *range(40, 50)])
    for rank in range(40, 50):
        with_heartbeat(bodies[rank], rank, 0.0)
        bodies[rank]["communication"]["recorders"][0]["calls"][-1]["thread"] = MAIN_THREAD
    assert blame(judged(surveyed(bodies))[1]) == ("hung", {3: "absent"}, [])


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
    judgement = judged(surveyed(bodies_with_fault(0, ["many absent"]), later=finished))[1]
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
