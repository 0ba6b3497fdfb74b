"""Nested states for tests: random ones, a training job's, and a strict comparison."""

import collections
import math
import random
import struct

import numpy as np
import torch

KEYS = ["a", "b", "a.b", "a.0", "a.b~2", "0", "", ".", "é", "\ud800", "\\ud800", "(nested state)", "tensor"]
KEYS += [0, 1, -7, 2**80, None, 2.5, (1, "a"), b"a", False]
VALUES = [None, True, False, 0, 1, -(2**63), 2**64, -(7**9000), 0.1, -0.0, 1.0, math.nan, math.inf, -math.inf, 1 - 2j]
VALUES += ["", "é\0\n😀", "\ud83d\ude00", b"", b"\0\xff", bytes(range(256)) * 300, {1, "a"}, frozenset()]
VALUES += [np.float32(0.1), np.int64(3), np.bool_(True)]


def random_tensor(rng):
    numbers = np.array([rng.randrange(99) for _ in range(6)])
    return rng.choice(
        [
            torch.tensor(numbers).bfloat16().view(2, 3).T,
            torch.tensor(rng.random()),
            torch.empty(0, 2),
            numbers.astype("uint32"),
            np.full(20_000, rng.random()),
            bytearray(numbers.tobytes()),
        ]
    )


def random_state(rng, depth=4):
    """Return a dict that is not flat."""

    def random_dict(depth):
        kind = rng.choice([dict, dict, collections.OrderedDict])
        return kind((key, branch(depth - 1)) for key in rng.sample(KEYS[: rng.choice([5, 99])], rng.randrange(5)))

    def branch(depth):
        roll = rng.random() if depth else rng.uniform(0.5, 1)
        if roll < 0.3:
            return random_dict(depth)
        if roll < 0.5:
            return rng.choice([list, tuple])(branch(depth - 1) for _ in range(rng.randrange(4)))
        return random_tensor(rng) if roll < 0.75 else rng.choice(VALUES)

    return {**random_dict(depth), "more": [branch(depth), branch(depth)]}


def blank(state):
    """Return an `out` for a state: zeros for its tensors, and None for the rest."""
    if isinstance(state, dict):
        return {key: blank(item) for key, item in reversed(state.items())}
    if isinstance(state, (list, tuple)):
        return type(state)(map(blank, state))
    if isinstance(state, torch.Tensor):
        return torch.zeros_like(state)
    if isinstance(state, np.ndarray):
        return np.zeros_like(state)
    return bytearray(len(state)) if isinstance(state, bytearray) else None


def portrait(value, ordered=True):
    """Return what is equal only for values of the same types and bits, in the same order if that is to count."""
    if isinstance(value, dict):
        items = [(repr(key), portrait(item, ordered)) for key, item in value.items()]
        return (type(value), items, getattr(value, "_metadata", None)) if ordered else dict(items)
    if isinstance(value, (list, tuple)):
        return type(value), [portrait(item, ordered) for item in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return type(value), struct.pack("d", value) if type(value) is float else value


class Scaled(torch.nn.Linear):
    """A module with extra state, whose tensor grows."""

    def __init__(self):
        super().__init__(4, 4)
        self.history = {"calls": 0, "peaks": torch.zeros(0)}

    def forward(self, x):
        peaks = torch.cat([self.history["peaks"], x.detach().max()[None]])
        self.history = {"calls": self.history["calls"] + 1, "peaks": peaks}
        return super().forward(x) / peaks.mean()

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class Trainer:
    def __init__(self, seed, steps=0):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(Scaled(), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 4])
        self.data = torch.Generator().manual_seed(seed)
        self.train(steps)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.rand(8, 4, generator=self.data)).square().mean().backward()
            self.optimizer.step()
            self.scheduler.step()
        return portrait(self.model.state_dict())

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def checkpoint(self):
        rng = {
            "torch": self.data.get_state(),
            "python": random.getstate(),
            "numpy": np.random.RandomState(1).get_state(),
        }
        return {name: part.state_dict() for name, part in self.parts().items()} | {"rng": rng, "step": 3}

    def load(self, checkpoint):
        for name, part in self.parts().items():
            part.load_state_dict(checkpoint[name])
        self.data.set_state(checkpoint["rng"]["torch"])
