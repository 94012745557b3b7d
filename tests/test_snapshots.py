"""Snapshots and reports: the same answers as the job gave, and a clear refusal of what is no sound snapshot."""

import contextlib
import io
import json
import re
import subprocess
import sys
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dbgext
import dbgext.cli
from dbgext.sources import snapshot_file
from tests.draws import draws
from tests.harness import TESTS, cli, jobs_in
from tests.simulated_ranks import simulated_job

SAMPLE = TESTS / "snapshots/version-1.zip"
VERBS = ("ranks", "stacks", "collectives", "heatmap", "env", "store", "counters", "diagnose", "net")
TOKEN = "the-token-of-this-very-job"
SECRETIVE = """
def train(api_key, renamed, shard):
    if dist.get_rank() == 2:
        print("READY", flush=True)
        time.sleep(600)  # culprit
    dist.barrier()

dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
store.set("hub_password", os.environ["NCCL_API_TOKEN"])
store.set("innocent", os.environ["DBGEXT_TOKEN"])
for _ in range(6):
    dist.all_reduce(torch.ones(4))
train(os.environ["NCCL_API_TOKEN"], os.environ["DBGEXT_TOKEN"], f"shard-{dist.get_rank()}")
"""


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(path, contents, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


def timeless(result):
    """What two looks at a hung job agree on."""
    moving = ["idle_s", "calls", "total_s", "calls_per_s", "waiting_pct", "max_s"]
    rows = result.df.drop(columns=moving, errors="ignore").astype(str).to_dict("records")
    return re.sub(r"[\d.]+ (ms|s|min)\b", "", str(rows)).replace(TOKEN, "<redacted>"), result.failures


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A job's answers and snapshots. By the time of the tests, the job and its source have gone."""
    with jobs_in(tmp_path_factory.mktemp("saved")) as jobs, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DBGEXT_TOKEN", TOKEN)
        running = jobs.start(SECRETIVE, 3, env={"NCCL_API_TOKEN": "hunter2-hunter2"})
        running.wait_until_hung()
        job = running.connect()
        live = {verb: getattr(job, verb)() for verb in VERBS} | {"raw": job.collectives(raw=True)}
        assert cli("save", jobs.folder / "plain.zip").stdout.startswith("Saved")
        job.save(jobs.folder / "with-locals", locals=True)
    running.script.unlink()
    return jobs.folder, live


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.torch
def test_a_snapshot_answers_as_the_job_did(saved, verb):
    folder, live = saved
    assert timeless(getattr(dbgext.connect(folder / "plain.zip"), verb)()) == timeless(live[verb])


@pytest.mark.torch
def test_options_apply_to_a_snapshot(saved):
    folder, live = saved
    job = dbgext.connect(folder / "plain.zip")
    assert timeless(job.collectives(raw=True)) == timeless(live["raw"])
    assert set(job.stacks(ranks=2).df["rank"]) == {2}
    assert "time.sleep(600) # culprit" in repr(job.stacks(children=True))
    assert job.store(filter="hub_").df["value"].tolist() == ["<redacted>"]
    assert "shard-2" in repr(dbgext.connect(folder / "with-locals").stacks(locals=True))
    for refused, says in [
        (lambda: job.stacks(locals=True), "holds no locals"),
        (lambda: job.stacks(ranks=9), "has no rank 9"),
        (lambda: job.save(folder / "again.zip"), "snapshot already"),
        *[(verb, "needs a live job") for verb in (lambda: job.eval("1"), job.pdb, job.profile, job.watch)],
    ]:
        with pytest.raises(dbgext.DbgextError, match=says):
            refused()


@pytest.mark.torch
def test_a_snapshot_holds_two_looks_and_no_secret(saved):
    plain, with_locals = (members(saved[0] / name) for name in ("plain.zip", "with-locals"))
    parts = json.loads(plain["manifest.json"])["parts"]
    assert parts["look-earlier"]["time"] < parts["look"]["time"]
    assert b"shard-2" not in b"".join(plain.values())
    for data in [*plain.values(), *with_locals.values()]:
        json.loads(data)
        assert TOKEN.encode() not in data
        assert b"hunter2" not in data


@pytest.mark.torch
def test_a_straggler_is_still_slow_for_the_same_reason_in_a_snapshot(jobs):
    running = jobs.start(TESTS / "zoo/straggler.py", 3).wait_for_log("READY")
    running.verdict_when(lambda verdict: verdict.state == "slow")
    result = running.connect().save(jobs.folder / "slow.zip")
    verdict = dbgext.connect(result).diagnose()
    assert (verdict.state, verdict.culprits) == ("slow", [2])
    assert verdict.summary in repr(result)


def test_a_large_job_is_saved_by_its_kinds(jobs):
    with simulated_job("hung", 1024, 517):
        job = dbgext.connect("large")
        live = {verb: getattr(job, verb)() for verb in ("ranks", "stacks", "heatmap", "diagnose")}
        path = job.save(jobs.folder / "large.zip").path
    snapshot = dbgext.connect(path)
    assert live["diagnose"].culprits == [517]
    for verb, result in live.items():
        assert timeless(getattr(snapshot, verb)()) == timeless(result)
    assert len(json.loads(members(path)["replies/look.json"])["answers"]) < 40
    assert snapshot.stacks(ranks=900).df["host"].unique().tolist() == ["node00112"]
    with pytest.raises(dbgext.DbgextError, match="no detail of rank 900"):
        snapshot.diagnose(ranks="517,900")


def test_version_1_stays_readable_without_torch_or_linux(tmp_path):
    """The sample is never made again: it stands for the files that users have."""
    program = f"""
import os, select, signal, socket, sys
sys.modules.update(dict.fromkeys(["torch", "resource", "fcntl", "pwd", "termios"]))
for module, names in [
    (os, "fork register_at_fork pidfd_open geteuid getuid sched_getaffinity killpg setsid"), (select, "epoll poll"),
    (signal, "SIGKILL SIGUSR1 SIGHUP SIGXFSZ pthread_sigmask"), (socket, "AF_UNIX SO_PEERCRED"),
]:
    for name in names.split():
        vars(module).pop(name, None)
from dbgext import cli
for words in [*([verb] for verb in {VERBS}), ["diagnose", "--output", {str(tmp_path / "report.html")!r}]]:
    assert cli.main([*words, "--job", {str(SAMPLE)!r}]) == 0
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "dist.all_gather(parts, metric)" in result.stdout
    verdict = dbgext.connect(SAMPLE).diagnose()
    assert (verdict.state, verdict.cause, verdict.culprits) == ("hung", "mismatch", [2])
    assert [(place["function"], place["line"]) for place in verdict.where] == [("average_metric", 10)]


def test_reports_stand_alone(tmp_path):
    job = dbgext.connect(SAMPLE)
    summary = job.diagnose(output=tmp_path / "report.md").summary
    job.diagnose(output=tmp_path / "report.html")
    text, page = ((tmp_path / name).read_text() for name in ("report.md", "report.html"))
    titles = ["Verdict", "Stacks", "Heatmap", "Collectives", "Ranks", "Set-up"]
    assert re.findall("^## (.*)", text, re.M) == re.findall("<h2>(.*)</h2>", page) == titles
    assert summary in text
    assert summary in page
    assert not re.search(r"<script|src=|href=|url\(", page)
    with pytest.raises(dbgext.DbgextError, match=r"\.html or \.md"):
        job.diagnose(output=tmp_path / "report.pdf")


def with_look(data):
    return lambda path: zipped(path, members(SAMPLE) | {"replies/look.json": data()})


def with_manifest(**changes):
    contents = members(SAMPLE)
    return contents | {"manifest.json": json.dumps(json.loads(contents["manifest.json"]) | changes)}


def with_first_recorder(**changes):
    def edited():
        look = json.loads(members(SAMPLE)["replies/look.json"])
        look["answers"][0][3]["communication"]["recorders"][0] |= changes
        return json.dumps(look)

    return with_look(edited)


def bomb(path, claimed=None):
    zipped(path, {name: data for name, data in members(SAMPLE).items() if name != "replies/look.json"})
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("replies/look.json", "w") as member:
            for _ in range((snapshot_file.MAX_PART_BYTES >> 20) + 1):
                member.write(b" " * (1 << 20))
        if claimed:
            archive.getinfo("replies/look.json").file_size = claimed


def sparse(path):
    with path.open("wb") as file:
        file.write(SAMPLE.read_bytes())
        file.truncate(snapshot_file.MAX_FILE_BYTES + 1)


MANY_REPLIES = {f"replies/{number}": "" for number in range(2000)}
BAD_FILES = {
    "empty": (lambda path: path.touch(), "damaged: it is cut short"),
    "cut short": (lambda path: path.write_bytes(SAMPLE.read_bytes()[:-200]), "damaged: it is cut short"),
    "another zip": (lambda path: zipped(path, {"rank_0": "x"}), "no files of a job"),
    "newer": (lambda path: zipped(path, with_manifest(version=3, parts=None)), "version 3, newer.*Upgrade"),
    "no manifest fields": (lambda path: zipped(path, with_manifest(parts=3)), r"damaged: .*\$\.parts"),
    "no JSON": (with_look(lambda: "{"), "damaged: Expecting"),
    "another type": (with_first_recorder(seq="1"), r"damaged: Expected `array`, got `str` - at .*recorders\[0\].seq"),
    "a short column": (with_first_recorder(seq=[]), "damaged: a recorder's columns differ in length"),
    "no such call": (with_first_recorder(calls=[]), "damaged: an index is out of range"),
    "oversized": (sparse, "too large: its size is over 1024 MB"),
    "bomb": (bomb, "too large: replies/look.json unpacks to over 256 MB"),
    "bomb that lies": (lambda path: bomb(path, claimed=1000), "damaged: Bad CRC"),
    "bzip2": (lambda path: zipped(path, members(SAMPLE), zipfile.ZIP_BZIP2), "not compressed with deflate"),
    "many entries": (lambda path: zipped(path, members(SAMPLE) | MANY_REPLIES), "too many entries"),
    "deep": (with_look(lambda: "[" * 100_000), "nested over 32 deep"),
    "many values": (with_look(lambda: "[" + "0," * snapshot_file.MAX_VALUES), "over 20,000,000 values"),
    "vast groups": (with_look(lambda: json.dumps([f"{n}:9000000:1" for n in range(3)])), "groups have over"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_in_little_memory(name, tmp_path):
    make, says = BAD_FILES[name]
    make(tmp_path / "bad.zip")
    tracemalloc.start()
    try:
        with pytest.raises(dbgext.DbgextError, match=says):
            dbgext.connect(tmp_path / "bad.zip").diagnose()
        assert tracemalloc.get_traced_memory()[1] < snapshot_file.MAX_PART_BYTES
    finally:
        tracemalloc.stop()


@settings(max_examples=draws(150))
@given(st.data())
def test_changed_bytes_give_the_same_replies_or_a_refusal(tmp_path_factory, data):
    content = bytearray(SAMPLE.read_bytes())
    # The directory at the end is what the reader must trust most.
    anywhere = st.integers(0, len(content) - 1) | st.integers(len(content) - 1000, len(content) - 1)
    for position in data.draw(st.lists(anywhere, min_size=1, max_size=4)):
        content[position] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "changed.zip"
    path.write_bytes(content)
    sound = snapshot_file.SnapshotFile(str(SAMPLE))
    with contextlib.suppress(dbgext.DbgextError):
        changed = snapshot_file.SnapshotFile(str(path))
        for part in sound.manifest.parts:
            assert changed.read(part, object) == sound.read(part, object)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
ANYTHING = st.recursive(LEAVES, lambda each: st.lists(each) | st.dictionaries(st.text(), each), max_leaves=3)
# Most of ANYTHING is refused for its type alone. These get as far as the tables and the analysis.
OF_THE_SAME_TYPE = {
    bool: st.booleans(),
    int: st.sampled_from([-1, 0, 7, 2**61, 2**70]),
    float: st.sampled_from([0.0, -1e9, 1e308, float("nan")]),
    str: st.sampled_from(["", "0:9:1", "exited", "\ud800"]),
    list: st.builds(list),
    dict: st.builds(dict),
}


@settings(max_examples=draws(60))
@given(st.data())
def test_changed_values_give_a_result_or_a_refusal(tmp_path_factory, data):
    """Any other exception is a fault of ours, and fails this."""
    verb, part = data.draw(st.sampled_from([("diagnose", "look"), ("ranks", "status"), *((v, v) for v in VERBS[1:3])]))
    contents = members(SAMPLE)
    node = replies = json.loads(contents[f"replies/{part}.json"])
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if not (node[key] and isinstance(node[key], (dict, list)) and data.draw(st.integers(0, 9))):
            break
        node = node[key]
    node[key] = data.draw(OF_THE_SAME_TYPE.get(type(node[key]), ANYTHING) | ANYTHING)
    path = tmp_path_factory.getbasetemp() / "edited.zip"
    zipped(path, contents | {f"replies/{part}.json": json.dumps(replies)})
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = dbgext.cli.main([verb, "--job", str(path), "--json"])
    assert "rows" in json.loads(output.getvalue()) if status == 0 else output.getvalue().startswith("dbgext: ")
