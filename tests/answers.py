"""The jobs of the zoo with their model-labelled answers, and what makes a verdict right."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.harness import TESTS


@dataclass(frozen=True)
class ZooJob:
    script: Path
    truth: dict

    @property
    def name(self):
        return f"{self.script.parent.name}/{self.script.stem}"

    @property
    def expected(self):
        return {key: self.truth[key] for key in ("state", "culprits", "cause")}

    def start(self, jobs):
        """Those of `zoo` start under torchrun. The rest are forked, which is quicker."""
        source = self.script.read_text()
        preload = {"PRELOAD": "torch._dynamo"} if "device_mesh" in source or "pipelining" in source else {}
        is_of_zoo = self.script.parent.name == "zoo"
        return jobs.start(self.script, self.truth["nproc"], torchrun=is_of_zoo, env=preload).wait_for_log("READY")

    def check_on_the_way(self, verdict):
        """Before a fault has lasted, it accuses nobody else. A healthy job is healthy from the start."""
        assert set(verdict.culprits) <= set(self.truth["culprits"]), verdict.summary
        if self.truth["state"] == "healthy":
            assert answer(verdict) == self.expected, verdict.summary

    def check(self, verdict):
        assert answer(verdict) == self.expected, verdict.summary
        assert {place["rank"] for place in verdict.where} <= set(self.truth["culprits"]), verdict.where
        assert self.truth.get("says", "") in str(verdict), str(verdict)
        lines = {place["line"] for place in verdict.where if Path(place["file"]).name == self.script.name}
        if self.truth.get("line"):
            assert self.truth["line"] in lines, verdict.where
            assert {place["rank"] for place in verdict.where} == set(self.truth["culprits"]), verdict.where
        elif "line" not in self.truth:  # Its source marks them.
            source = self.script.read_text().splitlines()
            marked = {number for number, line in enumerate(source, 1) if line.endswith("# culprit")}
            assert {place["line"] for place in verdict.where} == marked, verdict.where
            assert marked or self.script.stem == "recurring_checkpoint" or not verdict.findings, verdict.findings


def answer(verdict):
    return {"state": verdict.state, "culprits": verdict.culprits, "cause": verdict.cause}


ZOO = {
    job.name: job
    for folder in (TESTS / "zoo", TESTS / "faults")
    for name, truth in json.loads((folder / "truth.json").read_text()).items()
    for job in [ZooJob(folder / f"{name}.py", truth)]
}


def chosen(words):
    """The jobs whose names contain one of the words, or all."""
    return [job for name, job in ZOO.items() if not words or any(word in name for word in words)]
