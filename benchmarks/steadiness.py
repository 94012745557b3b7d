"""The healthy and slow jobs of the zoo, each diagnosed 20 times at random moments."""

import json
import random
import time

from benchmarks.timing import conclude, report, scratch_jobs
from tests.harness import TESTS

LOOKS = 20


def main():
    moments = random.Random(0)
    for name, truth in json.loads((TESTS / "zoo/truth.json").read_text()).items():
        if truth["state"] == "hung":
            continue
        with scratch_jobs() as jobs:
            job = jobs.start(TESTS / f"zoo/{name}.py", truth["nproc"], torchrun=True).wait_for_log("READY").connect()
            right = 0
            for _ in range(LOOKS):
                time.sleep(moments.uniform(0.3, 0.8))
                verdict = job.diagnose()
                right += all(getattr(verdict, key) == truth[key] for key in ("state", "culprits", "cause"))
            report(name, f"right in {right} of {LOOKS} looks", f"{LOOKS}", right == LOOKS)


if __name__ == "__main__":
    main()
    conclude()
