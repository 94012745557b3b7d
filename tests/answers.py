"""The jobs of the zoo with their model-labelled answers, and what makes a verdict right."""

import json
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tests.harness import TESTS

# These jobs run as `train.py`, so no verdict can lean on a name.
_AS_USERS_WRITE = ("reports", "frameworks", "public", "ended", "silent")
_NEED_THE_COMPILER = ("device_mesh", "pipelining", "torch.optim")  # Its import is shared by forked ranks.
_HEALTHY = {"state": "healthy", "culprits": [], "cause": None, "no_findings": True, "line": None}


@dataclass(frozen=True)
class ZooJob:
    script: Path
    truth: dict
    is_twin: bool = False  # The same script, told to leave out its fault.

    @property
    def name(self):
        return f"{self.script.parent.name}/{self.script.stem}{'_twin' * self.is_twin}"

    @property
    def expected(self):
        return {key: self.truth[key] for key in ("state", "culprits", "cause")}

    @property
    def may_be_named(self):
        return {*self.truth["culprits"], *self.truth.get("may_also_name", [])}

    @property
    def file_name(self):
        return "train.py" if self.script.parent.name in _AS_USERS_WRITE else self.script.name

    def start(self, jobs, is_forked=False):
        """Forking is quicker than torchrun. The jobs of the `faults` folders always are."""
        source, folder = self.script.read_text(), self.script.parent.name
        script = jobs.write(source) if folder in _AS_USERS_WRITE else self.script
        if not self.truth.get("torchrun", True):
            command = [*jobs.dbgext, "run", "--name", "plain", "--", sys.executable, script]
            return jobs.spawn(command, name="plain").wait_for_log("READY", timeout=180)
        preload = {"PRELOAD": "torch._dynamo"} if any(word in source for word in _NEED_THE_COMPILER) else {}
        running = jobs.start(
            script,
            self.truth["nproc"],
            torchrun=not (is_forked or folder.endswith("faults")),
            options=self.truth.get("options", ()),
            env=preload | self.truth.get("env", {}),
            arguments=["healthy"] * self.is_twin,
            emulated=folder.startswith("nccl") or (folder == "ended" and '"nccl"' in source),
        )
        return running.wait_for_log("READY", timeout=180)

    def run_to_its_end(self, jobs):
        running = self.start(jobs)
        if seconds := self.truth.get("killed_after"):
            time.sleep(seconds)  # Part of the fault: how long the job stands before the scheduler strikes.
            jobs.kill(with_sidecars=True)
        running.process.wait(180)
        jobs.wait_until_gone()
        return running

    def is_answered_by(self, verdict):
        are_named = set(self.truth["culprits"]) <= set(verdict.culprits) <= self.may_be_named
        has_cause = self.truth["cause"] == "any" or verdict.cause in _any_of(self.truth["cause"])
        return are_named and has_cause and verdict.state in _any_of(self.truth["state"])

    def is_answered_as_large_by(self, verdict):
        """`as_large` has what differs where digests cannot tell as much."""
        return replace(self, truth=self.truth | self.truth.get("as_large", {})).is_answered_by(verdict)

    def check_on_the_way(self, verdict):
        """Before a fault has lasted, it accuses nobody else. A healthy job is healthy from the start."""
        assert set(verdict.culprits) <= self.may_be_named, verdict.summary
        if self.truth["state"] == "healthy":
            assert self.is_answered_by(verdict), verdict.summary

    def check(self, verdict):
        assert self.is_answered_by(verdict), verdict.summary
        suspects = set(verdict.suspects).difference(self.truth.get("may_suspect", []))
        assert sorted(suspects) == self.truth.get("suspects", []), str(verdict)
        assert {place["rank"] for place in verdict.where} <= {*self.may_be_named, *verdict.suspects}, verdict.where
        assert self.truth.get("says", "") in str(verdict), str(verdict)
        assert not (self.truth.get("no_findings") and verdict.findings), verdict.findings
        wanted = self.truth.get("finding", {}) | {key: self.truth[key] for key in ["step"] if key in self.truth}
        assert not wanted or any(wanted.items() <= each.items() for each in verdict.findings), verdict.findings
        words = json.dumps(verdict.to_dict())
        assert all(word in words for word in self.truth.get("mentions", [])), words
        assert not any(word in words for word in self.truth.get("avoids", [])), words
        lines = [place["line"] for place in verdict.where if Path(place["file"]).name == self.file_name]
        if self.truth.get("line"):
            assert set(_any_of(self.truth["line"])) & set(lines), verdict.where
            assert {place["rank"] for place in verdict.where} == set(verdict.culprits), verdict.where
        elif "line" not in self.truth:
            self._check_marked_lines(verdict, lines)

    def _check_marked_lines(self, verdict, lines):
        """`# culprit` is on the lines to look at, and `# then` on those to which a culprit has gone on."""
        source = list(enumerate(self.script.read_text().splitlines(), 1))
        marked, later = ({n for n, line in source if line.endswith(mark)} for mark in ("# culprit", "# then"))
        assert set(lines) == marked | later, verdict.where
        assert not lines or lines[0] in marked, verdict.where
        is_quiet = self.truth["state"] != "healthy" or self.script.stem == "recurring_checkpoint"
        assert is_quiet or not verdict.findings, verdict.findings


def _any_of(value):
    return value if isinstance(value, list) else [value]


def answer(verdict):
    return {"state": verdict.state, "culprits": verdict.culprits, "cause": verdict.cause}


def _jobs_in(folder):
    for name, truth in json.loads((folder / "truth.json").read_text()).items():
        script = folder / f"{name}.py"
        yield ZooJob(script, truth)
        if "is_broken" in script.read_text():
            how_to_run = {key: truth[key] for key in ("nproc", "env", "options") if key in truth}
            yield ZooJob(script, how_to_run | _HEALTHY, is_twin=True)


_FOLDERS = ("zoo", "faults", "nccl", "nccl_faults", "slow_faults", "reports", "frameworks", "public")
_FOLDERS += ("silent", "silent_faults")
ZOO = {job.name: job for folder in _FOLDERS for job in _jobs_in(TESTS / folder)}
ENDED = {job.name: job for job in _jobs_in(TESTS / "ended")}  # These are diagnosed once they have gone.


def chosen(words):
    """The jobs whose names contain one of the words, or all."""
    return [job for name, job in (ZOO | ENDED).items() if not words or any(word in name for word in words)]
