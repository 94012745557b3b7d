"""What a user gets from a wheel and from a git URL, away from the checkout and without node."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.harness import ROOT, need_program

pytestmark = pytest.mark.torch

MAGICS = f"""
%load_ext dbgext
%dist_connect {ROOT / "tests/snapshots/version-1.zip"}
verdict = %dist_diagnose --output report.html
import dbgext, dbgext.panel, dbgext.frontends.dashboard
print(verdict.summary, dbgext.__file__)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the files that git tracks, as they are now."""
    git, folder = need_program("git"), tmp_path_factory.mktemp("clone")
    for name in run(git, "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", "a"]):
        run(git, *words, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_has_the_extension_the_magics_and_the_demo(origin, clone, jobs):
    # It borrows the dependencies, which would take minutes to install. An editable dbgext is not among them.
    prefix = jobs.folder / "venv"
    venv.create(prefix, symlinks=True)
    python, site = prefix / "bin/python", next(prefix.glob("lib/python*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("node", "npm", "jlpm"):
        (prefix / "bin" / name).symlink_to(shutil.which("false"))
    environment = {"PATH": os.pathsep.join([str(prefix / "bin"), os.environ["PATH"]]), "PYTHONPATH": ""}
    away = {"cwd": jobs.folder, "env": os.environ | environment}

    source, options = f"git+{clone.as_uri()}", ["--no-deps", "--no-build-isolation"]
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *options, clone, **away)
        (source,) = jobs.folder.glob("*.whl")
    run(python, "-m", "pip", "install", "--ignore-installed", *options, source, **away)

    listing = run(python, "-m", "jupyterlab.labextensions", "list", **away)
    assert f"{prefix}/share/jupyter/labextensions\n        dbgext v" in listing
    shown = run(python, "-m", "IPython", "--quick", "-c", MAGICS, **away)
    assert "rank 2 calls all_gather" in shown
    assert str(site) in shown
    demo = jobs.spawn([prefix / "bin/dbgext", "demo"], env=environment)
    assert demo.finish() == 0, demo.log
    assert "HUNG" in demo.log
