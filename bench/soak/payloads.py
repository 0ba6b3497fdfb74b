"""What a soak's tensors must hold. Every rank works that out from the seed, so no check relies on the transport."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

import p2pd

MIB = 1 << 20
LARGEST = 32 * MIB

# One step of a job. It is given the same dice on every rank.
Step = Callable[[random.Random], None]


class Wrong(Exception):
    """p2pd broke a promise without raising an error."""


def log_uniform(dice: random.Random, low: float, high: float) -> float:
    return math.exp(dice.uniform(math.log(low), math.log(high)))


def blank(count: int, dtype: Any, shared: bool) -> Any:
    return p2pd.empty(count, dtype) if shared else np.empty(count, dtype)


def copy_of(values: Any, shared: bool) -> Any:
    copy = blank(len(values), values.dtype, shared)
    copy[:] = values
    return copy


class Payloads:
    """Windows on one stretch of noise: cheap to make, and a misplaced or stale chunk never matches."""

    def __init__(self, seed: int) -> None:
        self._noise = np.frombuffer(np.random.default_rng(seed).bytes(LARGEST + 8 * MIB), np.uint8)
        self.tensors = self.bytes = self.cancelled = 0

    def draw(self, dice: random.Random, count: int) -> Any:
        start = dice.randrange(len(self._noise) - count)
        return self._noise[start : start + count]

    def verify(self, what: str, got: Any, wanted: Any) -> None:
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            raise Wrong(f"{what}: got {got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}")
        if not np.array_equal(got, wanted):
            places = np.flatnonzero(got != wanted)
            raise Wrong(f"{what}: {len(places)} of {got.size} elements differ, from {places[0]} to {places[-1]}")
        self.tensors += 1
        self.bytes += got.nbytes

    def tally(self) -> dict[str, int]:
        """Return the counts since the last call."""
        counts = {"tensors": self.tensors, "bytes": self.bytes, "cancelled": self.cancelled}
        self.tensors = self.bytes = self.cancelled = 0
        return counts
