"""The hard large job of `tests/mesh`, and the arrays that a folded look is made of."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dbgext
from dbgext.arrays.packed import as_sorted, pack, unpack
from dbgext.arrays.seating import Seating
from dbgext.gathering import diagnosis
from dbgext.gathering.asking import Asker
from dbgext.job import Job
from dbgext.protocol.ranksets import format_ranks, pack_members, unpack_members
from dbgext.protocol.seats import seats_of
from tests.harness import TESTS
from tests.mesh.layout import SMALLEST, Layout
from tests.mesh.model import MeshJob
from tests.mesh.outcome import EMULATED, outcome
from tests.offline import OfflineSource, replies_of

MEDIUM = Layout(tp=4, ep=2, blocks=12, pp=4)


def source_of(model):
    return OfflineSource(model.size, lambda query, ranks: replies_of(model, query, ranks))


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("dbgext.sources.survey._MOST_MOVING", 8)
    monkeypatch.setattr("dbgext.gathering.diagnosis._MOST_FURTHER_LOOKS", 1)
    monkeypatch.setattr("dbgext.gathering.diagnosis._LONGEST_WAIT_S", 0.3)
    return MeshJob(MEDIUM, silent_share=0.05)


@pytest.mark.usefixtures("model")
def test_the_simulation_stands_as_the_emulated_job_did():
    assert outcome(Job(source_of(MeshJob(SMALLEST, silent_share=0)), 10)) == json.loads(EMULATED.read_text())


def test_both_faults_are_named_and_silent_hosts_only_suspected(model, monkeypatch):
    verdict = Job(source_of(model), 10).diagnose()
    assert (verdict.state, verdict.culprits, set(verdict.suspects)) == ("hung", model.culprits, model.silent)
    lines = {(place["rank"], place["line"]) for place in verdict.where if place["file"] != "/app/train.py"}
    assert lines == {(MEDIUM.mismatched, 19), (MEDIUM.absent, 77)}
    monkeypatch.setenv("DBGEXT_DIRECT_RANKS", str(model.size))
    in_detail = Job(source_of(model), 10).diagnose()
    assert verdict.summary.partition(":")[2] == in_detail.summary.partition(":")[2]


def test_the_rows_of_a_look_do_not_grow_with_the_job(model):
    def rows_at(blocks):
        source = source_of(MeshJob(MEDIUM._replace(blocks=blocks), silent_share=0))
        look = diagnosis.gather(Asker(source, 10), None)[0].look
        return len(look.rank), len(look.group), len(look.entries)

    assert rows_at(300) == rows_at(100)


def test_the_heatmap_has_every_rank_in_its_frame_and_finds_a_group_by_its_name(model):
    job = Job(source_of(model), 10)
    table = job.heatmap().df
    assert set(table.loc[table["state"] == "mismatched", "rank"]) == {MEDIUM.mismatched}
    assert (
        set(range(model.size)) - set(table["rank"])
        == {rank for rank in range(model.size) if MEDIUM.place_of(rank)[1] == MEDIUM.blocks - 1} - model.silent
    )
    first = MEDIUM.mismatched - MEDIUM.tp + 1
    one = job.heatmap(group=str(model.size + first)).df
    assert set(one.loc[one["state"] != "not a member", "rank"]) == set(range(first, first + MEDIUM.tp))


def test_a_snapshot_with_shapes_gives_the_same_verdict(model, tmp_path):
    job = Job(source_of(model), 10)
    job.save(tmp_path / "mesh.zip")
    saved = dbgext.connect(tmp_path / "mesh.zip")
    assert saved._source.file.manifest.version == 2
    assert (saved.diagnose().culprits, set(saved.diagnose().suspects)) == (model.culprits, model.silent)


def test_version_2_stays_readable():
    """The sample is never made again: it stands for the files that users have."""
    assert dbgext.connect(TESTS / "snapshots/version-2.zip").diagnose().culprits == [115, 205]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 9), st.integers(1, 8))))
def test_arrays_of_ranks_pack_and_read_as_lists_do(runs):
    ranks = sorted({first + step * stride for first, count, stride in runs for step in range(count)})
    packed = pack(np.array(ranks, int))
    assert list(unpack_members(packed)) == unpack(packed).tolist() == unpack(pack_members(ranks)).tolist() == ranks
    assert format_ranks(as_sorted(np.array(ranks, int)), 3) == format_ranks(reversed(ranks), 3)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 20))
def test_each_member_finds_its_group_by_the_shape(first, count, stride):
    members = tuple(range(first, first + count * stride, stride))
    (seat,) = seats_of([{"name": "7", "desc": "tp", "members": pack_members(members)}], by_shape=True)
    seating = Seating([(0, *seat, pack_members(members))], members[-1] + 1)
    assert {seating.members_of(int(seating.group_in[0][rank])) for rank in members} == {members}
