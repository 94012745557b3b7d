"""1,000 profile windows on a job with async collectives and backward: no crash, and not a bit of its losses changed."""

import re
import sys
import time
from collections import Counter

from benchmarks.timing import conclude, report, scratch_jobs
from tests.harness import TESTS

SCRIPT = TESTS / "slow/async_training.py"
RESULT = re.compile(r"DONE rank=(\d) steps=(\d+) losses=(\w+)")


def main(windows=1000):
    with scratch_jobs() as jobs:
        running = jobs.start(SCRIPT).wait_for_log("READY")
        job, began = running.connect(), time.monotonic()
        failures, events = Counter(), 0
        for window in range(windows):
            options = {name: window % 10 == turn for turn, name in enumerate(["shapes", "memory", "stacks"])}
            profile = job.profile(duration=0.03, **options)
            failures.update(profile.failures.values())
            events += len(profile.df)
        took = time.monotonic() - began
        (jobs.folder / "stop").touch()
        status, results = running.finish(), sorted(RESULT.findall(running.log))
        report(
            f"{windows:,} windows on 2 ranks",
            f"exit status {status}, {failures.total()} failed, {events:,} events in {took:.0f} s",
            "no crash, none failed",
            status == 0 and not failures,
        )
        for reason, count in failures.items():
            print(f"  {count}: {reason}")
        steps = results[0][1]
        peer = jobs.spawn([sys.executable, TESTS / "fork_launcher.py", 2, SCRIPT, steps])
        peer.process.wait()
        is_same = sorted(RESULT.findall(peer.log)) == results
        figure = f"{'the same' if is_same else 'different'} over {int(steps):,} steps"
        report("losses, against a run without dbgext", figure, "the same", is_same)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    conclude()
