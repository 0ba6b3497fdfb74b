"""A rank of a small DDP job. It prints when it began to join, when it had joined, and how many gradients were wrong."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import p2pd.torch  # noqa: F401

WIDTH, STEPS = 1024, 4


def wrong_gradients() -> int:
    """The inputs are small integers, so the mean of the gradients is known exactly."""
    layer = torch.nn.Linear(WIDTH, WIDTH, bias=False)
    model = DistributedDataParallel(layer)
    wrong = 0
    for step in range(STEPS):
        inputs = torch.randint(256, (dist.get_world_size(), WIDTH), generator=torch.manual_seed(step)).float()
        model.zero_grad()
        model(inputs[dist.get_rank()]).sum().backward()
        assert layer.weight.grad is not None
        wrong += int(layer.weight.grad.ne(inputs.mean(0)).sum())
    return wrong


def main() -> None:
    torch.set_num_threads(1)
    began = time.monotonic()
    dist.init_process_group("p2pd")
    formed = time.monotonic()
    print(began, formed, wrong_gradients())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
