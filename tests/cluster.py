"""Hosts in network namespaces: each with its own name, /etc/hosts and firewall, on two networks.

Host N is `nodeN`, at 10.1.0.N on eth0 and 10.2.0.N on ib0. The last is the login node, where the client runs.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys

from tests.harness import DBGEXT, PREAMBLE, need, need_program

PORT = 29500
TOKEN = "a token for the test's own cluster"


class Cluster:
    def __init__(self, jobs, size, ipv6_only=False, pattern="10.{network}.0.{number}"):
        self.jobs, self.login, self._ipv6_only = jobs, size + 1, ipv6_only
        self._pattern = "fd0{network}::{number}" if ipv6_only else pattern
        self._numbers = range(1, size + 2)
        self._prefix = f"dbgext{os.getpid()}-"
        self.names = {number: {f"node{n}": self.address(n) for n in self._numbers} for number in self._numbers}

    def address(self, number, network=1):
        return self._pattern.format(network=network, number=number)

    def build(self):
        switch = f"{self._prefix}0"
        self._ip(None, [f"netns add {self._prefix}{number}" for number in (0, *self._numbers)])
        self._ip(switch, [line for net in (1, 2) for line in (f"link add br{net} type bridge", f"link set br{net} up")])
        for number in self._numbers:
            host, inside = f"{self._prefix}{number}", ["link set lo up"]
            for net, name in ((1, "eth0"), (2, "ib0")):
                link = f"link add v{net}n{number} type veth peer name {name} netns {host}"
                self._ip(switch, [link, f"link set v{net}n{number} master br{net} up"])
                size, flag = (64, "nodad") if self._ipv6_only else (24, "")
                inside += [f"addr add {self.address(number, net)}/{size} dev {name} {flag}", f"link set {name} up"]
            if not self._ipv6_only:
                subprocess.run(
                    self.on(number, ["sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6"]), check=True
                )
            self._ip(host, inside)

    def remove(self):
        for number in (0, *self._numbers):
            subprocess.run(["ip", "netns", "delete", f"{self._prefix}{number}"], capture_output=True)

    def _ip(self, namespace, lines):
        subprocess.run(
            ["ip", *(["-n", namespace] if namespace else []), "-batch", "-"],
            input="\n".join(lines),
            text=True,
            check=True,
        )

    def firewall(self, number, rule):
        rules = f"table inet test {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
        subprocess.run(self.on(number, ["nft", "-f", "-"]), input=rules, text=True, check=True)

    def on(self, number, command):
        hosts, lookup = self.jobs.folder / f"hosts{number}", self.jobs.folder / "nsswitch.conf"
        names = "".join(f"{at} {name}\n" for name, at in self.names[number].items())
        for path, text in ((hosts, f"127.0.0.1 localhost\n{names}"), (lookup, "hosts: files\npasswd: files\n")):
            if not path.exists() or path.read_text() != text:  # Running processes read them.
                path.write_text(text)
        mounts = f"mount --bind {hosts} /etc/hosts && mount --bind {lookup} /etc/nsswitch.conf"
        script = f"{mounts} && hostname node{number} && exec {shlex.join(map(str, command))}"
        return ["ip", "netns", "exec", f"{self._prefix}{number}", "unshare", "--uts", "sh", "-c", script]

    def start(self, source, placement, master="node1", env=None, own_folders=False):
        """One `dbgext run` for each rank, with plain variables. `placement` lists each rank's host."""
        script = self.jobs.write(PREAMBLE + source)
        ranks = []
        for rank, number in enumerate(placement):
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": str(len(placement)),
                "MASTER_ADDR": master,
                "MASTER_PORT": str(PORT),
            }
            variables |= {"GLOO_SOCKET_IFNAME": ""} | (self._apart(number) if own_folders else {}) | (env or {})
            command = [
                "env",
                *(f"{name}={value}" for name, value in variables.items() if value),
                *DBGEXT,
                "run",
                "--name",
                "J",
            ]
            command = ["env", "-u", "GLOO_SOCKET_IFNAME", *command, "--", sys.executable, script]
            ranks.append(self.jobs.spawn(self.on(number, command), name="J"))
        return ranks

    def _apart(self, number):
        return {"DBGEXT_DIR": str(self.jobs.folder / f"own{number}"), "DBGEXT_TOKEN": TOKEN}

    def run(self, *arguments, on=None, own_folder=False):
        environment = (
            os.environ | {"http_proxy": "http://127.0.0.1:9"} | (self._apart(on or self.login) if own_folder else {})
        )
        return subprocess.run(
            self.on(on or self.login, [*DBGEXT, *arguments]), capture_output=True, text=True, env=environment
        )

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout or "null")


@contextlib.contextmanager
def cluster_of(jobs, size, **options):
    for program in ("ip", "nft", "unshare"):
        need_program(program)
    need(os.geteuid() == 0, "root, for network namespaces")
    cluster = Cluster(jobs, size, **options)
    try:
        cluster.build()
        yield cluster
    finally:
        jobs.kill()
        cluster.remove()
