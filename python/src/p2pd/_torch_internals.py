"""Every private name of PyTorch's that the package uses. Importing this imports PyTorch.

A new release may change any of them without notice, so this is the file to check against it.
Those in the keys of a state_dict are in `_torch_keys.py`.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)

# ---- Modes, autograd and the compiler ----

count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
count_function_modes: Callable[[], int] = torch._C._len_torch_function_stack

BACKWARD_FUNCTION = "_engine_run_backward"
"""The name of the Python function that calls autograd's engine."""


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def version_of(tensor: torch.Tensor) -> int:
    return int(tensor._version)


def never_compile(code: CodeType) -> None:
    """Keep torch.compile from a function, and from all that it calls."""
    skip: Any = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


# ---- The profiler ----

is_thread_profiled: Callable[[], bool] = torch._C._autograd._profiler_enabled


def is_any_thread_profiled() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def call_before_profilers_stop(callback: Callable[[], None]) -> None:
    """PyTorch has no hook for this, so the function that frees a profiler's records is wrapped."""
    module: Any = torch.autograd.profiler
    stop = module._disable_profiler

    def call_and_stop() -> Any:
        callback()
        return stop()

    module._disable_profiler = call_and_stop


def record_until(name: str, end: "torch.futures.Future[None]") -> None:
    """Begin a span that ends with the future, on whichever thread completes that."""
    with torch.profiler.record_function(name) as span:
        span._call_end_callbacks_on_future(end)


# ---- Sparse tensors ----


def indices_and_values_of(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The public methods refuse a tensor that may list a row twice, as an embedding's gradient does."""
    return tensor._indices(), tensor._values()


# ---- DTensors ----


def chunks_of(tensor: Any) -> Any:
    """Return the offsets and sizes of this rank's shards."""
    return tensor.__create_chunk_list__()


def split_by(placement: Any, tensor: torch.Tensor, count: int) -> Any:
    return placement._split_tensor(tensor, count, with_padding=False)[0]


def split_factor_of(placement: Any) -> int | None:
    """Only a placement of the private class _StridedShard has one."""
    return getattr(placement, "split_factor", None)


# ---- Process groups ----

Backend = _distributed_c10d.Backend
AllgatherOptions = _distributed_c10d.AllgatherOptions
ErrorType = _distributed_c10d.ErrorType
# torch.distributed has these too, but not in a way that type checkers accept.
GradBucket = _distributed_c10d.GradBucket
PrefixStore = _distributed_c10d.PrefixStore
TCPStore = _distributed_c10d.TCPStore
Store = _distributed_c10d.Store

# Whether a compiled graph may wait for a collective that was called outside it. The group in C++ then registers those.
graphs_await_collectives: Callable[[], bool] = _distributed_c10d._allow_inflight_collective_as_graph_input

# What PyTorch calls on a group, a backend or a handle, and the name that this package gives each.
_CALLED = {
    "_allgather_base": "all_gather_single",
    "_device_types": "device_types",
    "_end_coalescing": "end_coalescing",
    "_get_backend": "backend_for",
    "_get_sequence_number_for_group": "sequence_number",
    "_has_hooks": "has_hooks",
    "_reduce_scatter_base": "reduce_scatter_single",
    "_set_default_timeout": "set_timeout",
    "_set_group_uid": "on_group_named",
    "_set_sequence_number_for_group": "agree_on_sequence_number",
    "_source_rank": "source_rank",
    "_start_coalescing": "start_coalescing",
}

NO_DESCRIPTION = "undefined"
"""The `group_desc` of a group that was given none."""

TIMEOUT_FUNCTION = "_set_pg_timeout"
"""The name of the function that changes a group's timeout before PyTorch 2.14."""


def with_private_names(owner: Class) -> Class:
    """Give a class's own methods the private names too by which PyTorch calls them."""
    for private, public in _CALLED.items():
        if public in vars(owner):
            setattr(owner, private, vars(owner)[public])
    return owner


def register_backend(group: dist.ProcessGroup, backend: Any, devices: list[str]) -> None:
    kind = group.BackendType.CUSTOM
    group._set_default_backend(kind)
    for device in devices:
        group._register_backend(torch.device(device), kind, backend)


def keep_flight_recorder_from(backend: str) -> None:
    """PyTorch 2.15 attaches its recorder to a group's C++ backends, unless it takes them to record themselves."""
    recording: set[str] = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    recording.add(backend)


def timeout_in(backend_options: Any) -> float:
    return float(backend_options._timeout.total_seconds())


def default_store() -> Store:
    return dist.distributed_c10d._get_default_store()


def store_of(group: dist.ProcessGroup) -> Store:
    return dist.distributed_c10d._world.pg_map[group][1]


def any_store_of(group: dist.ProcessGroup) -> Store:
    """Unlike `store_of`, this also takes a group that torch.distributed did not make."""
    return store_of(group) if group in dist.distributed_c10d._world.pg_map else group.get_group_store()


def cpu_backend_of(group: dist.ProcessGroup) -> Any:
    """Return None if it has none, as with NCCL."""
    try:
        return group._get_backend(torch.device("cpu"))
    except RuntimeError:
        return None


def replace_store_of(group: dist.ProcessGroup, store: Store) -> None:
    groups = dist.distributed_c10d._world.pg_map
    groups[group] = (groups[group][0], store)


def rename_backend_of(group: dist.ProcessGroup, backend: str, config: str) -> None:
    """Set what `get_backend` and `get_backend_config` say of a group."""
    world = dist.distributed_c10d._world
    world.pg_map[group] = (backend, world.pg_map[group][1])
    world.pg_backend_config[group] = config


def answer_to_name(group: Any, backend: str) -> None:
    """Set the name that a group's methods give, in Python only. Told "gloo", DDP's C++ would read Gloo's fields."""
    group.name = group._get_backend_name = lambda: backend


def root_of(store: Store) -> Any:
    """Return the store that all of a job's groups share, under no group's prefix."""
    return getattr(store, "_underlying_non_prefix_store", store)
