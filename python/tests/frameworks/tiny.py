"""The model and the data of the scripts in this folder. Like them, it knows nothing of p2pd."""

import os

import torch
import torch.distributed as dist

STEPS, BATCH, WIDTH = 6, 4, 64


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))


def samples():
    """Return enough for the steps of two ranks."""
    inputs = torch.randn(2 * BATCH * STEPS, WIDTH, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :1].sin())


def loss_of(network, batch):
    inputs, targets = batch
    return torch.nn.functional.mse_loss(network(inputs), targets)


def report(loss):
    """Print a loss exactly, and in one write, since the ranks share their output."""
    os.write(
        1, f"\nrank {dist.get_rank()} of {dist.get_world_size()} on {dist.get_backend()}: {float(loss)!r}\n".encode()
    )
