"""A notebook that is still connected to a job that has ended, while a new one runs."""

import pytest

import dbgext
from dbgext import DbgextError
from dbgext.frontends.registering import VERBS
from tests.harness import wait_for
from tests.recordings.remains import lay_out, load
from tests.test_run import start_sleeper

NOTICE = "The job old has ended, and new is live. Switch with `%dist_connect new`"
ARGUMENTS = {"eval": "1", "compare": "1", "call": "ping", "pdb": "-c where", "save": "old.zip"}


def test_each_magic_names_both_jobs_and_how_to_switch(jobs, shell, monkeypatch):
    monkeypatch.chdir(jobs.folder)
    start_sleeper(jobs, "old")
    old = shell.value("%dist_connect old")
    assert "has ended" not in str(old.ranks())
    jobs.kill()
    jobs.wait_until_gone()
    assert "Switch" not in str(old.diagnose())

    start_sleeper(jobs, "new")
    wait_for(lambda: list(dbgext.jobs().df["name"]) == ["new"], "the new job")
    for verb in VERBS:
        assert NOTICE in shell.printed(f"%dist_{verb} {ARGUMENTS.get(verb, '')}"), verb
    assert NOTICE in shell.printed("%dist_ranks --json")
    with pytest.raises(DbgextError, match=NOTICE):
        old.env()
    assert "<code>%dist_connect new</code>" in old.diagnose(output="old.html")._repr_html_()
    report = (jobs.folder / "old.html").read_text()
    assert "The job old has ended, and new is live." in report
    assert "%dist_" not in report

    assert "has ended" not in shell.printed("%dist_ranks --job new --json")
    shell.value("%dist_connect new")
    assert "has ended" not in shell.printed("%dist_ranks")


def test_a_scripts_name_leads_to_that_of_its_job_that_has_ended(jobs):
    lay_out(*load("ended/one_rank_raises"), name="train-3f2a9c")
    with pytest.raises(dbgext.DbgextError, match="give --job train-3f2a9c"):
        dbgext.connect("train")
