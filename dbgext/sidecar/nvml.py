"""One GPU as NVIDIA's management library sees it. Any call may hang on a broken GPU. Constants are from nvml.h."""

import ctypes

from dbgext.protocol.messages.devices import Gpu

_SUCCESS = 0
_GPU_IS_LOST = 15
_XID_EVENTS = 0x8
_UNCORRECTED = 1
_SINCE_DRIVER_LOADED = 0
# Not the power cap or the clock settings, under which healthy GPUs run all day.
_HARMFUL_THROTTLES = {
    0x08: "hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "power brake",
}
_MOST_EVENTS = 256  # In one reading: a failing GPU can report without end.
_MOST_XIDS = 8


class _Utilisation(ctypes.Structure):
    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


class _Event(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_void_p),
        ("kind", ctypes.c_ulonglong),
        ("xid", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


class Nvml:
    """From its making on, the driver keeps the GPU's Xid errors for it. Raises OSError without the library or GPU."""

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self._name = uuid if uuid.startswith("GPU-") else f"GPU-{uuid}"  # torch leaves out the prefix.
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        self._device, self._events = ctypes.c_void_p(), ctypes.c_void_p()
        self._xids: list[int] = []
        if self._library.nvmlInit_v2() != _SUCCESS:
            raise OSError("NVML does not start.")
        if self._library.nvmlDeviceGetHandleByUUID(self._name.encode(), ctypes.byref(self._device)) != _SUCCESS:
            raise OSError("NVML does not know the GPU.")
        if self._library.nvmlEventSetCreate(ctypes.byref(self._events)) == _SUCCESS:
            self._library.nvmlDeviceRegisterEvents(self._device, ctypes.c_ulonglong(_XID_EVENTS), self._events)

    def remembered(self) -> Gpu:
        """What is known without a call."""
        return {"uuid": self._name, "xids": self._xids.copy()}

    def read(self) -> Gpu:
        self._collect_xids()  # First, since they may be the reason why the next call hangs.
        gpu = self.remembered()
        utilisation, reasons, errors = _Utilisation(), ctypes.c_ulonglong(), ctypes.c_ulonglong()
        status = self._library.nvmlDeviceGetUtilizationRates(self._device, ctypes.byref(utilisation))
        if status == _GPU_IS_LOST:
            return {**gpu, "lost": True}
        if status == _SUCCESS:
            gpu["utilisation"] = utilisation.gpu
        if self._read_throttles(reasons) == _SUCCESS:
            gpu["throttles"] = sorted({name for bit, name in _HARMFUL_THROTTLES.items() if reasons.value & bit})
        read_errors = self._library.nvmlDeviceGetTotalEccErrors
        if read_errors(self._device, _UNCORRECTED, _SINCE_DRIVER_LOADED, ctypes.byref(errors)) == _SUCCESS:
            gpu["ecc_errors"] = errors.value
        return gpu

    def _read_throttles(self, reasons: ctypes.c_ulonglong) -> int:
        read = getattr(self._library, "nvmlDeviceGetCurrentClocksEventReasons", None)
        read = read or self._library.nvmlDeviceGetCurrentClocksThrottleReasons  # Its name in older drivers.
        return int(read(self._device, ctypes.byref(reasons)))

    def _collect_xids(self) -> None:
        event = _Event()
        for _ in range(_MOST_EVENTS if self._events else 0):
            if self._library.nvmlEventSetWait_v2(self._events, ctypes.byref(event), 0) != _SUCCESS:
                return
            if event.kind == _XID_EVENTS and event.xid not in self._xids and len(self._xids) < _MOST_XIDS:
                self._xids.append(event.xid)
