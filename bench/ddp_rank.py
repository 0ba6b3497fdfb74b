"""One of the two ranks of a timed DDP job: the examples' GPT with 25.5 million parameters, on 16 tokens a step."""

import argparse
import functools
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import p2pd.torch  # noqa: F401
import rounds

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import charlm

WIDTH, DEPTH, TOKENS = 512, 8, 16


def prepare(model: DistributedDataParallel, size: int) -> rounds.Round:
    if (actual := sum(parameter.nbytes for parameter in model.parameters())) != size:
        raise SystemExit(f"the model has {actual} bytes, not {size}")
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.01), True

    def step(last: bool) -> float:
        nonlocal first
        if first:
            dist.barrier()
        start = time.perf_counter()
        model(torch.randint(charlm.BYTES, (1, TOKENS + 1))).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds, first = time.perf_counter() - start, last
        if last:
            sums = torch.stack([parameter.detach().sum() for parameter in model.parameters()])
            dist.broadcast(rank_0 := sums.clone(), 0)
            if not torch.equal(rank_0, sums):
                raise SystemExit("the ranks' weights differ")
        return seconds

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["p2pd", "gloo"])
    parser.add_argument("rank", type=int)
    parser.add_argument("--group")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group(args.backend, rank=args.rank, world_size=2)
    torch.manual_seed(args.rank)
    model = DistributedDataParallel(charlm.GPT(WIDTH, DEPTH))
    rounds.serve(functools.partial(prepare, model))


if __name__ == "__main__":
    main()
