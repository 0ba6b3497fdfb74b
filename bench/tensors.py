"""What the ranks send. A random tile is repeated, since drawing a gibibyte takes longer than sending it."""

import functools

import torch

# In elements. It is longer than any block that the codec sees, and prime, so that a misplaced chunk shows.
_TILE = 1_048_573


@functools.cache
def _draw(low: int, high: int, seed: int) -> torch.Tensor:
    return torch.randint(low, high, (_TILE,), dtype=torch.int32, generator=torch.Generator().manual_seed(seed))


def _tiled(tile: torch.Tensor, size: int) -> torch.Tensor:
    count = size // tile.itemsize
    return torch.cat([tile] * (count // _TILE) + [tile[: count % _TILE]])


def random_bits(size: int, seed: int) -> torch.Tensor:
    return _tiled(_draw(-(2**31), 2**31, seed), size)


@functools.cache
def addends(*ranks: int) -> torch.Tensor:
    """Return a tile of the sum of these ranks' float32 values, exact for up to 4. The exponents defeat compression."""
    mantissas = torch.stack([_draw(-(2**22), 2**22, 1 + rank) for rank in ranks]).sum(0)
    return torch.ldexp(mantissas.float(), _draw(-126, 103, 0))


@functools.cache
def wrapping_addends(*ranks: int) -> torch.Tensor:
    """Return a tile of the sum of these ranks' int32 values, of which every bit is random."""
    return torch.stack([_draw(-(2**31), 2**31, 1 + rank) for rank in ranks]).sum(0).int()


def fill(tensor: torch.Tensor, tile: torch.Tensor) -> None:
    for part in torch.split(tensor, _TILE):
        part.copy_(tile[: len(part)])


def repeats(tensor: torch.Tensor, tile: torch.Tensor) -> bool:
    return all(identical(part, tile[: len(part)]) for part in torch.split(tensor, _TILE))


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = (tensor.cpu().view(torch.int32) for tensor in (a, b))
    return bool((a.numpy() == b.numpy()).all())  # several times faster than torch.equal


def ways(tensor: torch.Tensor, most: int) -> tuple[torch.Tensor, ...]:
    """Cut a tensor for a Gloo with several connections. An operation uses one of them, so the caller must stripe."""
    return tensor.chunk(max(1, min(most, tensor.nbytes >> 17)))
