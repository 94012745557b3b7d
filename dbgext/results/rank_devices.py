"""What `ranks` shows of the GPUs. A column is there only if something is known for it."""

import pandas as pd

from dbgext.analysis.explain.devices import complaints
from dbgext.tables.devices import Devices


def device_columns(devices: Devices, ranks: "pd.Series[int]") -> pd.DataFrame:
    columns = pd.DataFrame(index=ranks.index)
    if gpus := {gpu.rank: gpu for gpu in devices.gpus}:
        columns["gpu"] = ranks.map({rank: gpu.uuid for rank, gpu in gpus.items()})
        columns["gpu_utilisation"] = ranks.map({rank: gpu.utilisation for rank, gpu in gpus.items()}).astype("Int64")
        columns["gpu_trouble"] = ranks.map({rank: "; ".join(complaints(gpu)) for rank, gpu in gpus.items()})
    if devices.launches:
        columns["launches_behind"] = ranks.map(_launches_behind(devices)).astype("Int64")
    return columns


def device_cells(devices: Devices) -> dict[int, str]:
    """By rank."""
    clauses: dict[int, list[str]] = {}
    for gpu in devices.gpus:
        busy = [] if gpu.utilisation is None else [f"{gpu.utilisation}% busy"]
        clauses[gpu.rank] = busy + complaints(gpu)
    for rank, count in _launches_behind(devices).items():
        if count:
            clauses.setdefault(rank, []).append(f"{count:,} {'launch' if count == 1 else 'launches'} behind")
    return {rank: "; ".join(own) for rank, own in clauses.items() if own}


def _launches_behind(devices: Devices) -> dict[int, int]:
    """By rank, how far it trails the foremost member of any of its communicators."""
    found: dict[int, int] = {}
    for levels in devices.levels():
        most = max(levels)
        for launched, ranks in levels.items():
            found |= {rank: max(found.get(rank, 0), most - launched) for rank in ranks}
    return found
