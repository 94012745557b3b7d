"""Evidence that needs no GIL: NVML and NCCL's RAS port, against stand-ins."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

import dbgext
from dbgext.agent import gpu
from dbgext.analysis.explain.devices import device_evidence, odd_devices
from dbgext.gathering.asking import Asker
from dbgext.gathering.devices import read_devices
from dbgext.job import Job
from dbgext.protocol import handlers
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.messages.devices import DevicesReply
from dbgext.protocol.ranksets import pack_members
from dbgext.protocol.replies import Answer, Replies
from dbgext.sidecar import ras as ras_reader
from dbgext.sidecar import ras_text
from dbgext.sources.checking import checked
from dbgext.tables.devices import Devices, GpuRow, LaunchRow
from dbgext.tables.reading import read_look
from tests.device_stand_ins import GPU_IS_LOST, ON_STAND_IN_GPUS, Gpus, ras_port, recorded_answer, uuid_of
from tests.harness import TESTS, jobs_in, wait_for
from tests.ports import reserve_port

RECORDED_LINE = "NCCL counts 100 launches on rank 1 and 101 on ranks 0,2-3"
IDLE_LINE = "rank 1's GPU is idle while its peers' GPUs are busy"
PIDS = [100, 101, 102, 103]


def devices_of(job, first=()):
    ask = Asker(job._source, job.timeout)
    return read_devices(ask, read_look(ask(handlers.LOOK({"last": 1})), is_live=True), first)


class MadeUp:
    """A source with a rank on each host, whose sidecars have heard `communicators` from NCCL."""

    name, is_live = "made-up", True

    def __init__(self, pids=PIDS, communicators=(), groups=(), backend="nccl", addresses=None, gpus=None):
        self.pids, self.communicators, self.backend = pids, list(communicators), backend
        self.groups = [range(len(pids)), *groups]
        self.addresses, self.gpus = addresses or {}, gpus or {}
        self.state, self.idle, self.has_route = "running", 30.0, True
        self.asked, self.readers = [], []

    def devices(self, first=()):
        return devices_of(Job(self, 10), first)

    def ask(self, query, ranks, timeout, progress=None):
        replies = Replies(world_size=len(self.pids), selected=ranks and set(ranks))
        if query.name == "devices":
            self.asked, self.readers = ranks, query.params["ras_readers"]
            if not self.has_route:
                failures = dict.fromkeys(ranks, Failure(Code.NO_HANDLER, "it has no handler"))
                return replace(replies, failures=failures, refusals=len(ranks))
        for rank in ranks or range(len(self.pids)):
            body = self._devices(rank) if query.name == "devices" else self._look(rank)
            replies.answers.append(Answer(rank, f"node{rank}", self.pids[rank], checked(body, query.reply)))
        return replies

    def _devices(self, rank):
        communicators = self.communicators if rank in self.readers else []
        return {"gpu": self.gpus.get(rank), "communicators": communicators, "addresses": self.addresses.get(rank, [])}

    def _look(self, rank):
        status = {"state": self.state, "idle": self.idle, "cuda": self.backend == "nccl"}
        if self.state != "running":
            return {"status": status}
        common = {"desc": "", "backend": self.backend, "issued": 0, "created": 0.0}
        groups = [
            {"name": str(name), "members": f"0:{len(members)}:1" if name == 0 else pack_members(members), **common}
            for name, members in enumerate(self.groups)
            if rank in members
        ]
        return {"status": status, "communication": {"recorders": [], "groups": groups}}


def communicator(*members, size=None):
    """Each member is an address, a pid and a count."""
    listed = [(place, *member, "") for place, member in enumerate(members)]
    return {"hash": "ab", "size": size or len(members), "members": listed, "others_launched": None}


def text_answer(size, *lines):
    group = f"    0         1         2         4  {size:8}  {size:8}   RUNNING  MISMATCH"
    return "\n".join([group, "", *(line if line.startswith("#") else f"  {line}" for line in lines), ""])


def process(rank):
    return f"-- GPU 0 (NVML 4) managed by process {100 + rank} on node 10.0.0.{rank}"


# NCCL's answers


@pytest.fixture
def ras():
    with ras_port() as port:
        yield port


@pytest.mark.parametrize("kind", ["json", "txt"])
def test_both_formats_tell_who_is_behind(kind, ras):
    ras.replay(kind, PIDS)
    devices = MadeUp(communicators=ras_reader.read(ras.address, PIDS[0], 4)).devices()
    assert [(row.rank, row.launched) for row in devices.launches] == [(0, 101), (1, 100), (2, 101), (3, 101)]
    assert devices.behind() == {1: [0, 2, 3]}
    assert device_evidence(devices) == [RECORDED_LINE]


@pytest.mark.parametrize("kind", ["json", "txt"])
def test_another_jobs_answer_is_not_believed(kind, ras):
    ras.replay(kind, [100, 7001, 7002, 7003])  # One pid is ours by chance.
    communicators = ras_reader.read(ras.address, 100, 4)
    assert communicators
    assert MadeUp(communicators=communicators).devices() == Devices()


def test_a_shared_port_is_asked_again_for_our_own_job(ras):
    answers = [recorded_answer("json", PIDS), recorded_answer("json", [1, 2, 3, 4])]
    ras.answer, ras.status = "{", answers.pop
    assert [member[2] for member in ras_reader.read(ras.address, 100, 4)[0]["members"]] == PIDS


def test_json_tells_of_silent_dead_and_failed_ranks():
    answer = json.loads(recorded_answer("json", PIDS))
    listed = answer["communicators"][0]
    listed["ranks"][0]["status"]["async_error"] = 6
    listed["ranks"][1]["status"]["async_error"] = 7  # Merely in progress.
    for is_dead in (True, False):
        status = {"unresponsive": True, "considered_dead": is_dead}
        listed["missing_ranks"].append(listed["ranks"].pop() | {"status": status})
    assert device_evidence(MadeUp(communicators=ras_reader.parse_json(json.dumps(answer))).devices()) == [
        "NCCL gets no answer from rank 2",
        "NCCL takes rank 3 for dead",
        "NCCL reports an error on rank 0",
        "NCCL counts 100 launches on rank 1 and 101 on rank 0",
    ]


def test_text_with_several_operations_and_a_silent_rank():
    answer = text_answer(
        8,
        "#0-0 (00ab) INCOMPLETE",
        "Missing communicator data from 1 rank",
        f"Rank 7 {process(7)}",
        "#0-0 (00ab) MISMATCH",
        "Communicator ranks have different Broadcast operation counts",
        "6 ranks have launched up to operation 1",
        f"Rank 2 has not launched any operations {process(2)}",
        "Communicator ranks have different AllReduce operation counts",
        "5 ranks have launched up to operation 50",
        "2 ranks have launched up to operation 49",
        f"Rank 2 {process(2)}",
        f"Rank 4 {process(4)}",
    )
    devices = MadeUp(range(100, 108), ras_text.parse(answer)).devices()
    assert devices.behind() == {2: [0, 1, 3, 4, 5, 6], 4: [0, 1, 3, 5, 6]}
    assert device_evidence(devices) == [
        "NCCL gets no answer from rank 7",
        "NCCL counts 49 launches on rank 2, 50 on rank 4 and 51 on ranks 0-1,3,5-6",
    ]


def test_text_that_leaves_two_sets_of_ranks_unnamed_tells_nothing_of_them():
    answer = text_answer(
        9,
        "#0-0 (00ab) MISMATCH",
        "Communicator ranks have different collective operation counts",
        "4 ranks have launched up to operation 7",
        "4 ranks have launched up to operation 5",
        f"Rank 3 has launched up to operation 6 {process(3)}",
    )
    assert [row.rank for row in MadeUp(range(100, 109), ras_text.parse(answer)).devices().launches] == [3]


@pytest.mark.parametrize(
    ("groups", "behind"), [([(0, 2, 4), (1, 3, 5)], {3: [1, 5]}), ([(2, 3, 4), (1, 3, 5)], {})], ids=["one", "two"]
)
def test_the_unnamed_members_of_a_sub_group_are_those_of_the_one_group_that_fits(groups, behind):
    answer = text_answer(
        3,
        "#0-0 (00ab) MISMATCH",
        "Communicator ranks have different AllGather operation counts",
        "2 ranks have launched up to operation 9",
        f"Rank 1 has launched up to operation 8 {process(3)}",
    )
    assert MadeUp(range(100, 106), ras_text.parse(answer), groups).devices().behind() == behind


def test_an_answer_is_bounded_in_size_and_time(ras, monkeypatch):
    monkeypatch.setattr(ras_reader, "_MOST_BYTES", 1000)
    ras.answer = "x" * 2000
    with pytest.raises(ValueError, match="too long"):
        ras_reader.read(ras.address, 100, 4)
    monkeypatch.setattr(ras_reader, "_LONGEST_S", 0.1)
    ras.may_answer.clear()
    with pytest.raises(TimeoutError):
        ras_reader.read(ras.address, 100, 4)


@pytest.mark.parametrize("member", [(4, "a", 1, 5, ""), (-1, "a", 1, 5, ""), (0, "a", 1, 1 << 70, "")])
def test_a_member_out_of_range_fails_the_reply(member):
    with pytest.raises(ValueError, match="out of range"):
        checked({"communicators": [communicator(size=4) | {"members": [member]}]}, DevicesReply)


# Which rank is which


def test_hosts_with_the_same_pids_are_told_apart_by_their_addresses():
    pair = communicator(("10.0.0.3", 7, 5), ("10.0.0.1", 7, 6))
    addresses = {rank: [f"10.0.0.{rank}"] for rank in range(4)}
    assert MadeUp([7] * 4, [pair], addresses=addresses).devices().behind() == {3: [1]}


def test_or_by_their_places_in_a_communicator_of_the_whole_job():
    pair = communicator(("d", 7, 5), ("b", 7, 6))
    world = communicator(*((address, 7, 1) for address in "abcd"))
    assert MadeUp([7] * 4, [pair, world]).devices().behind() == {3: [1]}
    assert MadeUp([7] * 4, [pair]).devices().behind() == {}


def test_a_communicator_of_the_whole_job_may_have_an_order_of_its_own():
    backwards = communicator(("a", 103, 1), ("a", 102, 2), ("a", 101, 2), ("a", 100, 2))
    assert MadeUp(communicators=[backwards]).devices().behind() == {3: [0, 1, 2]}


def test_ranks_are_compared_only_within_a_communicator():
    counts = {"tp": {0: 9, 1: 8}, "dp": {1: 2, 3: 3}, "other": {2: 1, 3: 1}}
    rows = tuple(LaunchRow(name, *each) for name, own in counts.items() for each in own.items())
    assert Devices(launches=rows).behind() == {1: [0, 3]}


# Who is asked


def test_a_gloo_job_is_asked_nothing():
    source = MadeUp(backend="gloo")
    assert source.devices() == Devices()
    Job(source, 10).ranks()
    assert source.asked == []


def test_ranks_that_all_hold_the_gil_are_asked_though_they_show_no_groups():
    source = MadeUp(communicators=ras_reader.parse_json(recorded_answer("json", PIDS)))
    source.state = "gil_held"
    assert source.devices().behind() == {1: [0, 2, 3]}


def test_a_release_without_the_route_and_an_old_snapshot_know_nothing():
    source = MadeUp()
    source.has_route = False
    assert source.devices() == Devices()
    assert source.asked
    saved = Asker(dbgext.connect(TESTS / "snapshots/version-1.zip")._source, 10)
    assert read_devices(saved, read_look(source.ask(handlers.LOOK({}), None, 10), is_live=True)) == Devices()


def test_of_a_large_job_few_are_asked_and_those_that_matter_first():
    source = MadeUp(range(100, 3100))
    source.devices(first=[2999, 1234, *range(1000)])
    assert len(source.asked) <= 256
    assert {2999, 1234} <= set(source.asked)
    assert any(2000 < rank < 2500 for rank in source.asked)
    assert len(source.readers) == 2


def test_ranks_does_not_trouble_nccl_while_the_job_moves():
    source = MadeUp()
    source.idle = 0.1
    Job(source, 10).ranks()
    assert (source.asked, source.readers) == ([0, 1, 2, 3], [])


@pytest.mark.parametrize(
    ("in_use", "local_rank", "own"),
    [([3], "3", 3), ([0, 3], "3", 3), ([0], "3", 0), ([0, 5], "1", 5), ([4, 5], "1", None), ([], "0", None)],
)
def test_the_ranks_own_gpu_among_those_with_a_context(in_use, local_rank, own, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert gpu._own_device(in_use) == own


# Words


@pytest.mark.parametrize(
    ("percents", "odd"),
    [([100, 0, 100], [1]), ([100, 0], [1]), ([100, 0, 0], []), ([30, 0, 30], []), ([100, None, 100], [])],
)
def test_a_gpu_is_odd_if_it_is_idle_among_busy_ones(percents, odd):
    devices = Devices(tuple(GpuRow(rank, utilisation=percent) for rank, percent in enumerate(percents)))
    assert odd_devices(devices) == odd
    assert device_evidence(devices) == [IDLE_LINE] * len(odd)


def test_text_from_the_driver_stays_text():
    hostile = {"uuid": "\x1b[2J", "xids": [], "throttles": ["<script>[red]\x1b[2J"]}
    listed = Job(MadeUp(gpus={1: hostile}), 10).ranks()
    assert "<script>[red]" in str(listed)
    assert "\x1b" not in str(listed)
    assert "<script>" not in listed._repr_html_()


# Real sidecars


HOLDS_THE_GIL = """
print("READY", flush=True)
while rank == 1 and not os.path.exists("hold"):
    time.sleep(0.05)
if rank == 1:
    ctypes.PyDLL(None).sleep(3600)
dist.all_reduce(torch.ones(1))
"""


@pytest.fixture(scope="module")
def _hung(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("devices")) as jobs, ras_port() as ras:
        gpus = Gpus(jobs.folder / "gpus", 4)
        running = jobs.start(ON_STAND_IN_GPUS + HOLDS_THE_GIL, 4, env=gpus.environment | ras.environment)
        job = running.wait_for_log("READY", 4).connect()
        gpus.wait_until_watched()
        (jobs.folder / "hold").touch()
        wait_for(lambda: "gil_held" in list(job.ranks().df["state"]), "rank 1 to hold the GIL")
        yield SimpleNamespace(jobs=jobs, job=job, gpus=gpus, ras=ras, pids=job.ranks().df["pid"].tolist())


@pytest.fixture
def hung(_hung):
    """Rank 1 holds the GIL, and the others wait for it."""
    yield _hung
    _hung.gpus.reset()
    _hung.ras.reset()
    wait_for(lambda: not devices_of(_hung.job).launches, "the last answer of RAS to be replaced")


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["json", "txt"])
def test_a_rank_that_holds_the_gil_shows_its_idle_gpu_and_its_launches(kind, hung, tmp_path):
    hung.gpus.set(1, utilisation=0)
    hung.ras.replay(kind, hung.pids)
    hung.job.save(tmp_path / "hang.zip")
    for job in (hung.job, dbgext.connect(tmp_path / "hang.zip")):
        devices = devices_of(job)
        assert (odd_devices(devices), devices.behind()) == ([1], {1: [0, 2, 3]})
        assert {IDLE_LINE, RECORDED_LINE} <= set(device_evidence(devices))
        listed = job.ranks()
        assert listed.df["gpu"].tolist() == [uuid_of(rank) for rank in range(4)]
        assert listed.df["gpu_utilisation"].tolist() == [100, 0, 100, 100]
        assert listed.df["launches_behind"].tolist() == [0, 1, 0, 0]
        assert "Rank 1's GPU is idle" in str(listed)
        assert "; 1 launch behind" in listed._repr_html_()
        assert json.loads(listed.to_json())


@pytest.mark.torch
def test_errors_and_harmful_throttles_are_told(hung):
    power_cap, heat = 0x4, 0x40
    hung.gpus.set(0, throttles=power_cap)
    hung.gpus.set(1, throttles=power_cap | heat)
    hung.gpus.set(2, ecc_errors=2)
    hung.gpus.set(3, status=GPU_IS_LOST)
    hung.gpus.raise_xid(1, 79)  # It stays for the other tests, to which rank 1 is odd anyway.
    for _ in range(2):  # The driver delivers an event once.
        devices = devices_of(hung.job)
        assert odd_devices(devices) == [1, 2, 3]
        assert device_evidence(devices) == [
            "rank 1's GPU has reported Xid 79",
            "rank 1's GPU is throttled (heat)",
            "rank 2's GPU has had 2 uncorrected ECC errors",
            "rank 3's GPU is lost to its driver",
        ]
    hung.gpus.set(1, hangs=True)
    assert devices_of(hung.job).gpus[1] == GpuRow(1, uuid_of(1), xids=(79,))


@pytest.mark.torch
def test_a_stopped_rank_still_shows_its_gpu(hung):
    hung.gpus.set(2, utilisation=7)
    (rank := psutil.Process(hung.pids[2])).suspend()
    try:
        wait_for(lambda: rank.status() == psutil.STATUS_STOPPED, "rank 2 to stop")
        assert hung.job.ranks().df.loc[2, ["state", "gpu_utilisation"]].tolist() == ["stopped", 7]
    finally:
        rank.resume()


@pytest.mark.torch
def test_a_driver_and_a_port_that_hang_cost_little_time_and_no_more_threads(hung):
    def threads():
        return sum(sidecar.num_threads() for sidecar in sidecars)

    sidecars = hung.jobs.sidecars()
    before, hung.ras.queries = threads(), 0
    hung.gpus.set(0, hangs=True)
    hung.ras.may_answer.clear()
    began = time.monotonic()
    for _ in range(8):
        assert [row.rank for row in devices_of(hung.job).gpus] == [1, 2, 3]
    assert time.monotonic() - began < 4
    assert hung.ras.queries == 1
    wait_for(lambda: threads() <= before + 2, "all but the two stuck threads to end", timeout=3)


@pytest.mark.torch
def test_an_answer_that_comes_too_late_serves_the_next_request(hung):
    hung.ras.replay("json", hung.pids)
    hung.ras.may_answer.clear()
    hung.ras.queries = 0
    assert devices_of(hung.job).behind() == {}
    wait_for(lambda: hung.ras.queries, "the query to arrive")
    hung.ras.may_answer.set()
    hung.ras.may_answer.clear()
    wait_for(lambda: devices_of(hung.job).behind() == {1: [0, 2, 3]}, "the late answer", timeout=4)


@pytest.mark.torch
@pytest.mark.parametrize(
    "answer",
    ["{", '{"communicators": [{"ranks": 3}]}', '{"a": ' + "[" * 100_000, "\x00\x1b[2J", "#0-0 (ab) MISMATCH\n", None],
    ids=["cut short", "other shape", "deep", "binary", "no summary", "another job"],
)
def test_garbage_from_the_port_leaves_the_rest(answer, hung):
    hung.ras.answer = answer or recorded_answer("json", [1, 2, 3, 4])
    hung.ras.queries = 0
    devices = devices_of(hung.job)
    assert hung.ras.queries
    assert (len(devices.gpus), devices.launches, devices.troubles) == (4, (), ())


@pytest.mark.torch
def test_without_nvml_and_ras_nothing_changes(jobs):
    gpus = Gpus(jobs.folder / "gpus", 2)
    (gpus.folder / "libnvidia-ml.so.1").unlink()
    with reserve_port() as closed:
        environment = gpus.environment | {"NCCL_RAS_ADDR": f"127.0.0.1:{closed.getsockname()[1]}"}
        running = jobs.start(ON_STAND_IN_GPUS + HOLDS_THE_GIL, 2, env=environment)
        job = running.wait_for_log("READY", 2).connect()
        wait_for(lambda: job.ranks().df["idle_s"].min() > 1.5, "the sidecars to have tried")
        assert devices_of(job) == Devices()
        listed = job.ranks()
    assert "gpu" not in str(listed).lower()
    assert listed.df.columns[-1] == "reason"
    assert running.log.replace("READY", "").strip() == ""


@pytest.mark.torch
def test_a_job_without_nccl_shows_its_gpus_and_leaves_the_port_alone(jobs, ras):
    gpus = Gpus(jobs.folder / "gpus", 2)
    source = ON_STAND_IN_GPUS.replace('dist.new_group(backend="stand_in_nccl")', "") + HOLDS_THE_GIL
    job = jobs.start(source, 2, env=gpus.environment | ras.environment).wait_for_log("READY", 2).connect()
    gpus.wait_until_watched()
    wait_for(lambda: job.ranks().df["idle_s"].min() > 1.5, "the job to stand still")
    assert job.ranks().df["gpu_utilisation"].tolist() == [100, 100]
    assert ras.queries == 0
