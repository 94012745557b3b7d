"""The examples of docs/extending.md, as they are printed, and ranks of another version than the client's."""

import json
import re
import shutil
import sys

import pytest

import dbgext
from tests.harness import ROOT, cli, wait_for
from tests.test_run import ONE_RANK, SLEEPER

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PAGE = (ROOT / "docs/extending.md").read_text()
FILES = dict(re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = [line.split()[1:] for line in re.findall(r"^dbgext call [^#\n]*", PAGE, re.MULTILINE)]


def test_each_example_has_ten_lines_at_most():
    assert len(FILES) == 4
    assert max(len(list(filter(None, text.splitlines()))) for text in FILES.values()) <= 10


def test_the_examples(jobs):
    # What installing the package would leave.
    (record := jobs.folder / "site_checks-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: site-checks\nVersion: 1\n")
    groups = tomllib.loads(FILES["pyproject.toml"])["project"]["entry-points"]
    sections = (f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()) for group, points in groups.items())
    (record / "entry_points.txt").write_text("".join(sections))
    for name in ("site_handlers.py", "site_findings.py"):
        jobs.write(FILES[name], name)
    installed = {"PYTHONPATH": str(jobs.folder)}
    source = f"dist.init_process_group('gloo')\nmodel = torch.nn.Linear(2, 1)\n{FILES['train.py']}\n{SLEEPER}"
    job = jobs.start(source, env=installed).wait_for_log("READY", 2)

    own, packaged = (json.loads(cli(*command, "--json").stdout)["rows"] for command in COMMANDS)
    assert [(row["rank"], row["name"]) for row in own] == [(0, "bias"), (1, "bias")]
    assert all(row["norm"] >= 0 for row in own)
    assert all(row["free_gb"] > 0 for row in packaged)
    assert "The job's own: disk, weight_norm" in cli("call", "nothing").stdout
    assert "KeyError" in str(job.connect().call("weight_norm", name="nothing"))

    def findings():
        return [each["summary"] for each in json.loads(cli("diagnose", "--json", env=installed).stdout)["findings"]]

    assert findings() == []
    job.connect().eval("setattr(__import__('shutil'), 'disk_usage', lambda _: type('', (), {'free': 0}))", ranks=1)
    assert findings() == ["The disk of rank 1 is nearly full."]
    jobs.write("def full_disks(job, verdict): raise ValueError('broken')", "site_findings.py")
    assert findings() == ["The plug-in full_disks failed: ValueError('broken')."]


def start_other_version(jobs, edits):
    """A rank of a copy of dbgext, with lines added to some of its files."""
    package = shutil.copytree(ROOT / "dbgext", jobs.folder / "other/dbgext")
    for name, lines in edits.items():
        (package / name).write_text(f"{(package / name).read_text()}\n{lines}\n")
    command = [sys.executable, "-m", "dbgext", "run", "--name", "other", "--", sys.executable, "-c", SLEEPER]
    job = jobs.spawn(command, env=ONE_RANK, name="other", cwd=package.parent)
    wait_for(lambda: any(path.stat().st_size for path in jobs.registry.rglob("*.jsonl")), "the rank to register")
    return job.wait_for_log("READY")


def test_another_release_works_as_far_as_it_has_the_handlers(jobs):
    job = start_other_version(
        jobs,
        {
            "protocol/version.py": "__version__ = '9.9'",
            "protocol/process.py": "@dataclass\nclass Process(Process):\n    added_later: int = 1",
            "sidecar/measurements.py": "Measurements.add_to = lambda self, routes: None",
        },
    ).connect()
    assert job.env().df.set_index("name")["value"]["dbgext"] == "9.9"
    assert "time.sleep" in str(job.eval("__import__('sys').orig_argv"))
    assert job.diagnose().culprits == []
    with pytest.raises(dbgext.DbgextError, match=r"no handler 'counters'. Its dbgext may be older"):
        job.counters()


@pytest.mark.parametrize(
    ("module", "says"), [("signing", "Use the job's version of dbgext"), ("registry", "runs a newer dbgext. Upgrade")]
)
def test_another_protocol_says_why_not(module, says, jobs):
    start_other_version(jobs, {f"protocol/{module}.py": "VERSION += 1"})
    port = re.search(r'"port": (\d+)', next(jobs.registry.rglob("*.jsonl")).read_text())[1]
    for target in ["other", f"127.0.0.1:{port}"][: 2 if module == "signing" else 1]:
        done = cli("stacks", "--job", target)
        assert says in done.stdout + done.stderr
        assert "Traceback" not in done.stderr
