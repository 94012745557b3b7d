"""From a log's bytes to its lines: what must change nothing, floods, and text that must stay text."""

import gzip
import io
import random
import re
from pathlib import Path

import pytest

from dbgext import DbgextError
from dbgext.gathering.logs import NotALogError, judge_logs
from dbgext.job import Job
from dbgext.protocol.errors import Interruption
from dbgext.results.verdict import Verdict
from dbgext.sources.logs import blocks, sieve
from dbgext.sources.logs.cue_index import CueIndex
from dbgext.sources.logs.spy_source import SpySource
from dbgext.tables.logs.reader import CUES
from tests import log_texts
from tests.harness import TESTS
from tests.log_texts import steps, timeout, torchrun, traceback

BAR = " 74%|███████▍  | 37/50 [14:37<05:05, 23.51s/it]".encode()
CHANGES = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "colours": lambda data: re.sub(rb"(Traceback|Error|rank|failed)", b"\x1b[1;31m\\1\x1b[0m", data),
    "progress bars": lambda data: re.sub(rb"(?m)^(?=\[rank.\]: Tr|[WE]\d{4})", (b"\r" + BAR) * 200, data),
    "invalid bytes": lambda data: b"\xff\xfe\x00\xc3" + data.replace(b"READY", b"RE\x80\x00ADY"),
    "a cut last line": lambda data: data + BAR[:6],
    "gzip": gzip.compress,
    "two gzips": lambda data: gzip.compress(data[:500]) + gzip.compress(data[500:]),
}


@pytest.fixture
def verdict_on(tmp_path):
    def judge(data, progress=None):
        (path := tmp_path / "job.log").write_bytes(data if isinstance(data, bytes) else data.encode())
        judged = judge_logs([path], progress)
        return Verdict(judged.judgement, judged.failures)

    return judge


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)


def essence(verdict):
    numbers = [re.findall(r"^(?:also at )?lines? [\d, ]+", line) for line in verdict.findings[0]["evidence"]]
    return verdict.summary, verdict.culprits, verdict.suspects, verdict.where, numbers[:2]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["raises", "killed", "nccl_mismatch", "srun_torchrun_absent"])
def test_it_changes_nothing(name, change, verdict_on):
    data = (TESTS / f"logs/{name}.log").read_bytes()
    assert essence(verdict_on(CHANGES[change](data))) == essence(verdict_on(data))


@pytest.mark.parametrize("size", [300, 701, 2000])
def test_where_the_blocks_end_changes_nothing(size, verdict_on, monkeypatch):
    data = (TESTS / "logs/nccl_mismatch.log").read_bytes()
    whole = essence(verdict_on(data))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    assert essence(verdict_on(data)) == whole


def test_a_log_that_is_cut_anywhere_blames_no_victim(verdict_on):
    data = (TESTS / "logs/raises.log").read_bytes()
    assert {tuple(verdict_on(data[:end]).culprits) for end in range(20, len(data), 61)} == {(), (2,)}


def test_the_index_misses_no_cue():
    cues, chance = [cue.encode() for cue in CUES.all], random.Random(0)
    index = CueIndex(cues)
    for cue in cues:
        for offset in range(4):
            assert cue in index.candidates(chance.randbytes(offset) + cue)
    assert index.candidates(steps(50).encode()) == []


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("rank", [2, None])
def test_an_error_is_found_in_a_flood_of_caught_ones(rank, verdict_on, monkeypatch):
    monkeypatch.setattr(sieve, "MOST_PASSAGES", 20)
    flood = "".join(traceback(f"OSError: sample {number}", caught_in="load") for number in range(300))
    verdict = verdict_on(flood + traceback(rank=rank, line=9) + flood + torchrun({2: 1}))
    assert verdict.summary == "FAILED: rank 2 raised KeyError: 'bird' (train.py:9)."
    assert verdict.findings[0]["evidence"][0].startswith("line 1204: ")
    assert "only some of its repeats were read" in str(verdict)


def test_the_index_sees_a_cue_anywhere_in_a_large_block():
    index = CueIndex([b"world_size="])
    assert all(index.candidates(b" " * offset + b"world_size=8") for offset in range((1 << 16) - 16, (1 << 16) + 4))


def test_the_absent_one_of_thousands_of_ranks(verdict_on):
    assert verdict_on("".join(timeout(rank) for rank in range(2048) if rank != 777)).culprits == [777]


def test_progress_rises_to_the_whole(verdict_on):
    told = []
    verdict_on(b"step\n" * 700_000 + traceback(rank=1).encode(), lambda done, total: told.append((done, total)))
    assert told == sorted(told)
    assert {(1, 3), (3, 3)} <= set(told)


def test_ctrl_c_is_the_usual_interruption(verdict_on):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(Interruption):
        verdict_on(traceback(rank=1), interrupt)


def test_standard_input(monkeypatch):
    piped = io.BufferedReader(io.BytesIO(gzip.compress(traceback(rank=1).encode())))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(piped))
    assert judge_logs([Path("-")]).judgement.culprits == [1]


def test_a_gzip_that_breaks_off_gives_what_came_before(verdict_on):
    verdict = verdict_on(gzip.compress((traceback(rank=1) + steps(5000)).encode())[:-500])
    assert verdict.culprits == [1]
    assert "ended before" in str(*verdict.failures.values())


@pytest.mark.parametrize("data", [b"", steps(9), traceback(), random.Random(0).randbytes(9000)], ids=range(4))
def test_a_file_with_no_sign_of_a_job_is_refused(data, verdict_on):
    with pytest.raises(NotALogError, match=r"job\.log has no sign of a distributed job"):
        verdict_on(data)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DbgextError, match=r"Cannot read .*gone\.log: No such file"):
        judge_logs([tmp_path / "gone.log"])


def test_a_logs_text_stays_text(verdict_on):
    verdict = verdict_on(traceback("KeyError: [red]<script>`rm`</script>[/red]\x1b]0;title\x07\u202e", rank=1))
    assert "[red]<script>'rm'</script>[/red]\\x1b]0;title\\x07\\u202e" in str(verdict)
    page = verdict._repr_html_()
    assert "&lt;script&gt;" in page
    assert not re.search("<script>|<code>rm|[\x1b\x07\u202e]", page)


@pytest.mark.parametrize(
    "line",
    ["HF_TOKEN={}", "+ python train.py --hub-token {}", "https://me:{}@host/a", "{{'api_key': '{}'}}", "Bearer {}"],
)
def test_a_secret_is_not_quoted(line, verdict_on):
    said = line.format("s3cr3tvalue")
    for text in (f"{said}\n{torchrun({0: -9})}", traceback(f"OSError: {said}", rank=0)):
        told = verdict_on(text).to_json()
        assert "<redacted>" in told
        assert "s3cr3tvalue" not in told


def test_py_spys_text_gives_stacks(tmp_path):
    (path := tmp_path / "dump.txt").write_text(log_texts.PY_SPY)
    stacks = Job(SpySource("dump.txt", [path]), 10).stacks()
    assert set(stacks.df["rank"][stacks.df["function"] == "all_reduce"]) == {0, 2}
    assert not SpySource("a log", [TESTS / "logs/raises.log"])
