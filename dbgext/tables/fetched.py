"""A fetched value, made from its nodes and bytes. Only numbers, text and containers can come of them."""

import itertools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from dbgext.protocol.limits import MAX_FETCHED_DEPTH
from dbgext.protocol.messages.fetching import NUMBER_KINDS, Node

Content: TypeAlias = NDArray[np.uint8]


class Shard(np.ndarray[tuple[int, ...], np.dtype[np.generic]]):
    """A DTensor's local data. An array that is made from it has no placement."""

    placements: tuple[str, ...] = ()  # For each dimension of the mesh, such as "Shard(dim=0)".
    global_shape: tuple[int, ...] = ()
    mesh_shape: tuple[int, ...] = ()
    coordinate: tuple[int, ...] | None = None  # Of the rank, in the mesh.


def unpack(nodes: list[Node], content: Content) -> object:
    """Raises ValueError."""
    try:
        return _next_value(iter(nodes), content, 0)
    except (LookupError, TypeError, OverflowError, StopIteration) as error:
        raise ValueError(f"its value is malformed: {error!r}") from None


def _next_value(nodes: Iterator[Node], content: Content, depth: int) -> object:
    node = next(nodes)
    if depth > MAX_FETCHED_DEPTH + 1:
        raise ValueError("its value is nested too deep")
    if node["kind"] == "plain":
        return node["value"]
    if node["kind"] == "complex":
        return complex(str(node["value"]))
    if node["kind"] in ("list", "tuple", "dict"):
        items = [_next_value(nodes, content, depth + 1) for _ in range(node["count"])]
        return _as_dict(items) if node["kind"] == "dict" else tuple(items) if node["kind"] == "tuple" else items
    own = content[node["offset"] : node["offset"] + node["size"]]
    if node["kind"] == "array":
        return _as_array(node, own)
    return own.tobytes() if node["kind"] == "bytes" else own.tobytes().decode()


def _as_dict(items: list[object]) -> dict[object, object]:
    """A key that became an array or a list, as a parameter does in an optimizer's state, is replaced by its index."""
    own = set(filter(_is_hashable, items[::2]))
    stand_ins = (f"key {index}" if index in own else index for index in itertools.count())
    keys = [key if _is_hashable(key) else stand_in for key, stand_in in zip(items[::2], stand_ins, strict=False)]
    return dict(itertools.zip_longest(keys, items[1::2]))


def _is_hashable(key: object) -> bool:
    return all(map(_is_hashable, key)) if isinstance(key, tuple) else not isinstance(key, (np.ndarray, list, dict))


def _as_array(node: Node, own: Content) -> NDArray[np.generic]:
    if not node["dtype"].isalnum() or (dtype := np.dtype(node["dtype"])).kind not in NUMBER_KINDS:
        raise ValueError("an array is not of numbers")
    array = own.view(dtype).reshape(node["shape"])
    if not (sharding := node.get("sharding")):
        return array
    shard = array.view(Shard)
    shard.placements, shard.global_shape = tuple(sharding["placements"]), tuple(sharding["global_shape"])
    shard.mesh_shape = tuple(sharding["mesh_shape"])
    shard.coordinate = None if sharding["coordinate"] is None else tuple(sharding["coordinate"])
    return shard
