"""One of the two ranks of a timed DDP job: the examples' GPT with 25.5 million parameters, on 16 tokens a step.

For each number on standard input it runs that many steps, and prints their times as a line of JSON.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import p2pd.torch  # noqa: F401

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import charlm

WIDTH, DEPTH, TOKENS = 512, 8, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["p2pd", "gloo"])
    parser.add_argument("rank", type=int)
    parser.add_argument("--group")
    parser.add_argument("--size", type=int, required=True, help="the gradients' bytes, as a check")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group(args.backend, rank=args.rank, world_size=2)
    torch.manual_seed(args.rank)
    model = DistributedDataParallel(charlm.GPT(WIDTH, DEPTH))
    if (size := sum(parameter.nbytes for parameter in model.parameters())) != args.size:
        raise SystemExit(f"the model has {size} bytes, not {args.size}")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for line in sys.stdin:
        times = []
        dist.barrier()
        for _ in range(int(line)):
            start = time.perf_counter()
            model(torch.randint(charlm.BYTES, (1, TOKENS + 1))).backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - start)
        sums = torch.stack([parameter.detach().sum() for parameter in model.parameters()])
        dist.broadcast(first := sums.clone(), 0)
        if not torch.equal(first, sums):
            raise SystemExit("the ranks' weights differ")
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
