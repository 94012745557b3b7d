"""How long `diagnose` takes on 8 ranks with a straggler, which it watches to find the line."""

from benchmarks.timing import conclude, median_seconds, report, scratch_jobs
from tests.harness import TESTS


def main():
    with scratch_jobs() as jobs:
        running = jobs.start(TESTS / "zoo/straggler.py", 8, env={"PRELOAD": "torch._dynamo"}).wait_for_log("READY")
        verdict = running.verdict_when(lambda verdict: verdict.state == "slow")[-1]
        assert [(place["rank"], place["function"]) for place in verdict.where] == [(2, "load_batch")]
        job = running.connect()
        took, peer = median_seconds(job.diagnose, 5), median_seconds(lambda: job.sample(duration=1), 3)
        report(
            "diagnose on 8 slow ranks", f"{took:.2f} s, {took / peer:.2f}× a second of py-spy", "under 3 s", took < 3
        )


if __name__ == "__main__":
    main()
    conclude()
