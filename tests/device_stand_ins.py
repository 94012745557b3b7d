"""Stand-ins for NVML and for NCCL's RAS port, and a job on the CPU build of torch that seems to use both.

Give a job `gpus.environment | ras.environment`. GPUs have the UUIDs of the emulator's, so its jobs can use them too.
"""

import contextlib
import json
import socketserver
import subprocess
import threading

import pytest

from tests.harness import SHARED, TESTS, need_program, wait_for

GPU_IS_LOST = 15

# The start of a job's source. Its collectives go through gloo, beside an unused group with NCCL in its name.
ON_STAND_IN_GPUS = """
import ctypes, types
rank = int(os.environ["RANK"])
driver = ctypes.CDLL(os.environ["STAND_IN_GPUS"] + "/driver")
ctypes.c_int.in_dll(driver, "contexts").value = 1 << rank | 1
torch.cuda.device_count = lambda: 8
torch.cuda.get_device_properties = lambda n: types.SimpleNamespace(uuid=f"00000000-0000-0000-0000-{n + 1:012x}")
dist.Backend.register_backend("stand_in_nccl", dist.ProcessGroupGloo, devices=["cpu"])
dist.init_process_group("gloo")
dist.new_group(backend="stand_in_nccl")
dist.all_reduce(torch.ones(1))
torch.cuda.is_initialized = lambda: True
"""


def uuid_of(device):
    return f"GPU-00000000-0000-0000-0000-{device + 1:012x}"


class Gpus:
    """NVML for the jobs that get `environment`. Each GPU is sound and busy until `set` says otherwise."""

    def __init__(self, folder, count):
        self.folder, self.count = folder, count
        folder.mkdir()
        for file, name in (("libnvidia-ml.so.1", "libnvidia-ml.so.1"), ("driver", "libcuda.so.1")):
            options = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{name}", "-o", folder / file]
            subprocess.run([need_program("gcc"), *options, TESTS / "stand_in_driver.c"], check=True)
        self.environment = {"LD_LIBRARY_PATH": str(folder), "STAND_IN_GPUS": str(folder)}
        self.reset()

    def reset(self):
        for device in range(self.count):
            self.set(device)

    def set(self, device, utilisation=100, throttles=0, ecc_errors=0, status=0, hangs=False):
        (draft := self.folder / "draft").write_text(f"{utilisation} {throttles} {ecc_errors} {status} {int(hangs)}")
        draft.replace(self.folder / uuid_of(device))

    def raise_xid(self, device, xid):
        with (self.folder / f"{uuid_of(device)}.xids").open("a") as events:
            events.write(f"{xid}\n")

    def wait_until_watched(self):
        """Each sidecar then knows its GPU, and no longer needs its rank's GIL."""
        wait_for(lambda: len(list(self.folder.glob("*.watched"))) == self.count, "the sidecars to open NVML")


def recorded_answer(kind, pids):
    """A real job's answer, as `json` or `txt`, with these four pids. Rank 1 has 100 launches, and the others 101."""
    if not (path := SHARED / f"data/logs/nccl-ras.{kind}").exists():
        pytest.skip(f"needs {path}")
    if kind == "txt":
        return path.read_text().replace("process 6247", f"process {pids[1]}")
    answer = json.loads(path.read_text())
    for member, pid in zip(answer["communicators"][0]["ranks"], pids, strict=True):
        member["pid"] = pid
    return json.dumps(answer, indent=2)


class Ras(socketserver.ThreadingTCPServer):
    """It gives `answer`, once `may_answer` is set. Unless that is JSON, it knows no formats, like an older NCCL."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Client)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.environment = {"NCCL_RAS_ADDR": self.address}
        self.may_answer = threading.Event()
        self.reset()

    def reset(self):
        self.answer, self.queries = "", 0
        self.may_answer.set()

    def replay(self, kind, pids):
        self.answer = recorded_answer(kind, pids)

    def status(self):
        self.queries += 1
        self.may_answer.wait()
        return self.answer


class _Client(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            self._converse()

    def _converse(self):
        knows_json, wants_json = self.server.answer.startswith("{"), False
        for command in (line.decode().strip().lower() for line in self.rfile):
            if command in ("status", "verbose status"):
                answer = self.server.status()
                self.wfile.write(answer.encode() if wants_json == knows_json else b"Job summary\n")
                return
            if command.startswith("client protocol "):
                reply = "SERVER PROTOCOL 2"
            elif command.removeprefix("timeout ").isdecimal():
                reply = "OK"
            elif command == "set format json" and knows_json:
                reply, wants_json = "OK", True
            else:
                reply = f"ERROR: Unknown command {command}"
            self.wfile.write(f"{reply}\n".encode())


@contextlib.contextmanager
def ras_port():
    with Ras() as ras:
        serving = threading.Thread(target=ras.serve_forever, args=[0.01])
        serving.start()
        try:
            yield ras
        finally:
            ras.may_answer.set()
            ras.shutdown()
            serving.join()
