"""A first long pause, in which the awaited rank may or may not be seen to get on."""

import os

import pytest

from dbgext.sidecar.files import FileWatch
from tests.harness import wait_for

PAUSING = """
import datetime, logging
logging.basicConfig(filename="train.log", level="INFO")
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds={timeout}))
for _ in range(5):
    dist.barrier()
if dist.get_rank() == 1:
    print("READY", flush=True)
    with open("step.pt", "wb", buffering=0) as file:
        while True:
            {step}
            time.sleep(0.05)
dist.barrier()
"""


@pytest.mark.torch
def test_a_growing_checkpoint_is_reported_only_as_the_timeout_nears(jobs):
    source = PAUSING.format(timeout=28, step="file.write(bytes(50_000))")
    job = jobs.start(source, options=["--watch", "--on-hang", "touch paged"]).wait_for_log("READY")
    verdict = job.verdict_when(lambda verdict: "step.pt" in verdict.summary)[-1]
    assert (verdict.state, verdict.culprits, verdict.suspects) == ("unknown", [], [1])
    assert "the job times out in" in verdict.summary
    wait_for(lambda: (jobs.folder / "paged").exists(), lambda: job.log)
    assert float(job.log.partition("HUNG for ")[2].split()[0]) >= 20


@pytest.mark.torch
def test_using_the_cpu_and_logging_are_not_getting_on(jobs):
    step = "sum(range(10**5)), logging.info('retrying'), print('retrying' * 1000, flush=True)"
    verdict = jobs.start(PAUSING.format(timeout=600, step=step)).wait_until_hung()
    assert (verdict.culprits, verdict.cause) == ([1], "absent")


def test_reading_counts_only_where_it_gets_further(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(300_000))
    watch = FileWatch()
    with path.open("rb", buffering=0) as file:
        watch.sample(os.getpid(), issued=1)
        for _ in range(2):
            file.seek(0)
            file.read(100_000)
            watch.sample(os.getpid(), issued=1)
        assert (watch.work()["path"], watch.work()["size"] // 100_000) == (str(path), 1)
        watch.sample(os.getpid(), issued=2)
        assert watch.work() is None


@pytest.mark.parametrize("flags", [os.O_DIRECTORY, os.O_RDONLY])
def test_listing_a_folder_is_no_work_on_a_file(tmp_path, flags):
    (tmp_path / "shard").touch()
    watch = FileWatch()
    watch.sample(os.getpid(), issued=1)
    descriptor = os.open(tmp_path, flags)
    with os.scandir(descriptor) as entries:
        next(entries)
        watch.sample(os.getpid(), issued=1)
    os.close(descriptor)
    assert watch.work() is None
