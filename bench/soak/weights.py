"""A soak's publisher of weights, and the workers that fetch them at their own pace."""

import random
import time
from typing import Any

import numpy as np

import p2pd

from .payloads import MIB, Payloads, Wrong

NAME, TENSOR_BYTES = "policy", 2 * MIB
PUBLISH_EVERY = 0.2


def _weights(payloads: Payloads, serial: int) -> dict[str, Any]:
    """One tensor for each way in which a piece travels: not at all, as a difference, and whole."""
    fixed, dice = random.Random(0), random.Random(serial)
    frozen, tuned = payloads.draw(fixed, TENSOR_BYTES), payloads.draw(fixed, TENSOR_BYTES).copy()
    tuned[::64] = payloads.draw(dice, TENSOR_BYTES // 64)
    return {"serial": np.array([serial]), "frozen": frozen, "tuned": tuned, "fresh": payloads.draw(dice, TENSOR_BYTES)}


def publish(daemon: p2pd.Daemon, payloads: Payloads, _: random.Random) -> None:
    # The clock keeps serials rising across a publisher's lives.
    daemon.publish(NAME, _weights(payloads, time.monotonic_ns()))
    time.sleep(PUBLISH_EVERY)


class Worker:
    def __init__(self, daemon: p2pd.Daemon, payloads: Payloads) -> None:
        self._daemon, self._payloads = daemon, payloads
        self._model = {key: np.zeros_like(tensor) for key, tensor in _weights(payloads, 0).items()}
        self._version = self._serial = 0

    def step(self, dice: random.Random) -> None:
        options: Any = dice.choice([{}, {"out": self._model}, {"lazy": True}])
        try:
            with self._daemon.fetch(NAME, newer_than=self._version, **options) as weights:
                got = dict(weights)
        except p2pd.LostError as error:
            self._version = error.version
            raise
        serial = int(got["serial"][0])
        if weights.version <= self._version or serial <= self._serial:
            raise Wrong(f"version {weights.version} is no newer than version {self._version}")
        self._version, self._serial = weights.version, serial
        for key, wanted in _weights(self._payloads, serial).items():
            self._payloads.verify(f"{key} of version {weights.version}", got[key], wanted)
