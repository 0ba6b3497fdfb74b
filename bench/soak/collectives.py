"""A soak's job of collectives, several in flight at once."""

import random
from typing import Any

import numpy as np

import p2pd

from .payloads import MIB, Payloads, blank, copy_of, log_uniform

IN_FLIGHT, LARGEST_BLOCK = 3, 4 * MIB
KINDS = ("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter", "all_to_all")
# Elements are below 256, so sums over a few ranks are exact in all of these, in any order.
DTYPES = ("float32", "float16", "int32", "float64")


def _post(group: p2pd.Group, payloads: Payloads, dice: random.Random) -> tuple[str, p2pd.Future[Any], Any, Any]:
    """Return the kind, the future, the tensor with the result, and what that must hold, if anything."""
    kind, dtype, root = dice.choice(KINDS), np.dtype(dice.choice(DTYPES)), dice.randrange(group.size)
    block = max(1, int(log_uniform(dice, 1, LARGEST_BLOCK)) // dtype.itemsize)
    inputs = [payloads.draw(dice, block * group.size) for _ in range(group.size)]
    shared = [dice.random() < 0.5 for _ in range(group.size)][group.rank]
    own, is_root = slice(block * group.rank, block * (group.rank + 1)), group.rank == root
    tensor = copy_of(inputs[group.rank].astype(dtype), shared)
    out = blank(block if kind.endswith("scatter") else len(tensor), dtype, shared)

    def total() -> Any:
        return np.sum(inputs, axis=0, dtype=np.uint16)

    def firsts() -> Any:
        return np.concatenate([each[:block] for each in inputs])

    match kind:
        case "all_reduce":
            return kind, group.iall_reduce(tensor), tensor, total()
        case "reduce":
            return kind, group.ireduce(tensor, root), tensor, total() if is_root else None
        case "reduce_scatter":
            return kind, group.ireduce_scatter(out, tensor), out, total()[own]
        case "broadcast":
            return kind, group.ibroadcast(tensor, root), tensor, inputs[root]
        case "all_gather":
            return kind, group.iall_gather(out, tensor[:block]), out, firsts()
        case "gather":
            return kind, group.igather(out, tensor[:block], root), out, firsts() if is_root else None
        case "scatter":
            return kind, group.iscatter(out, tensor, root), out, inputs[root][own]
        case _:
            return kind, group.iall_to_all(out, tensor), out, np.concatenate([each[own] for each in inputs])


def step(group: p2pd.Group, payloads: Payloads, dice: random.Random) -> None:
    group.barrier()
    for kind, future, got, wanted in [_post(group, payloads, dice) for _ in range(dice.randint(1, IN_FLIGHT))]:
        future.wait()
        if wanted is not None:
            payloads.verify(kind, got, wanted.astype(got.dtype))
