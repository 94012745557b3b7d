"""Archives from anyone: read like the folder that they hold, within limits, and with nothing left behind."""

import gc
import gzip
import json
import shutil
import tarfile
import tempfile
import zipfile

import pytest

import dbgext
from dbgext import DbgextError
from dbgext.sources import archives
from tests.leftovers import dumps, gist, lay_out, raised, tarred, zipped
from tests.test_traces import trace

FILES = dumps(lost=[2], name=".cache/torch/_dump_{}") | {".cache/job.log": raised(2), ".cache/torch/_dump_7": "cut"}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "deep/scratch").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def connect(folder, content, name="job.bin"):
    return dbgext.connect(lay_out(folder, {name: content}) / name)


@pytest.mark.parametrize("content", [zipped(FILES), tarred(FILES), tarred(FILES, "w")], ids=["zip", "tar.gz", "tar"])
def test_an_archive_is_read_by_content_and_its_files_go_by_their_place_in_it(content, tmp_path, scratch):
    verdict = connect(tmp_path, content).diagnose()
    assert gist(verdict) == ("failed", "raised", [2], [])
    assert verdict.files["log"] == [f"{tmp_path}/job.bin/.cache/job.log"]
    assert str(scratch) not in verdict.to_json()
    assert list(scratch.iterdir()) == []


def test_one_archive_for_each_host(tmp_path):
    hosts = {"a.tgz": tarred(dumps(lost=[2, 3])), "b.zip": zipped(dumps(lost=[0, 1])), "c.tgz": tarred(FILES)[:-40]}
    verdict = connect(tmp_path, tarred(hosts, "w")).diagnose()
    assert gist(verdict) == ("hung", "absent", [2], [])
    assert list(verdict.failures) == [f"{tmp_path}/job.bin/c.tgz"]


def test_a_profile_keeps_the_traces_that_it_may_yet_write(tmp_path, scratch):
    profile = connect(tmp_path, zipped({"a.json": trace(0)})).profile()
    gc.collect()
    profile.save(tmp_path / "merged.json")
    assert "aten::mm" in {event["name"] for event in json.loads((tmp_path / "merged.json").read_text())["traceEvents"]}


def special(name, kind, target=""):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, str(target)
    return entry


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_no_member_leads_out_of_the_folder(kind, tmp_path, scratch):
    outside = lay_out(tmp_path / "outside", {"other.log": raised(0)})
    escapes = dict.fromkeys(["../../../x.log", "..\\x.log", f"{outside}/x.log", "a/../../x.log"], raised(0))
    files = escapes | {"door/job.log": raised(2)}
    links = [special("door", tarfile.SYMTYPE, outside), special("b.log", tarfile.LNKTYPE, outside / "other.log")]
    link = zipfile.ZipInfo("door")
    link.external_attr = 0o120777 << 16
    packed = tarred(files, more=[*links, special("c.log", tarfile.FIFOTYPE)])
    job = connect(tmp_path, packed if kind == "tar" else zipped({link: str(outside)} | files))
    assert job.diagnose().culprits == [2]
    assert sorted(path.name for path in tmp_path.rglob("*.log")) == ["job.log", "other.log"]
    assert [path.stat().st_mode & 0o777 for path in scratch.iterdir()] == [0o700]


def header_of(size, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo("job.log")
    entry.size, entry.type = size, kind
    return gzip.compress(entry.tobuf(tarfile.GNU_FORMAT))


def in_directory(offset, value):
    content = bytearray(zipped({"job.log": raised(2)}))
    at = content.index(b"PK\1\2") + offset
    content[at : at + len(value)] = value
    return bytes(content)


REFUSED = {
    "a large member of a tar.gz": (header_of(archives.MAX_BYTES + 1), "too large: it unpacks to over 2,048 MB"),
    "a large member of a zip": (in_directory(24, b"\0\0\0\xf0"), "too large: it unpacks to over 2,048 MB"),
    "an endless name": (header_of(1 << 40, tarfile.GNUTYPE_LONGNAME), "too large: its list of members"),
    "many members": (tarred(dict.fromkeys("abcdefghijk", "")), "too large: it has over 10 members"),
    "encrypted": (in_directory(8, b"\1"), "it is encrypted. Unpack"),
    "bzip2": (in_directory(10, b"\x0c"), "not compressed with deflate"),
    "a cut zip": (zipped(FILES)[:-30], "damaged: it is cut short"),
    "a cut tar.gz": (tarred(FILES)[:-200], "damaged: it is cut short"),
    "a tar.gz with a wrong sum": (tarred(FILES)[:-8] + bytes(8), "damaged"),
    "a tar cut between members": (tarred({"a.log": "x", "b.log": "y"}, "w")[:1024], "damaged: it is cut short"),
    "two runs": (zipped(dumps(name="a/{}") | dumps(name="b/{}")), r"two dumps for rank 0: \S*job.bin/a/0 and"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_gives_its_cause_and_leaves_nothing(name, tmp_path, scratch, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 10)
    content, says = REFUSED[name]
    with pytest.raises(DbgextError, match=says):
        connect(tmp_path, content).diagnose()
    gc.collect()
    assert list(scratch.iterdir()) == []


def test_ctrl_c_leaves_nothing(tmp_path, scratch, monkeypatch):
    def interrupt(*_):
        assert list(scratch.iterdir())
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfileobj", interrupt)
    with pytest.raises(KeyboardInterrupt):
        connect(tmp_path, tarred(FILES))
    assert list(scratch.iterdir()) == []
