"""Rank sets, the registry, the wire and the fan-out."""

import contextlib
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbgext import DbgextError
from dbgext.protocol.failures import INTERRUPTED, Code
from dbgext.protocol.fanout import Request, fan_out
from dbgext.protocol.places import Owner, owner_of
from dbgext.protocol.process import Process
from dbgext.protocol.ranksets import format_ranks, pack_members, parse_ranks, unpack_members
from dbgext.protocol.registry import Registry
from dbgext.protocol.wire import WireError, parse_head


@given(st.sets(st.integers(0, 300), min_size=1))
def test_rank_sets_round_trip(ranks):
    assert parse_ranks(format_ranks(ranks)) == parse_ranks(ranks) == sorted(ranks)


@given(st.lists(st.integers(0, 50), unique=True))
def test_members_keep_their_order(members):
    assert unpack_members(pack_members(members)) == tuple(members)


@pytest.mark.parametrize("text", ["", "a", "3-1", "-1", "1,,2", "0-999999999", "1.5", "٣", [], [1.5], -1])
def test_bad_rank_sets(text):
    with pytest.raises(DbgextError, match="like 0-3,7"):
        parse_ranks(text)


@given(st.binary(max_size=200))
def test_any_bytes_are_a_head_or_refused(data):
    with contextlib.suppress(WireError):
        assert parse_head(data + b"\r\n\r\n").body_start <= len(data) + 4


@pytest.mark.parametrize(
    ("file", "owner"),
    [
        ("/home/me/torch/train.py", Owner.USER),
        ("/env/lib/python3.11/site-packages/transformers/trainer.py", Owner.PACKAGE),
        ("/env/bin/train", Owner.PACKAGE),
        ("/src/pytorch/torch/distributed/distributed_c10d.py", Owner.RUNTIME),
        ("/usr/lib/python3.12/queue.py", Owner.RUNTIME),
        ("libtorch_cpu.so", Owner.RUNTIME),
        ("/env/lib/python3.11/site-packages/dbgext/agent/calls.py", Owner.DBGEXT),
    ],
)
def test_whose_code_a_file_is(file, owner):
    assert owner_of(file) == owner


def noted(tmp_path, *records):
    registry = Registry(tmp_path)
    for pid, (launch, attempt, rank, started, ended) in enumerate(records):
        exit_note = ended and {"time": ended, "status": 0, "exception": None}
        registry.note(Process("job", "", launch, attempt, launch, pid, rank, 2, started=started, exit=exit_note))
    return [process.pid for process in registry.processes("job")]


def test_a_rank_that_exited_stays_in_its_run(tmp_path):
    assert noted(tmp_path, ("a", "0", 0, 10, 20), ("b", "0", 1, 11, None)) == [0, 1]


def test_an_earlier_run_with_the_same_name_is_left_out(tmp_path):
    assert noted(tmp_path, ("a", "0", 0, 10, 20), ("b", "0", 1, 10, 20), ("c", "0", 0, 30, None)) == [2]


def test_hosts_count_restarts_separately(tmp_path):
    records = ("a", "0", 0, 10, 20), ("b", "0", 1, 10, 20), ("a", "1", 0, 30, None), ("b", "0", 1, 30, None)
    assert noted(tmp_path, *records) == [2, 3]


def test_a_damaged_line_is_passed_over_and_a_newer_one_refused(tmp_path):
    noted(tmp_path, ("a", "0", 0, 10, None))
    path = tmp_path / "jobs/job/a.jsonl"
    path.write_text(path.read_text() + '\n{"version": 1, "jo')
    assert len(Registry(tmp_path).processes("job")) == 1
    path.write_text('{"version": 99, "job": "job"}')
    with pytest.raises(DbgextError, match="Upgrade dbgext"):
        Registry(tmp_path).processes("job")


def test_each_failure_has_its_reason_and_an_interrupt_keeps_what_came():
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        requests = [Request(["127.0.0.1"], each.getsockname()[1], lambda: b"hello") for each in (silent, closed)]
        assert [(code, text.rpartition(": ")[2]) for code, text in fan_out(requests, 0.2)] == [
            (Code.SILENT, "no answer in 0.2 s"),
            (Code.REFUSED, "connection refused"),
        ]

        def interrupt(done, _total):
            if done:
                raise KeyboardInterrupt

        first, second = fan_out(requests, 60, interrupt)
        assert first == INTERRUPTED
        assert second.code == Code.REFUSED
