"""A value of the job's as nodes and bytes. Its size is known before anything is copied, and nothing is pickled."""

import contextlib
import dataclasses
import math
import mmap
import re
import sys
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Mapping, Set, ValuesView
from typing import cast

from dbgext.agent import readback, tensors, values
from dbgext.agent.torch_types import Tensor
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import MAX_FETCHED_DEPTH, MAX_FETCHED_ITEMS
from dbgext.protocol.messages.fetching import NUMBER_KINDS, Node, Sharding

_ALIGNMENT = 16
_MOST_DIMENSIONS = 32
_NUMPY_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


class Parcel:
    def __init__(self, value: object) -> None:
        self.nodes: list[Node] = []
        self.size = 0
        self.content: mmap.mmap | None = None
        self._sources: list[tuple[Node, object]] = []
        self._add(value, 0)

    @property
    def largest_shape(self) -> list[int]:
        return max(self.nodes, key=lambda node: node.get("size", 0)).get("shape", [])

    def fill(self, patience: float) -> None:
        """Copy, and let go of the job's objects."""
        sources, self._sources = self._sources, []
        # A bytearray would hold the GIL while it is cleared. Faults of small pages would take most of the time.
        self.content = mmap.mmap(-1, self.size + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):
            self.content.madvise(mmap.MADV_HUGEPAGE)
        for node, source in sources:
            if node["size"]:
                _copy(source, node, self.content, patience)

    def _add(self, value: object, depth: int) -> None:
        if len(self.nodes) >= MAX_FETCHED_ITEMS:
            raise DbgextError(f"it has over {MAX_FETCHED_ITEMS:,} items. Fetch a part, or make one tensor of them")
        if depth > MAX_FETCHED_DEPTH:
            raise DbgextError(f"it is nested over {MAX_FETCHED_DEPTH} deep, or holds itself. Fetch a part")
        numpy, kind = sys.modules.get("numpy"), type(value)
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in NUMBER_KINDS:
            value = value.item()
            kind = type(value)
        if (
            value is None
            or isinstance(value, (bool, float))
            or (isinstance(value, int) and value.bit_length() < 10_000)
        ):
            self.nodes.append({"kind": "plain", "value": value})  # JSON writes a subclass as its number.
        elif kind is complex:
            self.nodes.append({"kind": "complex", "value": repr(value)})
        elif isinstance(value, str):
            self._add_bytes({"kind": "text"}, str.encode(value, errors="backslashreplace"))
        elif isinstance(value, (bytes, bytearray)):
            self._add_bytes({"kind": "bytes"}, value)
        elif tensors.is_tensor(value):
            self._add_tensor(value)
        elif (
            numpy
            and isinstance(value, numpy.ndarray)
            and value.dtype.kind in NUMBER_KINDS
            and not hasattr(kind, "mask")
        ):
            self._reserve({"kind": "array", "dtype": value.dtype.name, "shape": list(value.shape)}, value.nbytes, value)
        elif isinstance(value, Mapping):
            self._add_items({"kind": "dict"}, (each for pair in list(value.items()) for each in pair), depth)
        elif isinstance(value, tuple):
            self._add_items({"kind": "tuple"}, value, depth)
        elif isinstance(value, (list, Set, deque, ValuesView)):
            self._add_items({"kind": "list"}, list(value), depth)
        elif dataclasses.is_dataclass(kind):
            self._add({field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}, depth)
        elif kind in (Namespace, types.SimpleNamespace):
            self._add(vars(value), depth)
        else:
            self._add(values.cut(repr(value)), depth)

    def _add_items(self, node: Node, items: Iterable[object], depth: int) -> None:
        self.nodes.append(node)
        node["count"] = 0
        for item in items:
            self._add(item, depth + 1)
            node["count"] += 1

    def _add_bytes(self, node: Node, content: bytes | bytearray) -> None:
        self._reserve(node, len(content), content)

    def _add_tensor(self, tensor: object) -> None:
        if (data := tensors.local_data(tensor, may_be_empty=True)) is None:
            raise DbgextError(
                f"a {type(tensor).__name__} in it is sparse, nested, quantised, without data or of a class of its own. "
                "Make a plain tensor of it, as with .to_dense()"
            )
        element = sys.modules["torch"].empty(0, dtype=readback.numpy_dtype(data), device="cpu")
        node: Node = {"kind": "array", "dtype": values.dtype_name(element), "shape": list(data.shape)}
        if not _NUMPY_DTYPE.fullmatch(node["dtype"]) or data.dim() > _MOST_DIMENSIONS:
            raise DbgextError(f"numpy has no {node['dtype']} of {data.dim()} dimensions. Convert the tensor first")
        if hasattr(type(tensor), "placements"):
            node["sharding"] = _sharding(tensor)
        self._reserve(node, math.prod(data.shape) * element.element_size(), data)

    def _reserve(self, node: Node, size: int, source: object) -> None:
        node["offset"], node["size"] = self.size + -self.size % _ALIGNMENT, size
        self.size = node["offset"] + size
        self.nodes.append(node)
        self._sources.append((node, source))


def _sharding(tensor: object) -> Sharding:
    mesh = getattr(tensor, "device_mesh")  # noqa: B009
    coordinate = mesh.get_coordinate()
    return {
        "placements": list(map(repr, getattr(tensor, "placements"))),  # noqa: B009
        "global_shape": list(cast(Tensor, tensor).shape),
        "mesh_shape": list(mesh.shape),
        "coordinate": None if coordinate is None else list(coordinate),
    }


def _copy(source: object, node: Node, content: mmap.mmap, patience: float) -> None:
    offset, size = node["offset"], node["size"]
    if isinstance(source, (bytes, bytearray)):
        content[offset : offset + size] = source
    elif tensors.is_tensor(source):
        data = cast(Tensor, source)
        room = sys.modules["torch"].frombuffer(
            content, dtype=readback.numpy_dtype(data), count=data.numel(), offset=offset
        )
        readback.copy_into(room.view(node["shape"]), data, patience)
    else:
        sys.modules["numpy"].ndarray(node["shape"], node["dtype"], content, offset)[...] = source
