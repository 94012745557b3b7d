"""Start-up and network hangs of real torch processes on several hosts."""

import pytest

from tests.cluster import PORT, cluster_of
from tests.harness import wait_for

pytestmark = pytest.mark.torch

INIT = "print('READY', flush=True)\ndist.init_process_group('gloo')\ndist.barrier()\nprint('UP', flush=True)\n"
AFTER_THE_CUT = "while not os.path.exists('cut'): time.sleep(0.05)\n"
ONE_SLEEPS = INIT + "dist.get_rank() == 1 and time.sleep(3600)\ndist.barrier()\n"


@pytest.fixture
def two_hosts(jobs):
    with cluster_of(jobs, 2) as cluster:
        yield cluster


def verdict_of(cluster, ranks, says, mark="READY", **options):
    for rank in ranks:
        rank.wait_for_log(mark)
    seen = []

    def look():
        seen.append(cluster.json("diagnose", "--timeout", "3", **options) or {"summary": ""})
        return says in seen[-1]["summary"]

    wait_for(look, lambda: f"{says!r} in {seen[-1]}\n" + "\n".join(rank.log for rank in ranks), timeout=40)
    print(cluster.run("diagnose", "--timeout", "3", **options).stdout)
    verdict = seen[-1]
    assert all(set(earlier.get("culprits", [])) <= set(verdict["culprits"]) for earlier in seen)
    assert verdict["state"] == "hung"
    return verdict | {"text": str(verdict["findings"])}


@pytest.mark.parametrize(
    ("action", "says"),
    [("drop", "packets are dropped"), ("reject with tcp reset", "is refused"), (None, "not resolved")],
)
def test_a_rank_that_cannot_reach_the_store(action, says, two_hosts):
    if action:
        two_hosts.firewall(
            1, f"ip saddr 10.1.0.2 tcp dport {PORT} {action}; ip saddr 10.2.0.2 tcp dport {PORT} {action}"
        )
    else:
        del two_hosts.names[2]["node1"]
    verdict = verdict_of(two_hosts, two_hosts.start(INIT, [1, 2]), says)
    assert (verdict["cause"], verdict["culprits"]) == ("startup", [1])
    assert f"rank 1 on node2 cannot reach the store at node1:{PORT}" in verdict["summary"]


def test_a_rank_that_the_client_cannot_reach_either_tells_through_the_folder(two_hosts):
    two_hosts.firewall(1, "ip saddr { 10.1.0.2, 10.2.0.2 } drop")
    verdict = verdict_of(two_hosts, two_hosts.start(INIT, [1, 2]), "packets are dropped", on=1)
    assert (verdict["cause"], verdict["culprits"]) == ("startup", [1])


def test_only_some_hosts_reach_the_masters_name(jobs):
    with cluster_of(jobs, 3) as cluster:
        cluster.firewall(1, "ip saddr 10.1.0.3 drop")
        verdict = verdict_of(cluster, cluster.start(INIT, [1, 2, 3, 3]), "cannot reach the store")
        assert verdict["culprits"] == [2, 3]
        assert "joined, 2 of 4: rank 0 on node1, rank 1 on node2" in verdict["text"]
        assert "not joined: ranks 2-3 on node3" in verdict["text"]
        assert "Set MASTER_ADDR=10.2.0.1" in verdict["text"]
        assert cluster.json("store")["joined"] == [0, 1]
        failed = {(r["from_host"], r["address"]) for r in cluster.json("net")["rows"] if r["result"] != "ok"}
        assert failed == {("node3", "node1"), ("node3", "10.1.0.1"), ("node1", "10.1.0.3")}
        print(text := cluster.run("net").stdout)
        assert "node3 cannot reach the store" in text


def cut_when_up(cluster, ranks):
    for rank in ranks:
        rank.wait_for_log("UP")
    cluster.firewall(2, f"ip saddr 10.1.0.1 tcp sport != {PORT} drop")
    (cluster.jobs.folder / "cut").touch()


def test_the_first_collective_hangs_across_hosts(two_hosts):
    source = INIT + AFTER_THE_CUT + "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))"
    ranks = two_hosts.start(source, [1, 1, 2])
    cut_when_up(two_hosts, ranks)
    verdict = verdict_of(two_hosts, ranks, "the code agrees, but node1 and node2 cannot reach each other on eth0")
    assert (verdict["cause"], verdict["culprits"]) == ("transport", [])
    assert "GLOO_SOCKET_IFNAME=ib0" in verdict["text"]
    assert wait_for(lambda: two_hosts.json("net")["connections"], "a stuck connection")[0]["retries"] > 1


def test_a_host_name_that_resolves_to_loopback(jobs):
    # The rank with the higher address connects. It is refused on its own loopback and raises, and the other waits.
    with cluster_of(jobs, 2, pattern="192.168.{network}.{number}") as cluster:
        cluster.names[1]["node1"] = "127.0.1.1"
        ranks = cluster.start(INIT, [1, 2])
        assert ranks[1].finish() == 1
        verdict = verdict_of(cluster, ranks, "the host name node1 resolves to loopback")
        assert (verdict["cause"], verdict["culprits"]) == ("startup", [0])
        assert "and raised: rank 1 on node2" in verdict["text"]
        assert "Set GLOO_SOCKET_IFNAME to the interface that connects the hosts (all have eth0, ib0)" in verdict["text"]
        print(text := cluster.run("net").stdout)
        assert text.startswith("No cut is seen, but")
        assert "node1 listens for its peers on loopback" in text


def test_loopback_on_every_host_is_named_after_the_job_has_ended_too(two_hosts):
    for number in (1, 2):
        two_hosts.names[number][f"node{number}"] = "127.0.1.1"
    ranks = two_hosts.start(INIT, [1, 2])
    says = "the host names node1, node2 resolve to loopback"
    assert verdict_of(two_hosts, ranks, says)["culprits"] == [0, 1]
    two_hosts.jobs.kill()  # As a launcher does when a rank has failed.
    two_hosts.jobs.wait_until_gone()
    verdict = two_hosts.json("diagnose", "--job", "J")
    assert verdict["summary"].startswith(f"FAILED: {says}")


def test_a_loopback_name_that_does_no_harm_is_not_blamed(two_hosts):
    two_hosts.names[2]["node2"] = "127.0.1.1"  # Higher than 10.1.0.1, so this host is the one that connects.
    ranks = two_hosts.start(INIT + AFTER_THE_CUT + "dist.barrier()", [1, 2])
    cut_when_up(two_hosts, ranks)
    verdict = verdict_of(two_hosts, ranks, "node1 and node2 cannot reach each other")
    assert (verdict["cause"], verdict["culprits"]) == ("transport", [])


def test_the_extra_group_of_debug_detail_picks_the_wrong_interface(two_hosts):
    # NCCL_SOCKET_IFNAME steers the real group and not the extra one. With gloo as the real group, this does the same.
    source = """
c10d = dist.distributed_c10d
make_wrapper = c10d._create_process_group_wrapper
c10d._create_process_group_wrapper = lambda **given: os.environ.pop("GLOO_SOCKET_IFNAME") and make_wrapper(**given)
"""
    for host, other in ((1, 2), (2, 1)):
        two_hosts.firewall(host, f"ip saddr 10.1.0.{other} drop")
    variables = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "GLOO_SOCKET_IFNAME": "ib0"}
    ranks = two_hosts.start(source + INIT, [1, 2], master="10.2.0.1", env=variables)
    verdict = verdict_of(
        two_hosts, ranks, "TORCH_DISTRIBUTED_DEBUG=DETAIL adds a gloo group for its checks, which chose eth0"
    )
    assert (verdict["cause"], verdict["culprits"]) == ("startup", [])
    assert "GLOO_SOCKET_IFNAME=ib0" in verdict["text"]


@pytest.mark.parametrize("ipv6_only", [False, True])
def test_hosts_that_share_no_folder(ipv6_only, jobs):
    with cluster_of(jobs, 2, ipv6_only=ipv6_only) as cluster:
        ranks = cluster.start(ONE_SLEEPS, [1, 2, 2], own_folders=True)
        for rank in ranks:
            rank.wait_for_log("UP")
        one_rank = f"[{cluster.address(2)}]:9741" if ipv6_only else "node2:9741"
        for target in ("node[1-2]", "J@node2", one_rank, f"node1:{PORT}"):
            ask = lambda target=target: cluster.json("diagnose", "--job", target, own_folder=True)  # noqa: E731
            wait_for(lambda ask=ask: (ask() or {}).get("culprits") == [1], lambda ask=ask: f"the verdict: {ask()}", 20)
        assert len(cluster.json("ranks", on=1, own_folder=True)["rows"]) == 3
        assert "refused the key or token" in cluster.run("ranks", "--job", "node[1-2]").stderr
        console = cluster.run(
            "pdb", "--job", "node1", "--rank", "1", "-c", "p os.environ['RANK']", own_folder=True
        ).stdout
        assert "'1'" in console
        assert "could not be extended" not in console


def test_an_exit_reaches_a_sibling_where_no_folder_is_shared(two_hosts):
    source = (
        INIT + "while not os.path.exists('go') or dist.get_rank() == 0: time.sleep(0.05)\nraise ValueError('bad shard')"
    )
    ranks = two_hosts.start(source, [1, 2], own_folders=True)
    ranks[1].wait_for_log("UP")

    def rank_1():
        return two_hosts.json("ranks", "--job", "node1", own_folder=True)["rows"][1]

    wait_for(lambda: rank_1()["state"] == "running", "rank 1 to announce itself")
    (two_hosts.jobs.folder / "go").touch()
    wait_for(lambda: rank_1()["exception"] == "ValueError: bad shard", rank_1, 20)
