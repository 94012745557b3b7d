"""The verbs on one real hung job, as methods, magics and commands."""

import json
import re

import pytest
from IPython.core.completer import provisionalcompleter

import dbgext
from dbgext import DbgextError
from dbgext.frontends import commands
from dbgext.job import Job
from tests.harness import TESTS, cli, jobs_in, line_of

pytestmark = pytest.mark.torch

HUNG = """
import threading
from torch.utils.data import DataLoader

class Secretive:
    def __repr__(self):
        raise ValueError("no repr")

def fetch(index):
    time.sleep(3600)  # in worker

def train(rank):
    config, loss = {"lr": 0.1 if rank != 2 else 0.5}, torch.tensor([1.0, float("nan"), -3.0])
    secretive = Secretive()
    for step in range(6):
        dist.all_reduce(torch.ones(8), group=pair)
        dist.all_reduce(torch.ones(64))  # in loop
    print("READY", flush=True)
    report(rank)

def report(rank):
    if rank == 2:
        dist.broadcast(torch.ones(4), 0)  # odd
    dist.all_reduce(torch.ones(4))  # <b>usual</b>

dist.init_process_group("gloo")
pair, _ = dist.new_subgroups(2, group_desc="pair")
threading.Thread(target=lambda: time.sleep(3600), name="logger", daemon=True).start()
if dist.get_rank() == 1:
    batches = iter(DataLoader([0], num_workers=1, collate_fn=fetch))
train(dist.get_rank())
"""


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("hung")) as jobs:
        job = jobs.start(HUNG, 4, torchrun=True)
        job.wait_until_hung()
        yield job


def test_jobs_and_ranks_list_the_ranks_but_no_launcher_or_worker(hung, shell):
    assert shell.value("%dist_jobs").df[["name", "ranks", "world_size"]].to_numpy().tolist() == [["job0", 4, 4]]
    ranks = shell.value("%dist_ranks").df
    assert list(ranks["rank"]) == [0, 1, 2, 3]
    assert set(ranks["state"]) == {"running"}
    assert list(ranks["pid"]) == list(hung.connect().eval("os.getpid()").df["value"])


def test_stacks_put_the_odd_rank_first(hung, shell):
    stacks = shell.value("%dist_stacks")
    assert str(stacks).startswith(f"Rank 2 is at train.py:{line_of(hung.script, '# odd')}; ranks 0-1,3 are at")
    assert re.search(r"├─ rank 2\n.*dist.broadcast.*└─ ranks 0-1,3", str(stacks), re.DOTALL)
    assert "&lt;b&gt;usual" in stacks._repr_html_()
    assert set(stacks.df["thread"]) == {"MainThread"}
    assert not stacks.df["file"].str.contains("dbgext/agent").any()
    assert list(stacks.df.query("rank == 0 and own")["function"]) == ["<module>", "train", "report"]
    assert set(shell.value("%dist_stacks --ranks 0,2-3").df["rank"]) == {0, 2, 3}


def test_stacks_options(hung):
    job = hung.connect()
    assert "logger" in set(job.stacks(all_threads=True).df["thread"])
    for native in (False, True):  # The agent's own threads would be the only ones with no name.
        assert not any(name.startswith("native-") for name in job.stacks(all_threads=True, native=native).df["thread"])
    children = job.stacks(children=True).df.query("child and own")
    assert children[["rank", "line"]].to_numpy().tolist() == [[1, line_of(hung.script, "# in worker")]]
    with_locals = str(job.stacks(locals=True))
    assert "config = {'lr': 0.5} [2]" in with_locals
    assert "secretive = <Secretive>" in with_locals
    native = job.stacks(ranks=2, native=True).df
    assert native["function"].str.contains("c10d::Work::wait").any()
    assert "report" in set(native["function"])


def test_collectives_are_aligned_across_groups(hung, shell):
    result = shell.value("%dist_collectives")
    assert str(result).startswith("The ranks disagree at #7 of group default: rank 2 issued broadcast")
    last = result.df.query("group == '0' and seq == 7")
    assert list(last["op"]) == ["all_reduce", "all_reduce", "broadcast", "all_reduce"]
    assert list(last["mismatch"]) == [False, False, True, False]
    assert result.df.groupby("group")["rank"].agg(set).to_dict() == {"0": {0, 1, 2, 3}, "1": {0, 1}, "2": {2, 3}}
    first = result.df.iloc[0]
    assert (first["input_sizes"], first["dtype"], first["done"]) == ([[64]], "float32", True)
    assert first["line"] == line_of(hung.script, "# in loop")
    assert "gloo:broadcast" in set(shell.value("%dist_collectives --raw").df["profiling_name"])
    assert not hung.connect().eval("'torch._dynamo' in sys.modules").df["value"][0]


def test_one_cell_of_the_heatmap_stands_out(hung, shell, tmp_path):
    heatmap = shell.value(f"%dist_heatmap --output {tmp_path}/map.html")
    assert heatmap.df.query("state == 'mismatched'")[["rank", "seq"]].to_numpy().tolist() == [[2, 7]]
    (hover,) = (text for text in heatmap.figure.data[0].hovertext[2] if "mismatched" in text)
    assert re.search("this rank: broadcast.*majority: all_reduce", hover)
    assert not re.search(r"<script[^>]+src=", (tmp_path / "map.html").read_text()[:2000])
    assert set(shell.value("%dist_heatmap --group pair --ranks 1-2").df["group"]) == {"pair"}
    assert shell.value("%dist_heatmap --by lag").df["lag_ms"].max() > 0


def test_eval_groups_equal_values(hung, shell):
    result = shell.value("%dist_eval --frame train config['lr']")
    assert list(result.df["value"]) == [0.1, 0.1, 0.5, 0.1]
    assert str(result).startswith("2 different values: one on rank 2, another on ranks 0-1,3.")
    assert list(shell.value("%dist_eval f'{rank}$HOME' --ranks 1,3").df["value"]) == ["1$HOME", "3$HOME"]
    assert list(shell.value("%dist_eval -rank").df["value"]) == [0, -1, -2, -3]
    job = hung.connect()
    summary = job.eval("loss", frame="train").df["value"][0]
    assert (
        summary.items()
        >= {"shape": [3], "dtype": "float32", "device": "cpu", "min": -3, "max": 1, "nan_count": 1}.items()
    )
    assert "min" not in job.eval("torch.ones(2, device='meta')").df["value"][0]
    assert "evaluates an expression on rank 3" in hung.log


def test_eval_errors_and_huge_values_are_rows(hung):
    job = hung.connect()
    result = job.eval("1 // rank")
    assert list(result.df["value"]) == [None, 1, 0, 0]
    assert list(result.failures) == [0]
    assert str(result).startswith("Rank 0 raised ZeroDivisionError. 2 different values: one on rank 1, another on")
    assert str(job.eval("nope")).startswith("Ranks 0-3 raised NameError.\n")
    assert str(job.eval("nope if rank else 1")).startswith("Ranks 1-3 raised NameError. Rank 0 gave a value.")
    assert str(job.eval("nope if rank else 1 / 0")).startswith("Ranks 0-3 raised 2 kinds of error.")
    assert "`" not in job.eval("1", frame="nope")._repr_html_()
    assert job.eval("Secretive()", ranks=0).failures == {0: "ValueError: no repr"}
    assert "[cut:" in job.eval("'x' * 10**7", ranks=0).df["value"][0]
    assert "[cut:" in job.eval("list(range(10**6))", ranks=0).df["value"][0][-1]
    assert "not in a function named 'nope'" in job.eval("1", frame="nope").failures[0]
    slow = job.eval("time.sleep(30 * (rank == 1))", timeout=1)
    assert list(slow.failures) == [1]
    assert str(slow).startswith("Rank 1 gave no value. The same on ranks 0,2-3.")


@pytest.mark.parametrize(
    "verb", [["jobs"], ["ranks"], ["stacks"], ["collectives"], ["heatmap"], ["diagnose"], ["eval", "float('nan')"]]
)
def test_commands_print_strict_json(verb, hung):
    printed = json.loads(cli(*verb, "--json").stdout, parse_constant=pytest.fail)
    assert printed["rows"]
    assert printed["failures"] == {}


@pytest.mark.parametrize(
    ("magic", "message"),
    [
        ("%dist_stacks --ranks 9", "has no rank 9. Choose from 0-3"),
        ("%dist_stacks --ranks 3-1", "Write them like 0-3,7"),
        ("%dist_stacks --timeout soon", "number of seconds"),
        ("%dist_stacks --nope", "%dist_stacks --help"),
        ("%dist_stacks --job nope", "Live jobs: job0"),
        ("%dist_pdb --rank 4", "has no rank 4"),
        ("%dist_heatmap --group nope", "The job's groups: default, pair"),
        ("%dist_heatmap --output /nowhere/map.html", "Cannot write /nowhere/map.html"),
        ("%dist_eval x = 1", "Statements need pdb"),
    ],
)
def test_bad_input_gets_one_line(magic, message, hung, shell, no_names):
    printed = shell.printed(magic)
    assert message in printed
    assert printed.count("\n") == 1


def test_a_wrong_token_is_an_error(hung, monkeypatch):
    done = cli("stacks", env={"DBGEXT_TOKEN": "not the right token at all"})
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "refused the key or token" in done.stderr
    monkeypatch.setenv("DBGEXT_TOKEN", "short")
    with pytest.raises(DbgextError, match="too short"):
        dbgext.connect()


def test_each_command_is_a_magic_with_help_and_completion(hung, shell):
    for name in commands.all_of(Job):
        assert f"usage: %dist_{name}" in shell.printed(f"%dist_{name} --help")
    for line, expected in [
        ("%dist_stacks --na", "--native"),
        ("x = %dist_heatmap --by l", "lag"),
        ("%dist_connect j", "job0"),
    ]:
        with provisionalcompleter():
            assert expected in [each.text for each in shell.ipython.Completer.completions(line, len(line))]


def test_the_chosen_job_outlives_a_second_registration_but_not_a_reload(hung, shell):
    """The Lab panel registers the magics from a thread of its own, so `%load_ext` may come before, after or between."""
    shell.value(f"%dist_connect {TESTS / 'snapshots/version-1.zip'}")
    dbgext.load_ipython_extension(shell.ipython)
    assert "rank 2 calls all_gather" in shell.value("%dist_diagnose").summary
    shell.printed("%reload_ext dbgext")
    assert list(shell.value("%dist_ranks").df["pid"]) == list(hung.connect().ranks().df["pid"])


def test_the_command_line_completes(hung, tmp_path):
    line = "dbgext stacks --job "
    request = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    cli(env=request | {"_ARGCOMPLETE_STDOUT_FILENAME": str(tmp_path / "matches")})
    assert (tmp_path / "matches").read_text().strip() == "job0"
