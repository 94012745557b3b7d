"""The rank's steps, memory and values over time. It outlasts the rank's ability to answer."""

import threading

from dbgext.protocol.messages.history import HistoryParams, HistoryReply, Number, StepNews, StepRow
from dbgext.protocol.numbers import as_number
from dbgext.sidecar import memory
from dbgext.sidecar.numerics import NumericsLog
from dbgext.sidecar.source_lines import add_source_lines
from dbgext.sidecar.thinning import Thinning

_RECENT_STEPS, _EARLIER_STEPS = 1024, 512
_NOTABLE_GROWTH = 1 << 24  # Bytes.


class Timeline:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._steps: Thinning[StepRow] = Thinning(_RECENT_STEPS, _EARLIER_STEPS, lambda row: row[0])
        self._memory, self._numerics = memory.MemorySeries(), NumericsLog()
        self._resident = 0
        self._device_memory: tuple[int, int] | None = None
        self._early_losses: dict[int, Number] = {}  # Of steps that have not ended.
        self._lock = threading.Lock()

    def note(self, news: StepNews) -> None:
        with self._lock:
            self._resident = (memory.resident(self._pid) or (self._resident,))[0]
            self._device_memory = news["device_memory"]
            for step, ended, seconds in news["steps"]:
                loss = self._early_losses.pop(step, None)
                self._steps.add((step, round(ended, 4), round(seconds, 6), self._resident, self._on_device(), loss))
            for check in news["checks"]:
                self._numerics.note(check)
                if check["loss"] is not None:
                    self._add_loss(check["step"], check["loss"])

    def _add_loss(self, step: int, loss: Number) -> None:
        """From a GPU it comes after its step has ended. The parts of a step add up."""
        rows = self._steps.recent
        if not rows or step > rows[-1][0]:
            self._early_losses = {step: as_number(float(loss) + float(self._early_losses.get(step, 0.0)))}
        elif (index := len(rows) - 1 - (rows[-1][0] - step)) >= 0 and (row := rows[index])[0] == step:
            rows[index] = (*row[:5], as_number(float(loss) + float(row[5] or 0.0)))

    def _on_device(self) -> int | None:
        return self._device_memory[0] if self._device_memory else None

    def sample_memory(self, issued: int) -> None:
        if found := memory.resident(self._pid):
            with self._lock:
                work = self._steps.recent[-1][0] + 1 if self._steps.recent else issued
                self._memory.add(*found, self._on_device(), work)

    def describe(self, params: HistoryParams) -> HistoryReply:
        most = params.get("most_rows")
        with self._lock:
            steps, rows = self._steps.items(most), self._memory.rows.copy()
            numerics = self._numerics.describe(params.get("readings", "none"))
        sites = [episode["first"]["site"] for episode in numerics["episodes"]] if numerics else []
        add_source_lines([site for site in sites if site], self._pid)
        return {
            "steps": steps,
            "memory": rows if most is None else rows[:: -(len(rows) // (most + 1) + 1)][::-1],
            "host_room": memory.host_room(self._pid),
            "device_size": self._device_memory[1] if self._device_memory else None,
            "numerics": numerics,
        }

    def facts(self) -> list[str]:
        """For a large job: what tells the ranks that are worth asking."""
        with self._lock:
            rows, facts = self._memory.rows[len(self._memory.rows) // 2 :], self._numerics.facts()
        growth = max(rows[-1][2] - rows[0][2], (rows[-1][3] or 0) - (rows[0][3] or 0)) if rows else 0
        return facts + [f"grows {growth.bit_length()}"] * (growth > _NOTABLE_GROWTH)
