"""Runs a torch.optim optimizer on some of a shard's rows at a time. Importing this imports PyTorch.

An optimizer expects to see a whole parameter at each step, but a server is handed a slice of a shard, or chosen rows.
So the optimizer's state is kept here, and for each step it is lent the part that belongs to those rows.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._errors import InvalidError

MakeOptimizer = Callable[[list[torch.Tensor]], torch.optim.Optimizer]

# A trial's parameter has this many rows, and fewer elements in each other dimension, so that rows can be told apart.
_TRIAL_ROWS, _TRIAL_WIDTH = 6, 2
_TRIAL_STEPS, _TRIAL_RATE = 3, 0.1
# Trials are in float64, so that even a tiny weight decay stands out from rounding.
_TRIAL_ROUNDING = 1e-13


@dataclasses.dataclass
class Progress:
    """The state that a slice's rows have in common, such as Adam's count of steps."""

    steps: int = 0
    state: dict[str, Any] = dataclasses.field(default_factory=dict)


class Stepper:
    """One key's optimizer and its state, on one server."""

    def __init__(self, make: MakeOptimizer, initial_rows: Mapping[str, torch.Tensor]) -> None:
        self._make = make
        self._initial_rows = initial_rows
        self._optimizer: torch.optim.Optimizer | None = None
        # State with an entry for each of the shard's rows, such as momentum.
        self.by_row: dict[str, torch.Tensor] = {}
        # By a slice's first row. Each slice counts for itself, since the optimizer takes a step for each.
        self.progress: dict[int, Progress] = {}
        # What a slice begins from if it has no entry above: the last step that was taken for the whole shard.
        self.common = Progress()

    def step_slice(
        self, shard: torch.Tensor, rows: slice, gradient: torch.Tensor, rate: Callable[[int], float]
    ) -> None:
        start = rows.start or 0
        if start not in self.progress:
            self.progress[start] = copy.deepcopy(self.common)
        self._step(self.progress[start], shard, rows, shard[rows], gradient, rate)

    def step_whole(self, shard: torch.Tensor, gradient: torch.Tensor, rate: Callable[[int], float]) -> None:
        self._step(self._join_slices(), shard, ..., shard, gradient, rate)

    def step_rows(
        self, shard: torch.Tensor, rows: torch.Tensor, gradient: torch.Tensor, rate: Callable[[int], float]
    ) -> None:
        """Take a step that leaves the other rows, and their state, as they are."""
        weight = shard[rows]
        self._step(self._join_slices(), shard, rows, weight, gradient, rate)
        shard[rows] = weight

    def _join_slices(self) -> Progress:
        self.common = self.progress.get(0, self.common)
        self.progress.clear()
        return self.common

    def _step(
        self,
        progress: Progress,
        shard: torch.Tensor,
        index: Any,
        weight: torch.Tensor,
        gradient: torch.Tensor,
        rate: Callable[[int], float],
    ) -> None:
        parameter = weight.detach()
        lent = {name: state[index] for name, state in self.by_row.items()} if progress.steps else {}
        optimizer = self._lend(parameter, progress.state | lent if progress.steps else None)
        optimizer.param_groups[0]["lr"] = rate(progress.steps)
        _take_step(optimizer, parameter, gradient)

        progress.steps += 1
        progress.state = optimizer.state.pop(parameter, {})
        for name in self._initial_rows.keys() & progress.state.keys():
            self._keep(name, shard, index, progress.state.pop(name), lent.get(name))

    def _lend(self, parameter: torch.Tensor, state: dict[str, Any] | None) -> torch.optim.Optimizer:
        # Some optimizers make their state when they are made, so a first step needs a new one.
        if state is None or self._optimizer is None:
            self._optimizer = self._make([parameter])
        self._optimizer.param_groups[0]["params"] = [parameter]
        if state is not None:
            self._optimizer.state[parameter] = state
        return self._optimizer

    def _keep(self, name: str, shard: torch.Tensor, index: Any, new: torch.Tensor, lent: torch.Tensor | None) -> None:
        if name not in self.by_row:
            self.by_row[name] = new.new_full((len(shard), *new.shape[1:]), self._initial_rows[name].item())
        changed_in_place = new is lent and not isinstance(index, torch.Tensor)
        if not changed_in_place:
            self.by_row[name][index] = new


def _take_step(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        every_row = torch.arange(len(gradient))[None]
        gradient = torch.sparse_coo_tensor(
            every_row, gradient, gradient.shape, is_coalesced=True, check_invariants=False
        )
    parameter.grad = gradient
    optimizer.step()
    parameter.grad = None


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a trial on a small parameter shows about an optimizer. A list of names would not cover other libraries."""

    # Whether rows can be updated apart from each other, with the same result.
    separable: bool
    # Whether a row with no gradient stays as it is, so that it can be skipped.
    skips_rows: bool
    # For each piece of state that has an entry for each row: its value in a row that has had no gradient.
    initial_rows: Mapping[str, torch.Tensor]


def find_traits(make: MakeOptimizer, dimensions: int) -> Traits:
    shape = (_TRIAL_ROWS, *[_TRIAL_WIDTH] * (dimensions - 1))
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn((1 + _TRIAL_STEPS, *shape), generator=generator, dtype=torch.float64)
    initial_rows = _initial_rows(make, shape)

    def rate(_steps: int) -> float:
        return _TRIAL_RATE

    def ends_as(weight: torch.Tensor, gradients: list[torch.Tensor]) -> bool:
        reference = start.clone()
        optimizer = make([reference])
        optimizer.param_groups[0]["lr"] = _TRIAL_RATE
        for gradient in gradients:
            _take_step(optimizer, reference, gradient.clone())
        return torch.allclose(weight, reference, rtol=0, atol=_TRIAL_ROUNDING)

    sliced, stepper = start.clone(), Stepper(make, initial_rows)
    for gradient in gradients:
        for rows in (slice(0, 2), slice(2, None)):
            stepper.step_slice(sliced, rows, gradient[rows].clone(), rate)
    if not ends_as(sliced, gradients):
        return Traits(separable=False, skips_rows=False, initial_rows={})

    skipped, stepper = start.clone(), Stepper(make, initial_rows)
    for step, gradient in enumerate(gradients):
        gradient[1 - step % 2 :: 2] = 0
        pushed = torch.arange(step % 2, _TRIAL_ROWS, 2)
        stepper.step_rows(skipped, pushed, gradient[pushed], rate)
    # SparseAdam skips rows by design, which the dense gradients of a trial cannot show.
    skips_rows = ends_as(skipped, gradients) or isinstance(make([start]), torch.optim.SparseAdam)
    return Traits(separable=True, skips_rows=skips_rows, initial_rows=initial_rows)


def _initial_rows(make: MakeOptimizer, shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
    parameter = torch.zeros(shape, dtype=torch.float64)
    optimizer = make([parameter])
    try:
        _take_step(optimizer, parameter, torch.zeros_like(parameter))
    except TypeError as error:
        name = type(optimizer).__name__
        raise InvalidError(f"{name} cannot run on a server, which has gradients but no model: {error}") from error
    state = optimizer.state[parameter].items()
    return {name: v.flatten()[0] for name, v in state if isinstance(v, torch.Tensor) and v.shape[:1] == shape[:1]}
