"""Words for what stands out among the GPUs and in NCCL's counts."""

from collections import defaultdict

from dbgext.protocol.ranksets import name_ranks
from dbgext.tables.devices import Devices, GpuRow

_IDLE_PERCENT = 5
_BUSY_PERCENT = 80  # A kernel that waits for its peers keeps the GPU at 100.
_MOST_COMPLAINTS = 6
_MOST_COMMUNICATORS = 3
_MOST_LEVELS = 3
_TROUBLES = {
    "unresponsive": "NCCL gets no answer from {ranks}",
    "dead": "NCCL takes {ranks} for dead",
    "failed": "NCCL reports an error on {ranks}",
}


def device_evidence(devices: Devices) -> list[str]:
    """Empty if nothing stands out. NCCL's counts mean something only while the job stands still."""
    return [*_gpu_lines(devices), *_trouble_lines(devices), *_launch_lines(devices)]


def odd_devices(devices: Devices) -> list[int]:
    """The ranks whose GPU has errors, or is idle among busy ones."""
    failing = [gpu.rank for gpu in devices.gpus if gpu.has_errors]
    return sorted({*failing, *_idle_among_busy(devices)})


def _gpu_lines(devices: Devices) -> list[str]:
    by_complaint: dict[str, list[int]] = defaultdict(list)
    for gpu in sorted(devices.gpus, key=lambda gpu: not gpu.has_errors):
        for complaint in complaints(gpu):
            by_complaint[complaint].append(gpu.rank)
    lines = [f"{_gpu_of(ranks)} {complaint}" for complaint, ranks in by_complaint.items()]
    shown = lines[:_MOST_COMPLAINTS]
    if idle := _idle_among_busy(devices):
        shown.append(f"{_gpu_of(idle)} is idle while its peers' GPUs are busy")
    return shown


def complaints(gpu: GpuRow) -> list[str]:
    """Clauses about one GPU."""
    found = []
    if gpu.is_lost:
        found.append("is lost to its driver")
    if gpu.xids:
        found.append(f"has reported Xid {', '.join(map(str, gpu.xids))}")
    if gpu.ecc_errors:
        found.append(f"has had {gpu.ecc_errors:,} uncorrected ECC {'error' if gpu.ecc_errors == 1 else 'errors'}")
    if gpu.throttles:
        found.append(f"is throttled ({', '.join(gpu.throttles)})")
    return found


def _gpu_of(ranks: list[int]) -> str:
    return f"rank {ranks[0]}'s GPU" if len(set(ranks)) == 1 else f"the GPU of each of {name_ranks(ranks)}"


def _idle_among_busy(devices: Devices) -> list[int]:
    """Not where most are idle: then the few that work stand out, as when one rank evaluates."""
    measured = {gpu.rank: gpu.utilisation for gpu in devices.gpus if gpu.utilisation is not None}
    idle = [rank for rank, percent in measured.items() if percent <= _IDLE_PERCENT]
    busy = [rank for rank, percent in measured.items() if percent >= _BUSY_PERCENT]
    return idle if len(idle) <= len(busy) else []


def _trouble_lines(devices: Devices) -> list[str]:
    return [
        sentence.format(ranks=name_ranks(ranks))
        for trouble, sentence in _TROUBLES.items()
        if (ranks := [row.rank for row in devices.troubles if row.trouble == trouble])
    ]


def _launch_lines(devices: Devices) -> list[str]:
    uneven = [levels for levels in devices.levels() if len(levels) > 1]
    return list(dict.fromkeys(map(_launch_line, uneven)))[:_MOST_COMMUNICATORS]


def _launch_line(levels: dict[int, list[int]]) -> str:
    (fewest, last), *others = levels.items()
    parts = [f"{fewest:,} {'launch' if fewest == 1 else 'launches'} on {name_ranks(last)}"]
    parts += [f"{launched:,} on {name_ranks(ranks)}" for launched, ranks in others[: _MOST_LEVELS - 1]]
    if further := [rank for _, ranks in others[_MOST_LEVELS - 1 :] for rank in ranks]:
        parts.append(f"more on {name_ranks(further)}")
    return f"NCCL counts {', '.join(parts[:-1])} and {parts[-1]}"
