"""The rows of `collectives`: what the verdict rests on is among them, and the rest is counted."""

import re

import pytest

import dbgext
from dbgext.analysis.differences.alignment import describe_call
from dbgext.gathering import diagnosis
from tests.answers import ZOO
from tests.draws import some_of
from tests.harness import SHARED
from tests.recordings import replayed
from tests.scenario import Scenario
from tests.simulation import Call, Run, write
from tests.test_replays import SETTLED_S

DUMPS = SHARED / "data/fr"
PIPELINES = [name for name in ZOO if "pipeline" in name and not ZOO[name].is_twin]
OTHER_HANGS = [name for name in ZOO if ZOO[name].truth["state"] == "hung" and name not in PIPELINES]


def check(job):
    evidence, _ = diagnosis.gather(job._asker(None), None)
    result = job.collectives()
    table, positions = result.df, result._listing.positions
    collectives = {(each.group, each.seq) for each in positions if each.seq is not None}
    transfers = {(each.pending[0], each.sides[0].call) for each in positions if each.seq is None}
    faults = [standstill.fault for standstill in evidence.assessment.settled]
    for operation in (operation for fault in faults for operation in fault.operations):
        if operation.kind == "collective":
            assert (operation.entry.group, operation.entry.seq) in collectives
        elif operation.kind == "transfer":
            assert (operation.entry.rank, describe_call(operation.entry)) in transfers

    is_transfer = table["seq"].isna()
    blamed = table[is_transfer & ~table["done"] & table["rank"].isin([r for fault in faults for r in fault.culprits])]
    listed = {(side.entry.rank, side.entry.op, side.entry.peer) for each in positions for side in each.sides}
    assert set(zip(blamed["rank"], blamed["op"], blamed["peer"].fillna(-1), strict=True)) <= listed

    for each in positions:
        assert set(each.missing) <= set(evidence.look.group[each.group].members)
        if each.seq is not None:
            issuers = table.loc[(table["group"] == each.group) & (table["seq"] >= each.seq), "rank"]
            assert set(each.missing).isdisjoint(issuers)

    recorded = table[~is_transfer].groupby(["group", "seq"]).ngroups + is_transfer.sum()
    counts = [(int(shown), int(total)) for shown, total in re.findall(r"(\d+) of (\d+)", str(result).replace(",", ""))]
    shown = sum(each.count for each in positions)
    assert tuple(map(sum, zip(*counts, strict=True))) == ((shown, recorded) if shown < recorded else ())
    return str(result)


@pytest.mark.skipif(not DUMPS.is_dir(), reason=f"the third-party dumps are not in {DUMPS}")
@pytest.mark.parametrize(
    ("folder", "headline"),
    [
        ("gpu_error_1st", "pending on rank 12."),
        ("gpu_error_2nd", "pending on rank 9."),
        ("lock_gil_1st", "missing on rank 9."),
        ("lock_gil_2nd", "missing on rank 10."),
    ],
)
def test_real_dumps_open_on_a_culprit(folder, headline):
    assert check(dbgext.connect(DUMPS / folder)).splitlines()[0].endswith(headline)


@pytest.mark.parametrize("name", [*PIPELINES, *some_of(OTHER_HANGS)])
def test_recorded_hangs(name):
    check(replayed(name, SETTLED_S))


def test_a_rank_with_an_older_dump_owes_nothing(tmp_path):
    run = Run([[0, 1, 2]], {rank: [Call(0, "all_reduce")] * 4 for rank in range(3)})
    earlier = Run([[0, 1, 2]], {rank: [Call(0, "all_reduce")] * 2 for rank in range(3)})
    result = dbgext.connect(write(tmp_path, run.dumps() | {2: earlier.dumps()[2]})).collectives()
    assert [each.missing for each in result._listing.positions] == [[]] * 4


def test_a_culprits_transfers_come_before_those_of_many_bystanders():
    job = Scenario(ranks=64, backend="nccl")
    job.all_reduce(times=5)
    for rank in range(63):
        job.rank(rank).receive(rank + 1).synchronise()
    job.rank(63).blocks_in("queue.get", line=19)
    text = check(job.after(seconds=30).job)
    assert text.splitlines()[0].endswith("is pending on rank 62, and its other end is missing on rank 63.")
    assert re.search(r"25 of 63 sends and receives\. Of the rest, 38 are pending", text)
