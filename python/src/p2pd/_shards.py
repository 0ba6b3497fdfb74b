"""DTensors. Nothing here imports PyTorch: a value can only be one if its maker has."""

import sys
from collections.abc import Mapping
from typing import Any

from ._errors import InvalidError


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_first_copy(name: str, tensor: Any) -> bool:
    """Tell whether this rank is the first of those that hold its shard."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise InvalidError(f"{name!r} is a partial sum: redistribute it first")
    coordinate = tensor.device_mesh.get_coordinate()
    return coordinate is not None and not any(
        place and placement.is_replicate() for place, placement in zip(coordinate, tensor.placements, strict=True)
    )


def local(tensor: Any) -> Any:
    return tensor.detach().to_local()


def box(tensor: Any) -> tuple[int, ...]:
    """Return where this rank's shard starts, as distributed checkpoints find it."""
    chunks = tensor.__create_chunk_list__()
    if len(chunks) != 1 or tuple(chunks[0].sizes) != tuple(local(tensor).shape) or _has_gaps(tensor):
        raise InvalidError(
            f"a DTensor with placements {tensor.placements} has a shard that is not one box: redistribute it first"
        )
    return tuple(chunks[0].offsets)


def _has_gaps(tensor: Any) -> bool:
    """Split each strided dimension's indices as the tensor was: the chunk list gives one box even for several."""
    mesh, torch = tensor.device_mesh, sys.modules["torch"]
    strided = {placement.dim for placement in tensor.placements if hasattr(placement, "split_factor")}
    for dim in strided if local(tensor).numel() else ():
        held = torch.arange(tensor.shape[dim], device="cpu").view([1] * dim + [-1])
        for placement, count, place in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
            if getattr(placement, "dim", None) == dim:
                held = placement._split_tensor(held, count, with_padding=False)[0][place]
        if (held.diff() != 1).any():
            return True
    return False


def own_rank() -> int:
    return int(sys.modules["torch.distributed"].get_rank())


def holders(state: Mapping[str, Any]) -> list[int]:
    """Return the ranks that hold shards."""
    meshes = {value.device_mesh for value in state.values() if is_sharded(value)}
    ranks = sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})
    if ranks and own_rank() not in ranks:
        raise InvalidError(f"rank {own_rank()} is in none of the DTensors' meshes, so it has nothing to publish")
    return ranks
