"""What the black box costs a job, against the same job without it, and how long a verdict on many boxes takes."""

import copy
import time
from pathlib import Path

from benchmarks.idle import cpu_seconds
from benchmarks.timing import conclude, report, scratch_jobs, seconds
from dbgext.protocol.ranksets import pack_members
from tests.harness import TESTS, wait_for
from tests.recordings.remains import lay_out, load

MEASURED_S = 30


def share_of_a_core(jobs):
    """For each rank, of its sidecar and its agent's threads, and how often its box was replaced meanwhile."""
    sidecars = jobs.sidecars()
    ranks = [each for each in jobs.processes() if each.pid in {watched(sidecar) for sidecar in sidecars}]
    agents = [t.id for rank in ranks for t in rank.threads() if t.id != rank.pid and is_pythons(rank.pid, t.id)]
    before, began, written = used(sidecars, agents), time.monotonic(), set()
    while time.monotonic() - began < MEASURED_S:
        written |= {(path, path.stat().st_mtime) for path in jobs.registry.glob("jobs/*/boxes/*/*.gz")}
        time.sleep(0.2)
    return (used(sidecars, agents) - before) / MEASURED_S / len(ranks), len(written) / len(ranks)


def watched(sidecar):
    return int(sidecar.environ()["DBGEXT_OWNER"].split()[0])


def is_pythons(pid, thread):
    return Path(f"/proc/{pid}/task/{thread}/comm").read_text().startswith("python")


def used(sidecars, agents):
    """A sidecar's threads come and go, so it counts as a process."""
    return cpu_seconds(agents) + sum(time.clock_gettime(~each.pid << 3 | 2) for each in sidecars)


def cost(switch):
    with scratch_jobs() as jobs:
        job = jobs.start(TESTS / "stalling.py", env={"DBGEXT_BLACK_BOX": switch}).wait_for_log("READY")
        moving = share_of_a_core(jobs)
        (jobs.folder / "stall").touch()
        wait_for(lambda: "STALLED" in job.log, "the stall")
        return {"moves": moving, "begins to stall": share_of_a_core(jobs), "stays stalled": share_of_a_core(jobs)}


def verdict_seconds(size):
    """The recorded ranks of a job that timed out for rank 1, with rank 0 copied."""
    notes, boxes = load("ended/timeout_after_absence")
    exits = {note["rank"]: note for note in notes if note["exit"]}
    many_notes, many_boxes, everyone = [], {}, pack_members(range(size))
    for rank in range(size):
        note, box = copy.deepcopy((exits[rank == 1], boxes[rank == 1][1]))
        for communication in filter(None, (box["look"]["communication"], note["exit"]["communication"])):
            communication["groups"][0]["members"] = everyone
        many_notes.append(note | {"rank": rank, "pid": 10**7 + rank, "world_size": size})
        many_boxes[rank] = f"boxes/node/{rank}-{10**7 + rank}.json.gz", box
    with scratch_jobs():
        job, verdicts = lay_out(many_notes, many_boxes), []
        took = seconds(lambda: verdicts.append(job.diagnose()))
    assert (verdicts[0].cause, verdicts[0].culprits) == ("absent", [1]), verdicts[0].summary
    return took


def main():
    with_box, without = cost("1"), cost("0")
    for when, (share, writes) in with_box.items():
        figure = f"{share:.2%} of a core, {share / without[when][0]:.2f}× as much as without a box; {writes:g} writes"
        report(f"for each rank, in {MEASURED_S} s in which the job {when}", figure, "under 0.5%", share < 0.005)
    small, large = verdict_seconds(1000), verdict_seconds(10_000)
    figure = f"{large:.1f} s, {large / small:.1f}× that on 1,000"
    report("a verdict on 10,000 boxes", figure, "at most 12×", large <= 12 * small)


if __name__ == "__main__":
    main()
    conclude()
