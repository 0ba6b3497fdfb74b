"""A sparse tensor as bytes, so that ranks can gather each other's entries and add them."""

import math
import zlib

import torch
from torch import Tensor

from .._errors import MismatchError


class Entries:
    """One rank's entries. `summary` is gathered first, and says how many each rank has."""

    def __init__(self, tensor: Tensor) -> None:
        self._own = own = tensor.detach().coalesce()
        layout = zlib.crc32(repr((own.dtype, own.sparse_dim(), own.shape)).encode())
        self.summary = torch.tensor([own.indices().size(1), layout], device="cpu")
        self._index_bytes = own.sparse_dim() * own.indices().itemsize
        self._value_shape = own.shape[own.sparse_dim() :]
        self.entry_bytes = self._index_bytes + math.prod(self._value_shape) * own.values().itemsize

    def counts(self, summaries: Tensor) -> list[int]:
        counts, layouts = summaries.T.tolist()
        if len(set(layouts)) > 1:
            own = f"{self._own.dtype} {list(self._own.shape)}"
            raise MismatchError(f"the ranks' sparse tensors differ in dtype or shape: this one's is {own}")
        return list(counts)

    def rows(self) -> Tensor:
        """Return a row of bytes for each entry: its index, and then its values."""
        count = int(self.summary[0])
        indices = _reinterpreted(self._own.indices().T, torch.uint8).view(count, self._index_bytes)
        values = _reinterpreted(self._own.values(), torch.uint8).view(count, self.entry_bytes - self._index_bytes)
        return torch.cat([indices, values], dim=1)

    def total(self, rows: Tensor) -> Tensor:
        own, count = self._own, len(rows)
        indices = _reinterpreted(rows[:, : self._index_bytes], torch.int64).view(count, own.sparse_dim())
        values = _reinterpreted(rows[:, self._index_bytes :], own.dtype).view(count, *self._value_shape)
        return torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=True).coalesce()


def _reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a flat copy of the tensor's bytes. A view as another dtype needs aligned memory and a stride of one."""
    flat = tensor.new_empty(tensor.numel())
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(dtype) if len(flat) else flat.to(dtype)
