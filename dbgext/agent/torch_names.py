"""Every private name of torch that the agent uses, by the feature that needs it. Nothing here imports torch."""

import functools
import inspect
import sys
from dataclasses import dataclass, field
from typing import Any

from dbgext.agent.notices import warn_once
from dbgext.protocol.errors import DbgextError

_C10D = "torch.distributed.distributed_c10d"
_PROFILER = "torch.autograd.profiler"


@dataclass
class Name:
    module: str
    paths: tuple[str, ...]  # Its spellings in different releases, the preferred one first.
    parameters: tuple[str, ...] = ()  # Those that are read by name.

    def find(self) -> tuple[Any, str] | None:
        """Its owner, and the attribute."""
        for path in self.paths:
            *steps, leaf = path.split(".")
            owner = functools.reduce(
                lambda found, step: getattr(found, step, None), steps, sys.modules.get(self.module)
            )
            if owner is not None and hasattr(owner, leaf) and self._fits(getattr(owner, leaf)):
                return owner, leaf
        return None

    def _fits(self, function: Any) -> bool:
        return not self.parameters or set(self.parameters) <= inspect.signature(function).parameters.keys()

    def locate(self) -> tuple[Any, str]:
        if found := self.find():
            return found
        raise DbgextError(f"its torch lacks {self}")

    def get(self) -> Any:
        return getattr(*self.locate())

    def set(self, value: object) -> None:
        setattr(*self.locate(), value)

    def of(self, instance: object) -> Any:
        """The member of a class, on one of its instances."""
        return getattr(instance, self.locate()[1])

    def __str__(self) -> str:
        return f"{self.module}.{self.paths[0]}"


@dataclass
class Feature:
    title: str
    names: list[Name] = field(default_factory=list)

    def needs(self, module: str, *paths: str, parameters: tuple[str, ...] = ()) -> Name:
        self.names.append(Name(module, paths, parameters))
        return self.names[-1]

    def problem(self) -> str | None:
        if missing := next((name for name in self.names if not name.find()), None):
            version = getattr(sys.modules.get("torch"), "__version__", "")
            return f"torch {version} lacks {missing}, which turns off {self.title}. Try another torch or dbgext"
        return None

    def require(self) -> None:
        """For what a client asks: it is told why not."""
        if problem := self.problem():
            raise DbgextError(problem)

    def is_on_or_warn(self) -> bool:
        """For a hook, which no client asks for: the job's log is told."""
        if problem := self.problem():
            warn_once(f"{problem}.")
        return not problem


def _bound(*paths: str) -> tuple[str, ...]:
    return "torch", *(f"_C._distributed_c10d.{path}" for path in paths)


COLLECTIVES = Feature("collectives and the wait graph")
GROUP_NAMES = COLLECTIVES.needs(_C10D, "_world.pg_names")
GROUP_RANKS = COLLECTIVES.needs(_C10D, "_world.pg_group_ranks")
GROUP_BACKENDS = COLLECTIVES.needs(_C10D, "_world.pg_map")
SEQUENCE_NUMBER = COLLECTIVES.needs(*_bound("Backend._get_sequence_number_for_group"))
DEVICE_TYPES = COLLECTIVES.needs(*_bound("ProcessGroup._device_types"))
GET_BACKEND = COLLECTIVES.needs(*_bound("ProcessGroup._get_backend"))
DUMP = COLLECTIVES.needs(*_bound("_dump_fr_trace"))
# Each device library has a recorder of its own, in the builds that have the library.
DEVICE_DUMPS = {library: Name("torch", _bound(f"_dump_{library}_trace")[1:]) for library in ("nccl", "xccl")}
DEVICE_DUMPS_AS_JSON = {library: Name("torch", (f"{name.paths[0]}_json",)) for library, name in DEVICE_DUMPS.items()}
# From 2.15, a hook records the backends that are not in this set, each into a recorder that is asked for by name.
SELF_RECORDING = Name(_C10D, ("_FR_SELF_RECORDING_BACKENDS",))
NEVER_INLINED = "_torchdynamo_disable"  # An attribute of functions that dynamo reads.
LAZY_COMPILER = "_inductor"  # An attribute of torch that a dump probes.

CREATIONS = Feature("watching init_process_group and new_group")
CREATE_GROUP = CREATIONS.needs(
    _C10D,
    "_new_process_group_helper",
    parameters=("group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name"),
)

# Without it, the helpers of a rank that make a group of their own are taken for another job.
SET_DEFAULT_GROUP = Name(_C10D, ("_update_default_pg",), ("pg",))

TRANSFERS = Feature("watching sends, receives, roots and splits")
SET_STRATEGY = TRANSFERS.needs("torch", "_C._dynamo.eval_frame.set_code_exec_strategy")
STRATEGY = TRANSFERS.needs("torch", "_C._dynamo.eval_frame._FrameExecStrategy")
SKIP_FRAME = TRANSFERS.needs("torch", "_C._dynamo.eval_frame._FrameAction.SKIP")
KEEP_FRAME = TRANSFERS.needs("torch", "_C._dynamo.eval_frame._FrameAction.DEFAULT")
WORK = TRANSFERS.needs(*_bound("Work"))

BACKWARD_CALLS = Feature("watching backward")
BEGIN_BACKWARD = BACKWARD_CALLS.needs("torch.autograd", "_tensor_or_tensors_to_tuple")
GRAPH_TASK = BACKWARD_CALLS.needs("torch", "_C._current_graph_task_id")

STEPS = Feature("the steps in `history`")
BEFORE_STEP = STEPS.needs("torch.optim.optimizer", "register_optimizer_step_pre_hook")
AFTER_STEP = STEPS.needs("torch.optim.optimizer", "register_optimizer_step_post_hook")
IS_TRACED = STEPS.needs("torch", "compiler.is_dynamo_compiling")
# Every scaler calls these. Without them, the steps that it skips are not counted.
SCALER_HELPERS = [
    Name("torch.amp.grad_scaler", (f"GradScaler.{method}",))
    for method in ("_lazy_init_scale_growth_tracker", "_check_scale_growth_tracker")
]

NUMERICS = Feature("--numerics")
DDP_FORWARD = NUMERICS.needs("torch.nn.parallel.distributed", "DistributedDataParallel._pre_forward")
NORM_OF_EACH = NUMERICS.needs("torch", "_foreach_norm")
RUN_BACKWARD = NUMERICS.needs("torch.autograd", "_engine_run_backward")
# Without them, the inputs of a sharded model are not seen.
FSDP_FORWARDS = [
    Name("torch.distributed.fsdp._fully_shard._fsdp_state", ("FSDPState._root_pre_forward",)),
    Name("torch.distributed.fsdp.fully_sharded_data_parallel", ("_root_pre_forward",)),
]
COMPILED_AUTOGRAD = [
    Name("torch._dynamo.compiled_autograd", ("compiled_autograd_enabled",)),
    Name("torch._dynamo.config", ("compiled_autograd",)),
]
# Attributes of modules, wrappers and the like. Without one, a weight lacks its name or its replicas.
SUBMODULES, DDP_HOOKS, DDP_JOIN, FLAT_FSDP_REPLICAS = "_modules", "_comm_hooks", "_join_config", "_inter_node_pg"
FSDP_STATE, FSDP_GROUPS, FSDP_GROUP = "_get_fsdp_state", "_fsdp_param_groups", "_fsdp_param_group"
FSDP_NAME, FSDP_FORMS, ROOT_MESH = "_param_fqn", ("sharded_param", "_unsharded_param"), "_root_mesh"
SCALE, NODE_NUMBER, UNSERIALISABLE = "_scale", "_sequence_nr", "__torch_unserializable__"

# In 2.14 nothing records nccl2 unless this is attached to its group.
ATTACH_RECORDER = Name("torch", _bound("FlightRecorderHook.attach")[1:])

TIMEOUTS = Feature("extending timeouts for a console")
TIMEOUT = TIMEOUTS.needs(*_bound("Backend.Options._timeout"))
DUMP_AS_JSON = TIMEOUTS.needs(*_bound("_dump_fr_trace_json"))
TIMEOUTS.names += [DEVICE_TYPES, GET_BACKEND]

BREAKPOINTS = Feature("consoles at torch.distributed.breakpoint")
MAKE_PDB = BREAKPOINTS.needs("torch.distributed", "_make_distributed_pdb", "_DistributedPdb")

SPAWN = Feature("exceptions and post-mortem under mp.spawn")
RUN_WORKER = SPAWN.needs("torch.multiprocessing.spawn", "_wrap")

PROFILE = Feature("profile")
PREPARE_TRACE = PROFILE.needs(_PROFILER, "profile._prepare_trace")
IS_PROFILING = PROFILE.needs(_PROFILER, "_is_profiler_enabled")
ON_PROFILER_STOP = PROFILE.needs(_PROFILER, "_run_on_profiler_stop")
IS_THREAD_PROFILED = PROFILE.needs("torch", "_C._autograd._profiler_enabled")
ENABLE_RECORDING = PROFILE.needs("torch", "_C._autograd._enable_record_function")
NO_TORCH_FUNCTION = PROFILE.needs("torch", "_C.DisableTorchFunction")
NO_TORCH_DISPATCH = PROFILE.needs("torch", "_C._DisableTorchDispatch")
END_SCOPE = PROFILE.needs("torch", "ops.profiler._record_function_exit._RecordFunction")
PROFILE.names += [GRAPH_TASK, DUMP_AS_JSON]
NUMERICS.names += [NO_TORCH_FUNCTION, NO_TORCH_DISPATCH, GRAPH_TASK]

COUNTERS = Feature("counters")
HANDLER_NAMES = COUNTERS.needs(*_bound("_get_handler_names"))
GET_HANDLER = COUNTERS.needs(*_bound("_get_handler"))
REQUEST = COUNTERS.needs(*_bound("_Request"))
RESPONSE = COUNTERS.needs(*_bound("_Response"))

READBACK = Feature("fetching from a GPU")
STORAGE_AT = READBACK.needs("torch", "_C._construct_storage_from_data_pointer")

LOCAL_SHARD = "_local_tensor"  # Of a DTensor. Without it, `eval` shows only the shape.
