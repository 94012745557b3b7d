"""The job's models: what their weights are called, and which ranks should hold the same. Nothing here imports torch."""

import functools
import gc
import itertools
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from dbgext.agent import rank, torch_api
from dbgext.agent import torch_names as names
from dbgext.agent.atomic import call, undisturbed
from dbgext.agent.torch_types import Index, Module, Tensor
from dbgext.protocol.ranksets import pack_members

_DATA_PARALLEL_DIM = re.compile(r"^(dp|ddp|data|repl)", re.IGNORECASE)
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks", "mixed_precision_hooks")


class Weight(NamedTuple):
    name: str
    tensor: Tensor
    replicas: str | None  # Packed ranks. None where nothing declares any.
    wrapper: Module | None  # The DistributedDataParallel that keeps them equal.


_noted: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def note(model: Module) -> None:
    """After `gc.freeze`, no search finds it."""
    _noted[id(model)] = model


def find() -> list[Module]:
    """The modules that are part of no other, the distributed and the large ones first."""
    modules = list({id(module): module for module in (*_all_modules(), *_noted.values())}.values())
    inner = {id(child) for module in modules if names.SUBMODULES in vars(module) for child in module.children()}
    roots = [module for module in modules if id(module) not in inner and names.SUBMODULES in vars(module)]
    return sorted(roots, key=_precedence)


def _precedence(root: Module) -> tuple[bool, int, str]:
    modules = list(root.modules())
    return not any(map(is_ddp, modules)), -len(modules), type(root).__name__


def _all_modules() -> list[Module]:
    """In one go: a thread that is building a tuple fails if anyone else holds that."""
    kinds = [sys.modules["torch.nn"].Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    everything: list[object] = []
    found: list[object] = []
    is_module = map(set(kinds).__contains__, map(type, everything))
    undisturbed(
        functools.partial(everything.extend, itertools.chain.from_iterable(map(call, [gc.get_objects]))),
        functools.partial(found.extend, itertools.compress(everything, is_module)),
        everything.clear,
    )
    return cast(list[Module], found)


def _is_a(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_ddp(module: object) -> bool:
    return _is_a(module, "torch.nn.parallel", "DistributedDataParallel")


def _is_flat_fsdp(module: object) -> bool:
    return _is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def weights_in(roots: Iterable[Module]) -> dict[int, Weight]:
    """By the id of each parameter. While FSDP2 computes, a weight is another parameter, which is listed too."""
    found: dict[int, Weight] = {}
    for root in roots:
        declared = {id(weight): (ranks, owner) for owner in root.modules() for weight, ranks in _declared_by(owner)}
        for name, tensor in root.named_parameters():
            replicas, owner = declared.get(id(tensor), (None, None))
            wrapper = owner if is_ddp(owner) else None
            known = found.setdefault(id(tensor), Weight(name, tensor, replicas or shard_holders(tensor), wrapper))
            if _is_a(getattr(known.wrapper, "module", None), "torch.nn", "ParameterList"):  # As `replicate` makes.
                found[id(tensor)] = Weight(name, tensor, known.replicas, known.wrapper)
        for each in itertools.chain.from_iterable(map(_sharded_by, root.modules())):
            for form in names.FSDP_FORMS:
                if (stand_in := getattr(each, form, None)) is not None:
                    name = getattr(each, names.FSDP_NAME, None) or ""
                    found.setdefault(id(stand_in), Weight(name, stand_in, shard_holders(stand_in), None))
    return found


def _declared_by(module: Module) -> Iterator[tuple[Tensor, str]]:
    if is_ddp(module):
        ignored, replicas = vars(module).get("parameters_to_ignore", ()), _members(vars(module)["process_group"])
        inner = cast(Module, getattr(module, "module"))  # noqa: B009  No other module has it.
        yield from ((tensor, replicas) for name, tensor in inner.named_parameters() if name not in ignored)
    elif _is_flat_fsdp(module):
        group = vars(module).get(names.FLAT_FSDP_REPLICAS)
        if str(vars(module).get("sharding_strategy")).endswith("NO_SHARD"):
            group = vars(module)["process_group"]
        replicas = _members(group) if group else pack_members([rank.current.process.rank] if rank.current else [])
        yield from ((tensor, replicas) for tensor in module.parameters())


def _fsdp_groups(module: Module) -> list[object]:
    if not _is_a(module, "torch.distributed.fsdp", "FSDPModule"):
        return []
    state = getattr(module, names.FSDP_STATE)()
    return list(getattr(state, names.FSDP_GROUPS, None) or filter(None, [getattr(state, names.FSDP_GROUP, None)]))


def _sharded_by(module: Module) -> list[object]:
    return [each for group in _fsdp_groups(module) for each in getattr(group, "fsdp_params", ())]


def data_groups(roots: Iterable[Module]) -> list[str]:
    """The groups that average their gradients, so that each member should get other data."""
    groups: list[object] = []
    for module in (module for root in roots for module in root.modules()):
        if is_ddp(module) or _is_flat_fsdp(module):
            groups += [vars(module).get("process_group"), vars(module).get(names.FLAT_FSDP_REPLICAS)]
        for layout in (getattr(group, "mesh_info", None) for group in _fsdp_groups(module)):
            groups += [getattr(layout, kind, None) for kind in ("shard_process_group", "replicate_process_group")]
    return sorted({_members(group) for group in {id(group): group for group in groups if group}.values()})


def _members(group: object) -> str:
    return pack_members(sorted(torch_api.members(group)))


def keeps_replicas_equal(wrapper: Module) -> bool:
    """Not with a communication hook that is not one of torch's averaging ones."""
    hooks = [hook for hook, _ in vars(wrapper).get(names.DDP_HOOKS, ())]
    return all(str(getattr(hook, "__module__", "")).endswith(_AVERAGING_HOOKS) for hook in hooks)


def has_uneven_inputs(wrapper: Module) -> bool:
    """Under `Join`, a rank that has run out of data falls behind."""
    return bool(getattr(vars(wrapper).get(names.DDP_JOIN), "enable", False))


def shard_holders(tensor: Tensor, with_outer_dims: bool = False) -> str | None:
    """The ranks that hold the same part of a DTensor as this one. None for any other tensor.

    `with_outer_dims` adds the data-parallel dimensions of the mesh from which the tensor's own was sliced.
    """
    if not _is_a(tensor, "torch.distributed.tensor", "DTensor"):
        return None
    mesh, placements = getattr(tensor, "device_mesh"), getattr(tensor, "placements")  # noqa: B009
    is_replicated = [placement.is_replicate() for placement in placements]
    whole = getattr(mesh, names.ROOT_MESH, None) if with_outer_dims else None
    if whole and set(mesh.mesh_dim_names or [""]) <= set(whole.mesh_dim_names or []):
        own = dict(zip(mesh.mesh_dim_names, is_replicated, strict=True))
        mesh, is_replicated = whole, [own.get(dim, bool(_DATA_PARALLEL_DIM.match(dim))) for dim in whole.mesh_dim_names]
    if (coordinate := mesh.get_coordinate()) is None:
        return ""
    index: Index = tuple(
        slice(None) if whole_dim else at for whole_dim, at in zip(is_replicated, coordinate, strict=True)
    )
    return pack_members(sorted(mesh.mesh[index].reshape(-1).tolist()))


def is_sharded(tensor: Tensor) -> bool:
    return any(placement.is_shard() for placement in getattr(tensor, "placements", ()))
