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
    """Return where this rank's shard starts."""
    chunks, shape = tensor.__create_chunk_list__(), tuple(local(tensor).shape)
    starts, whole = list(chunks[0].offsets), len(chunks) == 1 and tuple(chunks[0].sizes) == shape
    # For a strided shard the chunk list gives one box even if there are several, and misplaces an uneven one.
    strided = {placement.dim for placement in tensor.placements if hasattr(placement, "split_factor")}
    for dim in strided if all(shape) else ():
        held = _indices(tensor, dim)
        starts[dim] = held[0] if held else 0
        whole = whole and held == list(range(starts[dim], starts[dim] + shape[dim]))
    if not whole:
        raise InvalidError(
            f"a DTensor with placements {tensor.placements} has a shard that is not one box: redistribute it first"
        )
    return tuple(starts)


def _indices(tensor: Any, dim: int) -> list[int]:
    """Return those of a dimension that this rank holds, by splitting them as the tensor was."""
    mesh = tensor.device_mesh
    held = sys.modules["torch"].arange(tensor.shape[dim], device="cpu").view([1] * dim + [-1])
    for placement, count, place in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if getattr(placement, "dim", None) == dim:
            held = placement._split_tensor(held, count, with_padding=False)[0][place]
    return list(held.flatten().tolist())


def own_rank() -> int:
    return int(sys.modules["torch.distributed"].get_rank())


def holders(state: Mapping[str, Any]) -> list[int]:
    """Return the ranks that hold shards."""
    meshes = {value.device_mesh for value in state.values() if is_sharded(value)}
    ranks = sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})
    if ranks and own_rank() not in ranks:
        raise InvalidError(f"rank {own_rank()} is in none of the DTensors' meshes, so it has nothing to publish")
    return ranks
