"""Logs as users bring them: cut, appended to, or under a collector's prefix. The verdict may only become less sure."""

import re

import pytest

from dbgext.gathering.logs import NotALogError, judge_logs
from dbgext.results.verdict import Verdict
from tests.harness import TESTS
from tests.log_texts import LOST_PEER, TORCH, cancelled, prefixed, steps, timeout, torchrun, traceback

INTERRUPTED = (
    "Received 2 death signal, shutting down workers\nTraceback (most recent call last):\n"
    f'  File "{TORCH}/distributed/run.py", line 9, in <module>\n'
    "torch.distributed.elastic.multiprocessing.api.SignalException: Process 99 got signal: 2\n"
)
GLOO_ABORT = "  what():  [enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 32 vs 16\n"
ABORTED_IN = (
    "Fatal Python error: Aborted\n\nThread 0x00007f01 (most recent call first):\n"
    f'  File "{TORCH}/distributed/distributed_c10d.py", line 9 in all_reduce\n'
    '  File "/w/train.py", line 15 in <module>\n\n'
)
FIRST_RUN = steps(2) + traceback(rank=0) + torchrun({0: 1})


@pytest.fixture
def verdict_on(tmp_path):
    def judge(text):
        (path := tmp_path / "job.log").write_text(text)
        return Verdict(judge_logs([path]).judgement, {})

    return judge


def lines_of(name):
    return (TESTS / f"logs/{name}.log").read_text().splitlines(keepends=True)


def essence(verdict):
    return verdict.state, verdict.cause, verdict.culprits, verdict.suspects, verdict.where


@pytest.mark.parametrize(("name", "culprit"), [("nccl_absent", 2), ("absent", 1)])
def test_the_tail_of_a_hang_blames_no_waiter(name, culprit, verdict_on):
    lines = lines_of(name)
    for start in range(0, len(lines), 2):
        try:
            assert verdict_on("".join(lines[start:])).culprits in ([], [culprit]), start
        except NotALogError:
            assert len(lines) - start < 5


def test_a_crash_after_the_watchdogs_echo_is_a_hang(verdict_on):
    echo = "[rank1]:[E404 23:52:16.8 P.cpp:1] [PG ID 0 Rank 1] First PG on this rank to signal dumping.\n"
    verdict = verdict_on(steps(1) + echo + torchrun({1: -11}))
    assert (verdict.state, verdict.culprits) == ("hung", [])
    assert verdict_on(steps(1) + traceback(LOST_PEER, 0) + echo + torchrun({1: -11})).culprits == [1]


@pytest.mark.parametrize(("code", "culprits"), [(-6, []), (-11, []), (-9, [1])])
def test_a_crash_in_a_log_that_begins_with_the_launchers_words_is_in_doubt(code, culprits, verdict_on):
    verdict = verdict_on(torchrun({1: code}))
    assert (verdict.culprits, verdict.culprits + verdict.suspects) == (culprits, [1])
    assert "the first failure may be missing" in str(verdict)
    assert verdict_on(steps(1) + torchrun({1: code})).culprits == [1]


def test_a_traceback_whose_header_is_cut_off_is_read(verdict_on):
    verdict = verdict_on(traceback(rank=2).partition("\n")[2] + traceback(LOST_PEER, 0) + torchrun({0: 1}))
    assert (verdict.summary, verdict.culprits) == ("FAILED: rank 2 raised KeyError: 'bird' (train.py:12).", [2])


def test_an_error_with_no_victims_in_a_cut_log_may_be_a_waiters(verdict_on):
    verdict = verdict_on(traceback(rank=2).partition("\n")[2] + torchrun({2: 1}))
    assert (verdict.culprits, verdict.suspects) == ([], [2])


@pytest.mark.parametrize("end", ["", timeout(4)[:150]])
def test_a_log_that_breaks_off_among_the_timeouts_only_suspects(end, verdict_on):
    verdict = verdict_on(timeout(0) + timeout(2) + timeout(3) + end)
    assert verdict.summary.endswith("in ALLREDUCE #6, perhaps waiting for rank 1.")


@pytest.mark.parametrize(
    ("text", "culprits", "suspects"),
    [
        (FIRST_RUN + traceback(rank=3), [3], []),
        (FIRST_RUN + timeout(1), [], [0]),
        (INTERRUPTED + traceback(rank=3), [3], []),
        (INTERRUPTED + torchrun({2: -9}), [2], []),
        (cancelled(reason=" DUE TO PREEMPTION") + "2026-04-05 08:00:00 step 9\n", [], []),
    ],
)
def test_an_appended_run_needs_no_banner_or_summary(text, culprits, suspects, verdict_on):
    verdict = verdict_on(text)
    assert (verdict.culprits, verdict.suspects) == (culprits, suspects)
    assert "last of several" in verdict.summary


@pytest.mark.parametrize("text", [FIRST_RUN + traceback(LOST_PEER, 5), INTERRUPTED + traceback(LOST_PEER, 5)])
def test_another_nodes_victim_is_no_new_run(text, verdict_on):
    assert "last of several" not in verdict_on(text).summary


def test_it_says_when_the_log_goes_on_after_the_end(verdict_on):
    assert re.search(r"goes on for about 5\d lines", verdict_on(FIRST_RUN + steps(50)).summary)
    assert "goes on" not in verdict_on(FIRST_RUN + steps(5)).summary


@pytest.mark.parametrize("prefix", ["[job-worker-0] ", "[2026-04-04 23:53:00] ", "2026-04-04 23:53:00,123 "])
@pytest.mark.parametrize("name", ["nccl_mismatch", "ray_killed"])
def test_a_collectors_prefix_changes_nothing(name, prefix, verdict_on):
    text = "".join(lines_of(name))
    assert essence(verdict_on(prefixed(prefix, text))) == essence(verdict_on(text))


def test_line_numbers_that_grow_a_digit_change_nothing(verdict_on):
    lines = (traceback() + torchrun({2: 1})).splitlines(keepends=True)
    assert verdict_on("".join(f"[{number}] {line}" for number, line in enumerate(lines, 98))).culprits == [2]


@pytest.mark.parametrize("name", ["raises", "killed", "nccl_absent", "nccl_mismatch"])
def test_other_numbers_for_the_ranks_move_the_blame(name, verdict_on):
    text = "".join(lines_of(name))
    moved = re.sub(r"([Rr]ank[ :]*)([0-2])\b", lambda found: f"{found[1]}{(int(found[2]) + 1) % 3}", text)
    assert verdict_on(moved).culprits == [(rank + 1) % 3 for rank in verdict_on(text).culprits]


def test_gloos_abort_gives_both_sides_lines(verdict_on):
    victims = traceback(LOST_PEER, 0, line=13) + traceback(LOST_PEER, 1, line=13)
    verdict = verdict_on(GLOO_ABORT + ABORTED_IN + victims + torchrun({2: -6}, workers=3))
    assert "rank 2 (train.py:15) against ranks 0-1 (train.py:13)" in verdict.summary
    assert [(each["rank"], each["line"]) for each in verdict.where] == [(2, 15), (0, 13)]
    assert verdict.culprits == []
