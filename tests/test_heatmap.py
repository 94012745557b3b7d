"""The heatmap shows what the verdict says, and nothing that the ranks' records deny."""

import json
import random
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import dbgext
from dbgext.analysis.heatmap import build
from dbgext.sources import census
from tests.answers import ZOO
from tests.draws import draws, some_of
from tests.harness import TESTS
from tests.lab import browser_page, click_cell, screenshot
from tests.recordings import replayed
from tests.scenario import Scenario
from tests.simulation import Call, Run, in_step, write
from tests.test_dumps import shared, stopped_early
from tests.test_replays import SETTLED_S
from tests.test_snapshots import SAMPLE
from tests.test_traces import trace
from tests.test_traces import write as write_traces

REAL_CULPRITS = {"lock_gil_1st": {9, 14}, "gpu_error_1st": {12, 14}, "lock_gil_2nd": {10, 15}, "gpu_error_2nd": {9, 14}}


def generate(folder, *switches, **options):
    flags = [text for name, value in options.items() for text in (f"--{name}", str(value))]
    subprocess.run([sys.executable, TESTS / "gen_fr.py", folder, *switches, *flags], check=True)
    return json.loads((folder / "truth.txt").read_text())


def cells_with(table, query):
    return [tuple(row) for row in table.query(query)[["rank", "group", "seq"]].to_numpy().tolist()]


@pytest.mark.parametrize("seed", range(draws(10)))
def test_each_cell_of_a_generated_job_is_what_its_dump_says(seed, tmp_path):
    draw = random.Random(seed)
    ranks, layout = draw.choice([16, 24, 48]), draw.choice(["dp", "tp8dp", "tp8dp"])
    culprit = draw.randrange(ranks) if seed % 5 != 4 else -1
    folder = tmp_path / "dumps"
    entries = draw.choice([30, 120, 300])
    truth = generate(folder, "--json", ranks=ranks, layout=layout, seed=seed, entries=entries, culprit=culprit)
    table = dbgext.connect(folder).heatmap().df

    dumps = [json.loads((folder / f"nccl_trace_rank_{rank}.json").read_text()) for rank in range(ranks)]
    counters = [dump["pg_status"] for dump in dumps]
    for cell in table[table["state"] != "not a member"].itertuples():
        desc, pg_id = {"default": ("default_pg", "0"), "mesh_tp": (cell.group, "1"), "mesh_dp": (cell.group, "2")}[
            cell.group
        ]
        (members,) = (
            json.loads(each["ranks"]) for each in dumps[cell.rank]["pg_config"].values() if each["desc"] == desc
        )
        issued = {member: int(counters[member][pg_id]["last_enqueued_collective"]) for member in members}
        completed = int(counters[cell.rank][pg_id]["last_completed_collective"])
        assert cell.seq <= max(issued.values())
        assert cell.stage == (
            "missing" if issued[cell.rank] < cell.seq else "issued" if completed < cell.seq else "completed"
        )
    missing = table[table["state"] == "missing"]
    assert set(missing["rank"]) == set(table.loc[table["at_fault"], "rank"]) == {culprit} - {-1}
    if culprit >= 0 and entries > 30:  # In the smallest ring, what the hosts have queued overwrites the hung one.
        assert truth["collective_seq_id"] in set(missing["seq"])


@pytest.mark.parametrize(("name", "culprits"), REAL_CULPRITS.items())
def test_only_the_culprits_stand_out_in_real_dumps(name, culprits):
    heatmap = dbgext.connect(shared(name)).heatmap()
    table = heatmap.df
    assert set(table.loc[table["at_fault"], "rank"]) == culprits
    assert set(table.loc[table["state"] == "missing", "rank"]) <= culprits
    assert "lost from the ring" not in set(table["state"])
    for label in heatmap.figure.layout.xaxis.ticktext:
        assert re.search(r"(all_|reduce|broadcast|send|recv).*<br>.*group \w+", label)


def test_a_device_that_lags_its_peers_opens_on_that_collective():
    table = dbgext.connect(shared("gpu_error_1st")).heatmap().df
    first = table.groupby("rank").head(1).set_index("rank").loc[12:15]
    assert set(zip(first["op"], first["seq"], strict=True)) == {("all_gather", 42806)}
    assert list(first["state"]) == ["pending", "done", "pending", "done"]


@pytest.mark.parametrize("name", some_of(ZOO)[::5])
@pytest.mark.parametrize("as_large", [False, True])
def test_the_heatmap_of_a_recorded_job_agrees_with_its_verdict(name, as_large, monkeypatch):
    monkeypatch.setattr(census, "_RARE", 0)
    verdict, heatmap = (getattr(replayed(name, SETTLED_S, as_large), verb)() for verb in ("diagnose", "heatmap"))
    at_fault = set(heatmap.df.loc[heatmap.df["at_fault"], "rank"])
    assert at_fault <= {*verdict.culprits, *verdict.suspects}
    assert at_fault >= set(verdict.culprits) or verdict.state != "hung"
    assert "missing" not in set(heatmap.df["state"]) or "move" not in verdict.summary


def test_siblings_line_up_though_they_stand_at_different_numbers():
    job = Scenario(ranks=4, backend="nccl")
    job.group("tp/0", 0, 1)
    job.group("tp/1", 2, 3)
    for ranks, group, times in [((0, 1), "tp/0", 59), ((2, 3), "tp/1", 4)]:
        for _ in range(times):
            job.ranks(*ranks).issue("all_reduce", group)
    job.rank(3).blocks_in("queue.get", line=19)
    job.rank(2).issue("all_gather", "tp/1", line=14).synchronise()
    job.ranks(0, 1).issue("barrier").synchronise()
    heatmap = job.after(seconds=30).job.heatmap()
    table = heatmap.df
    assert set(cells_with(table, "at_fault")) == {(3, "tp", 6), (3, "default", 1)}
    before = table[table["state"] == "done"].groupby("rank")["seq"].agg(list)
    assert (before[0], before[3]) == ([56, 57, 58, 59, 60], [1, 2, 3, 4, 5])
    assert "this rank: all_gather [8] float32 at train.py:14" in heatmap.describe(2, "all_gather #6 in group tp")
    assert "it waits in all_gather #6 in group tp [2-3]" in heatmap.describe(2, "barrier #1 in group default")


def test_siblings_that_made_different_calls_share_no_column(tmp_path):
    groups = [[0, 1, 2, 3], [0, 1], [2, 3]]
    programs = in_step(groups, [(Call(1, "broadcast"), None), (Call(2, "all_gather"), None)])
    programs[1] = programs[3] = []
    table = dbgext.connect(write(tmp_path, Run(groups, programs).dumps())).heatmap().df
    assert table.query("state == 'missing'")[["rank", "op"]].to_numpy().tolist() == [
        [1, "broadcast"],
        [3, "all_gather"],
    ]


def test_a_rank_does_not_owe_the_group_that_it_is_making():
    table = replayed("faults/new_group_as_non_member", at=SETTLED_S).heatmap().df
    own = table[(table["rank"] == 3) & (table["op"] == "new_group")]
    assert sorted(own["state"]) == ["mismatched", "missing"]


def test_no_figure_brings_a_background_of_its_own(tmp_path):
    saved = dbgext.connect(SAMPLE)
    for figure in (saved.heatmap().figure, saved.net().figure, write_traces(tmp_path, a=trace(0)).profile().timeline):
        assert figure.layout.paper_bgcolor == figure.layout.plot_bgcolor == "rgba(0,0,0,0)"


def test_ranks_that_get_no_row_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_MOST_ROWS", 3)
    monkeypatch.setattr(build, "_KEPT_COMMON_ROWS", 1)
    own = {rank: [Call(0, "all_reduce")] * (1 + rank % 12) for rank in range(36)}
    heatmap = dbgext.connect(write(tmp_path, Run([list(own)], own).dumps(ahead=12))).heatmap()
    assert heatmap.df["rank"].nunique() == 36
    assert len(heatmap.figure.data[0].z) == 3
    assert "not drawn" in heatmap.figure.layout.title.text


def test_a_rank_that_was_asked_earlier_owes_nothing(tmp_path):
    """Its peers have completed what its dump does not have yet."""
    dumps = stopped_early(2)
    dumps[1]["entries"] = dumps[1]["entries"][:2]
    dumps[1]["pg_status"]["0"] = {"last_enqueued_collective": 2, "last_completed_collective": 2}
    stages = dbgext.connect(write(tmp_path, dumps)).heatmap().df.groupby("rank")["stage"].agg(list)
    assert stages[1] == ["completed"] * 2 + ["not seen"] * 3


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("zoo/transitive_tp_dp", {"started"}),
        ("nccl/uneven_batches", {"issued"}),
        ("nccl/kernel_never_ends", {"issued", "started"}),
    ],
)
def test_an_operation_has_started_only_where_that_is_known(name, stages):
    table = replayed(name, at=SETTLED_S).heatmap().df
    assert set(table.loc[table["state"] == "pending", "stage"]) == stages


@pytest.mark.browser
@pytest.mark.parametrize(
    ("dumps", "row", "rank", "stack"),
    [("generated", 0, 37, "last operation.*parallel.py"), ("gpu_error_1st", 12, 12, "No stack of this rank")],
)
def test_a_saved_page_follows_the_theme_and_a_click_shows_a_stack(dumps, row, rank, stack, tmp_path):
    generate(tmp_path / "generated", ranks=64, entries=120, layout="tp8dp", culprit=37)
    dbgext.connect(tmp_path / dumps if dumps == "generated" else shared(dumps)).heatmap(output=tmp_path / "map.html")
    with browser_page(height=720, width=1000) as page:
        page.goto((tmp_path / "map.html").as_uri())
        figure = page.locator(".js-plotly-plot")
        expect(page.locator(".ytick text").nth(row)).to_have_text(f"culprit ▶ {rank}")
        for scheme, ink in [("dark", "rgb(238, 238, 238)"), ("light", "rgb(34, 34, 34)")]:
            page.emulate_media(color_scheme=scheme)
            expect(page.locator(".gtitle tspan tspan").first).to_have_css("fill", ink)
            screenshot(figure, f"heatmap-{dumps}-{scheme}")
        whole = figure.bounding_box()
        for label in (each.bounding_box() for each in page.locator(".xtick text").all()):
            assert whole["x"] <= label["x"] <= whole["x"] + whole["width"] - label["width"]
            assert label["y"] + label["height"] <= whole["y"] + whole["height"]
        click_cell(page, row)
        expect(page.get_by_role("dialog", name=f"Rank {rank}")).to_contain_text(re.compile(stack, re.S))
        expect(page.get_by_role("dialog").get_by_role("button")).to_have_count(0)
