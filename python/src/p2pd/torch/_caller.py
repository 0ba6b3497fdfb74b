"""Who is calling, where PyTorch tells a backend in no other way. Only this file reads its callers' frames."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .._torch_internals import BACKWARD_FUNCTION, NO_DESCRIPTION, TIMEOUT_FUNCTION, GradBucket


def bucket_of_hook() -> GradBucket | None:
    """Return the bucket whose communication hook this thread is in. DDP demands that a hook calls it `bucket`."""
    for frame in _callers():
        code = frame.f_code
        if "bucket" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            bucket = frame.f_locals.get("bucket")
            if isinstance(bucket, GradBucket):
                return bucket
    return None


def is_reducer() -> bool:
    """Tell DDP's reducer, which autograd calls in C++, from Python that may attach callbacks to a future."""
    caller = next(_callers(), None)
    # On a GPU, autograd has threads of its own, with no Python below this package.
    return caller is None or caller.f_code.co_name == BACKWARD_FUNCTION


def is_setting_timeout() -> bool:
    return any(frame.f_code.co_name == TIMEOUT_FUNCTION for frame in _callers())


def backends_of_new_group() -> set[str]:
    """Return the backends of the group that PyTorch is making, or none if that cannot be told."""
    config = next(_callers()).f_locals.get("backend_config")
    return set(config.get_device_backend_map().values()) if config else set()


def device_of_new_group() -> Any:
    """Return the `device_id` of the group that PyTorch is making, or None."""
    return next(_callers()).f_locals.get("device_id")


def description_of_new_group() -> str:
    """Return the `group_desc` of the group that PyTorch is making, splitting or shrinking, or "" if it has none."""
    description = next(_callers()).f_locals.get("group_desc")
    return description if isinstance(description, str) and description != NO_DESCRIPTION else ""


def backend_that_outsiders_split() -> Any:
    """Return the backend that the ranks left out of the new group ask to split, or None if they ask none."""
    frames = _callers()
    maker, new_group = next(frames).f_locals, next(frames).f_locals
    # With local synchronization, those ranks return before they come to that.
    all_ranks_call = not new_group.get("use_local_synchronization", True)
    has_outsiders = maker.get("group_size") != new_group.get("global_world_size")
    return maker.get("split_from") if all_ranks_call and has_outsiders else None


def group_being_shrunk() -> Any:
    """Return the group that `shrink_group` was given, or None if the backend was called directly."""
    return next(_callers()).f_locals.get("target_group_info", {}).get("process_group")


def shrunk_group() -> tuple[Any, list[int]] | None:
    """Return the group that `shrink_group` is making, and the very list from which it will take its global ranks."""
    maker = next(_callers()).f_locals
    return (maker["new_pg"], maker["remaining_ranks"]) if "remaining_ranks" in maker else None


def _callers() -> Iterator[FrameType]:
    """Yield the frames outside this package and the hook of `p2pd run`, from the innermost."""
    frame = inspect.currentframe()
    while frame:
        is_ours = frame.f_globals.get("__package__") == __package__ or frame.f_code.co_filename.endswith("_p2pd_run.py")
        if not is_ours:
            yield frame
        frame = frame.f_back
