"""Ctrl-C, and ranks that do not answer: no verb makes a claim about ranks that it has not heard from."""

import contextlib
import signal
import sys

import psutil
import pytest

import dbgext
import dbgext.cli
from dbgext.protocol import fanout
from tests.harness import DBGEXT, jobs_in, wait_for
from tests.parsers import DUMPS
from tests.simulation import write
from tests.test_run import SLEEPER

VERBS = [
    *("ranks", "stacks", "collectives", "collectives --raw", "heatmap", "diagnose", "env", "net", "store", "counters"),
    *("eval 1", "call ping", "profile", "sample", "save x.zip", "pdb -c where", "dashboard"),
]


@pytest.fixture(scope="module")
def half_silent(tmp_path_factory):
    """Two ranks. The sidecar of rank 1 is stopped."""
    with jobs_in(tmp_path_factory.mktemp("silent")) as jobs:
        for rank in "01":
            variables = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
            jobs.spawn([*DBGEXT, "run", "--name", "J", "--", sys.executable, "-c", SLEEPER], env=variables)
        wait_for(lambda: list(dbgext.jobs().df["ranks"]) == [2], "both ranks")
        (silent,) = [sidecar for sidecar in jobs.sidecars() if sidecar.environ()["RANK"] == "1"]
        silent.suspend()
        try:
            yield jobs
        finally:
            silent.resume()


def interrupt_when(monkeypatch, is_due):
    """As a signal does, in the loop that waits for the ranks."""

    @contextlib.contextmanager
    def interrupting(_noun):
        def progress(done, total):
            if is_due(done, total):
                raise KeyboardInterrupt

        yield progress

    monkeypatch.setattr("dbgext.gathering.asking.showing_progress", interrupting)


@pytest.mark.parametrize("command", VERBS)
def test_ctrl_c_before_any_answer(command, half_silent, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(half_silent.folder)
    monkeypatch.setattr(fanout._Exchange, "advance", interrupt)
    assert dbgext.cli.main(command.split()) == 130
    assert capsys.readouterr() == ("", "dbgext: Interrupted before it had its answer.\n")


@pytest.mark.parametrize(
    ("verb", "shows"), [("ranks", "Rank 0: running"), ("env", "Only rank 0 answered."), ("stacks", "Rank 0 is at")]
)
def test_ctrl_c_after_some_answers_shows_those(verb, shows, half_silent, monkeypatch, capsys):
    interrupt_when(monkeypatch, lambda done, _: done == 1)
    assert dbgext.cli.main([verb]) == 130
    output, errors = capsys.readouterr()
    assert output.startswith(shows)
    assert "rank 1: interrupted before it answered" in output
    assert "Interrupted before it had its whole answer" in errors


def test_some_ranks_cannot_show_that_a_job_is_healthy(tmp_path, monkeypatch, capsys):
    folder = write(tmp_path, DUMPS)
    interrupt_when(monkeypatch, lambda done, _: done == 1)
    assert dbgext.cli.main(["diagnose", "--job", str(folder)]) == 130
    assert "HEALTHY" not in capsys.readouterr().out


def test_a_real_ctrl_c(half_silent):
    command = half_silent.spawn([*DBGEXT, "env", "--ranks", "1", "--timeout", "60"])
    wait_for(lambda: psutil.Process(command.process.pid).net_connections(), "the request")
    command.process.send_signal(signal.SIGINT)
    assert (command.finish(), command.log) == (130, "dbgext: Interrupted before it had its answer.\n")


def test_ctrl_c_is_the_normal_end_of_a_watch(half_silent, monkeypatch, capsys):
    monkeypatch.chdir(half_silent.folder)
    interrupt_when(monkeypatch, lambda *_: True)
    assert dbgext.cli.main(["watch"]) == 0
    assert capsys.readouterr().out.endswith("Watched J: no hang.\n")


@pytest.mark.parametrize(
    ("verb", "says"),
    [
        (lambda job: job.env(ranks=1), "No rank gave its set-up."),
        (lambda job: job.eval("1", ranks=1), "No rank gave a value."),
        (lambda job: job.collectives(ranks=1), "No rank gave its collectives."),
        (lambda job: job.collectives(ranks=1, raw=True), "No rank gave an entry"),
        (lambda job: job.stacks(ranks=1), "No rank gave a stack."),
        (lambda job: job.counters(ranks=1), "No rank gave its counters."),
        (lambda job: job.net(ranks=1), "No rank has answered."),
        (lambda job: job.diagnose(ranks=1), "UNKNOWN"),
    ],
)
def test_nothing_is_claimed_of_a_silent_rank(verb, says, half_silent):
    result = verb(dbgext.connect(timeout=0.1))
    assert str(result).startswith(says)
    assert 1 in result.failures
