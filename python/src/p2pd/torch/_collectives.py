"""torch.distributed's collectives, as calls of the daemon's."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._call import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    Call,
)
from .._errors import InvalidError
from .._payload import Concatenation
from ._buckets import share_if_bucket
from ._member import Member, bare, only
from ._work import Work

_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}
_OP_NAMES = {int(getattr(dist.ReduceOp, name)): ours for name, ours in _OPS.items()}
_PREMUL_SUM = int(dist.ReduceOp.PREMUL_SUM)  # type: ignore[call-overload]


def _joined(tensors: Sequence[Tensor]) -> Concatenation:
    return Concatenation(map(bare, tensors))


class Collectives(Member):
    """The names and arguments are those of c10d's Backend."""

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        tensor = only(tensors)
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, opts)
        share_if_bucket(tensor)
        data = bare(tensor)
        return self._launch([self._reduction(ALL_REDUCE, data, data, opts).whole()], tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work | None:
        by_dtype: dict[torch.dtype, Concatenation] = {}
        for tensor in tensors:
            by_dtype.setdefault(tensor.dtype, Concatenation()).append(bare(tensor))
        calls = [self._reduction(ALL_REDUCE, each, each, opts).whole() for each in by_dtype.values()]
        return self._launch(calls, tensors, opts)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work | None:
        """Gather every rank's entries and add them. The sizes come first, so it has ended when it returns."""
        if opts.reduceOp != dist.ReduceOp.SUM:
            raise InvalidError("sparse tensors can only be summed")
        tensor, group, timeout = only(tensors), self._group, self._timeout_of(opts)
        self._drain()
        with torch.no_grad():
            mine = tensor.coalesce()
            shape = torch.tensor([mine.indices().size(1), hash((mine.sparse_dim(), *mine.shape))], device="cpu")
            counts, shapes = group.all_gather(shape.new_empty(group.size, 2), shape, timeout=timeout).T.tolist()
            if len(set(shapes)) > 1:
                raise InvalidError(f"the ranks' sparse tensors differ in shape: this one's is {list(mine.shape)}")
            gathered = []
            for part in (mine.indices().T, mine.values()):
                row, out = math.prod(part.shape[1:]), part.new_empty(sum(counts), *part.shape[1:])
                gathered.append(group.all_gather(out, part, counts=[n * row for n in counts], timeout=timeout))
            total = torch.sparse_coo_tensor(gathered[0].T, gathered[1], mine.shape, check_invariants=True)
            tensor.copy_(total.coalesce())
        return self._launch([], tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        data = bare(only(tensors))
        return self._launch([self._reduction(REDUCE, data, data, opts, opts.rootRank).whole()], tensors, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        blocks = only(inputs)
        call = self._reduction(REDUCE_SCATTER, bare(only(outputs)), _joined(blocks), opts)
        return self._launch([call.blocked(self._counts(blocks))], outputs, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        pairs = zip(map(bare, outputs), map(bare, inputs), strict=True)
        calls = [self._reduction(REDUCE_SCATTER, out, tensor, opts).blocked(None) for out, tensor in pairs]
        return self._launch(calls, outputs, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        data = bare(only(tensors))
        return self._launch([self._group._call(BROADCAST, data, data, opts.rootRank).whole()], tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        blocks = only(outputs)
        return self._launch([self._all_gather(blocks, only(inputs))], blocks, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise InvalidError(f"each rank's list of outputs needs {len(inputs)} tensors, one for each input")
        calls = [self._all_gather([of_rank[i] for of_rank in outputs], tensor) for i, tensor in enumerate(inputs)]
        return self._launch(calls, [tensor for of_rank in outputs for tensor in of_rank], opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        pairs = zip(map(bare, outputs), map(bare, inputs), strict=True)
        calls = [self._group._call(ALL_GATHER, out, tensor).blocked(None) for out, tensor in pairs]
        return self._launch(calls, outputs, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        blocks = self._at_root(outputs, opts)
        call = self._group._call(GATHER, _joined(blocks), bare(only(inputs)), opts.rootRank)
        return self._launch([call.blocked(self._counts(blocks) if blocks else None)], blocks, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        call = self._group._call(GATHER, bare(output), bare(tensor), opts.rootRank)
        return self._launch([call.blocked(None)], [output], opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        blocks = self._at_root(inputs, opts)
        call = self._group._call(SCATTER, bare(only(outputs)), _joined(blocks), opts.rootRank)
        return self._launch([call.blocked(self._counts(blocks) if blocks else None)], outputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        send_counts, recv_counts = self._counts(inputs), self._counts(outputs)
        call = self._group._call(ALL_TO_ALL, _joined(outputs), _joined(inputs))
        return self._launch([call.pairwise(send_counts, recv_counts)], outputs, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any
    ) -> Work | None:
        call = self._group._call(ALL_TO_ALL, bare(output), bare(tensor))
        call.pairwise(self._split(tensor, input_rows), self._split(output, output_rows))
        return self._launch([call], [output], opts)

    def barrier(self, opts: Any) -> Work | None:
        """Like Gloo's, it ends only after the collectives before it."""
        return self._launch([self._group._call(BARRIER, None, None)], [], opts, last=True)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier names all the ranks that are missing."""
        if isinstance(opts, timedelta):
            timeout, opts = opts, dist.BarrierOptions()
            opts.timeout = timeout
        if work := self.barrier(opts):
            work.wait()

    def _reduction(self, kind: int, out: Any, tensor: Any, opts: Any, root: int = 0) -> Call:
        op = opts.reduceOp
        number = int(op.op)
        if number == _PREMUL_SUM:
            self._drain()  # an earlier collective may still be writing the input
            factor = op.__getstate__()[1]
            tensor = Concatenation(each * factor for each in tensor) if isinstance(tensor, list) else tensor * factor
        return self._group._call(kind, out, tensor, root).reducing(_OP_NAMES.get(number))

    def _all_gather(self, blocks: list[Tensor], tensor: Tensor) -> Call:
        counts = self._counts(blocks)
        return self._group._call(ALL_GATHER, _joined(blocks), bare(tensor)).blocked(counts)

    def _at_root(self, lists: list[list[Tensor]], opts: Any) -> list[Tensor]:
        blocks: list[Tensor] = only(lists) if self._group.rank == opts.rootRank else []
        return blocks

    def _counts(self, blocks: Sequence[Tensor]) -> list[int]:
        if len(blocks) != self._group.size:
            raise InvalidError(f"the list needs a tensor for each of the {self._group.size} ranks, not {len(blocks)}")
        return [block.numel() for block in blocks]

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        ranks, length = self._group.size, len(tensor)
        if not rows and length % ranks:
            raise InvalidError(f"{length} rows do not divide among {ranks} ranks: give the split sizes")
        rows = rows or [length // ranks] * ranks
        if len(rows) != ranks or sum(rows) != length:
            raise InvalidError(f"the split sizes {rows} do not cut {length} rows for {ranks} ranks")
        return [n * math.prod(tensor.shape[1:]) for n in rows]
