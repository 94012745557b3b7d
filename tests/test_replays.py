"""Verdicts on recordings of the zoo's jobs, through the real gathering and analysis."""

import pytest

from dbgext.sources import survey
from tests.answers import ZOO
from tests.draws import some_of
from tests.recordings import replayed

SETTLED_S = 3.0  # By then each fault has lasted long enough to be one.


@pytest.mark.parametrize("name", ZOO)
def test_a_recorded_job_gets_its_verdict(name):
    job = ZOO[name]
    job.check_on_the_way(replayed(name, at=0).diagnose())
    job.check(replayed(name, at=SETTLED_S).diagnose())


@pytest.mark.parametrize("name", some_of(ZOO))
def test_digests_give_the_same_verdict(name, monkeypatch):
    monkeypatch.setattr(survey, "_RARE", 0)
    verdict = replayed(name, at=SETTLED_S, as_large=True).diagnose()
    assert ZOO[name].is_answered_by(verdict), verdict.summary


def test_a_replay_waits_on_the_made_up_clock():
    job = replayed("zoo/transitive_tp_dp", at=0)
    assert job.diagnose().state == "hung"
    assert job._clock.now > 1.5  # A rank is absent only after 2 s.
