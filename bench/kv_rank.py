"""A worker or a server of a key-value store. p2pd and MXNet take the same steps on the same NumPy data.

MXNet's workers run this file in an environment of their own, which has neither p2pd nor PyTorch.
"""

import argparse
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import rounds

WORKERS = SERVERS = 2
BARRIER_KEY = 9999
# Halving is exact, so the result of a timed round can be compared bit for bit.
TIMED_RATE = 0.5

TRAINING_ROUNDS = 10
TRAINING_OPTIONS: dict[str, Any] = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
# Both stores spread the large ones over their servers.
DENSE_SHAPES = {0: (1500, 1000), 1: (33, 7)}
TABLE_KEY, TABLE_SHAPE, ROWS_PUSHED = 2, (50_000, 32), 2000


class P2pd:
    def __init__(self, args: argparse.Namespace) -> None:
        import p2pd  # noqa: PLC0415

        self._kv = p2pd.connect().kvstore(args.group, args.rank, workers=WORKERS, servers=SERVERS)

    def own(self, array: Any) -> Any:
        return array.copy()

    def numpy(self, tensor: Any) -> Any:
        return tensor

    def init(self, keys: Sequence[int], values: Sequence[Any]) -> None:
        self._kv.init(keys, values)

    def pushpull(self, keys: Sequence[int], values: Sequence[Any]) -> None:
        self._kv.pushpull(keys, values)

    def init_table(self, key: int, table: Any) -> None:
        self._kv.init(key, table)

    def push_rows(self, key: int, rows: Any, values: Any) -> None:
        self._kv.push(key, values, rows=rows)

    def pull_rows(self, key: int, rows: Any) -> Any:
        return self._kv.pull(key, rows=rows)


class Mxnet:
    def __init__(self, args: argparse.Namespace) -> None:
        import mxnet  # type: ignore[import-not-found]  # noqa: PLC0415

        self._nd = mxnet.nd
        self._kv = mxnet.kv.create(args.store)
        if args.work == "train":
            rate, momentum, decay = TRAINING_OPTIONS.values()
            self._kv.set_optimizer(mxnet.optimizer.SGD(learning_rate=rate, momentum=momentum, wd=decay))
        elif args.work == "sgd":
            self._kv.set_optimizer(mxnet.optimizer.SGD(learning_rate=TIMED_RATE))

    def own(self, array: Any) -> Any:
        tensor = self._nd.array(array)
        tensor.wait_to_read()
        return tensor

    def numpy(self, tensor: Any) -> Any:
        return tensor.asnumpy()

    def init(self, keys: Sequence[int], values: Sequence[Any]) -> None:
        self._kv.init(keys, values)

    def pushpull(self, keys: Sequence[int], values: Sequence[Any]) -> None:
        self._kv.pushpull(keys, values)
        self._nd.waitall()

    def init_table(self, key: int, table: Any) -> None:
        self._kv.init(key, self.own(table).tostype("row_sparse"))

    def push_rows(self, key: int, rows: Any, values: Any) -> None:
        self._kv.push(key, self._nd.sparse.row_sparse_array((values, rows), shape=TABLE_SHAPE))

    def pull_rows(self, key: int, rows: Any) -> Any:
        out = self._nd.sparse.zeros("row_sparse", TABLE_SHAPE)
        self._kv.row_sparse_pull(key, out=out, row_ids=self._nd.array(rows, dtype="int64"))
        return out.asnumpy()[rows]


Store = P2pd | Mxnet


def incompressible(size: int, seed: int) -> Any:
    """Return floats whose bits are all random, but for the exponents at which a sum could overflow or vanish."""
    bits = np.random.default_rng(seed).integers(0, 1 << 31, size // 4, dtype=np.uint32)
    bits %= np.uint32(200 << 23)
    bits += np.uint32(40 << 23)
    values = bits.view(np.float32)
    values[::2] *= -1
    return values


def prepare_pushpull(args: argparse.Namespace, store: Store, size: int) -> rounds.Round:
    keys = list(range(args.keys))
    gradients = [incompressible(size, seed) for seed in range(WORKERS)]
    total = gradients[0] + gradients[1]
    # Every second step undoes the one before. Weights that began as zeros would then be zeros, which links compress.
    expected = 3 * total
    gradient = gradients[args.rank]

    values = [store.own(part) for part in np.split(expected, args.keys)]
    token = [store.own(np.zeros(1, np.float32))]
    barrier = functools.partial(store.pushpull, [BARRIER_KEY], token)
    store.init(keys, values)
    store.init([BARRIER_KEY], token)

    def run(_last: bool) -> float:
        nonlocal expected, gradient, total
        # Each round pushes other values than the last, so that a stale answer cannot pass.
        gradient *= -1
        total *= -1
        for value, part in zip(values, np.split(gradient, args.keys), strict=True):
            value[:] = part

        barrier()
        start = time.perf_counter()
        store.pushpull(keys, values)
        seconds = time.perf_counter() - start
        barrier()  # so that one worker's check takes no processor time from the other's round

        expected = expected - TIMED_RATE * total if args.work == "sgd" else total
        if not all(map(np.array_equal, map(store.numpy, values), np.split(expected, args.keys))):
            raise SystemExit(f"worker {args.rank} pulled wrong data")
        return seconds

    return run


def train(args: argparse.Namespace, store: Store) -> dict[str, Any]:
    """Take rounds of SGD in which each gradient depends on the values pulled before it. Return the last values."""
    shared, own = np.random.default_rng(0), np.random.default_rng(1 + args.rank)
    keys = list(DENSE_SHAPES)
    weights = [store.own(shared.standard_normal(shape, np.float32)) for shape in DENSE_SHAPES.values()]
    store.init(keys, weights)
    store.init_table(TABLE_KEY, shared.standard_normal(TABLE_SHAPE, np.float32))

    def gradient(weight: Any) -> Any:
        return weight - own.standard_normal(weight.shape, np.float32)

    for _ in range(TRAINING_ROUNDS):
        weights = [store.own(gradient(store.numpy(weight))) for weight in weights]
        store.pushpull(keys, weights)
        rows = np.sort(own.choice(TABLE_SHAPE[0], ROWS_PUSHED, replace=False))
        store.push_rows(TABLE_KEY, rows, gradient(store.pull_rows(TABLE_KEY, rows)))

    dense = np.concatenate([store.numpy(weight).ravel() for weight in weights])
    return {"dense": dense, "by rows": store.pull_rows(TABLE_KEY, np.arange(TABLE_SHAPE[0]))}


def descend(_key: object, pushed: Any, weight: Any, part: object) -> None:
    """Take a step of SGD. An update that takes `part` gets a large key in slices, so replies overlap pushes."""
    pushed *= TIMED_RATE
    weight -= pushed


def serve(args: argparse.Namespace) -> None:
    """Be one of p2pd's servers. MXNet's are started by importing it."""
    import p2pd  # noqa: PLC0415

    server = p2pd.connect().kvserver(args.group, args.rank, workers=WORKERS, servers=SERVERS)
    if args.work == "train":
        import torch  # noqa: PLC0415

        server.serve(p2pd.KVOptimizer(torch.optim.SGD, lazy=True, **TRAINING_OPTIONS))
    else:
        server.serve(descend if args.work == "sgd" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["worker", "server"])
    parser.add_argument("rank", type=int)
    parser.add_argument("work", choices=["sum", "sgd", "train"], help="the first two time pushpull")
    parser.add_argument("--store", default="p2pd", help="p2pd, or the name of one of MXNet's")
    parser.add_argument("--group", default="bench")
    parser.add_argument("--keys", type=int, default=1, help="cut the bytes into this many keys")
    parser.add_argument("--values", help="where training leaves its last values, with {} for the rank")
    args = parser.parse_args()
    if args.role == "server":
        serve(args)
        return

    store = P2pd(args) if args.store == "p2pd" else Mxnet(args)
    if args.work == "train":
        np.savez(args.values.format(args.rank), **train(args, store))
        print("[]", flush=True)
        input()  # stay, since the other worker may still be pulling
    else:
        rounds.serve(functools.partial(prepare_pushpull, args, store))


if __name__ == "__main__":
    main()
