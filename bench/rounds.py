"""How a rank is driven: for each "ROUNDS BYTES" on standard input, it prints the rounds' times as a line of JSON."""

import json
import sys
from collections.abc import Callable

Round = Callable[[bool], float]
"""Runs one, given whether it is the last, and returns its seconds."""


def serve(prepare: Callable[[int], Round]) -> None:
    prepared: dict[int, Round] = {}
    for line in sys.stdin:
        rounds, size = map(int, line.split())
        if size not in prepared:
            prepared.clear()  # first, so that two sets of tensors are never held
            prepared[size] = prepare(size)
        print(json.dumps([prepared[size](not left) for left in reversed(range(rounds))]), flush=True)
