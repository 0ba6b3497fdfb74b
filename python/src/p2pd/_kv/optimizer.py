"""A torch.optim optimizer as a server's `update`. PyTorch is imported only when one is made."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .._errors import InvalidError, MismatchError

if TYPE_CHECKING:
    from .stepper import Stepper, Traits
    from .update import KVPart

Key = int | str
Schedule = Callable[[int], float]


class _Recipe:
    """How to make the optimizer of some keys, and what it can do."""

    def __init__(self, kind: Any, lazy: bool, schedule: Schedule | None, options: Mapping[str, Any]) -> None:
        import torch  # noqa: PLC0415

        if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
            raise InvalidError(f"give an optimizer's class, such as torch.optim.Adam, not {kind!r}")
        self.name, self.lazy, self.schedule = kind.__name__, lazy, schedule
        self._kind, self._options = kind, options
        self._traits: dict[int, Traits] = {}

        # So that a wrong option fails now, and not at the first push.
        try:
            self.rate = float(self.make([torch.zeros(2, 2)]).param_groups[0]["lr"])
        except (TypeError, ValueError) as error:
            raise InvalidError(f"{self.name} does not take these options: {error}") from error
        self.traits(2)

    def make(self, parameters: list[Any]) -> Any:
        return self._kind(parameters, **self._options)

    def traits(self, dimensions: int) -> "Traits":
        from .stepper import find_traits  # noqa: PLC0415

        if dimensions not in self._traits:
            self._traits[dimensions] = find_traits(self.make, dimensions)
        return self._traits[dimensions]


class KVOptimizer:
    """An `update` that runs a torch.optim optimizer, which takes each round's sum as the gradient.

        server.serve(p2pd.KVOptimizer(torch.optim.Adam, lr=1e-3))

    `options` go to the optimizer. Keys get the values that it would give them in one process. With `lazy`, a push of
    rows changes only those rows and their state instead. `schedule` takes the number of steps that a key has had,
    and returns a factor for the learning rate.
    """

    def __init__(self, kind: Any, *, lazy: bool = False, schedule: Schedule | None = None, **options: Any) -> None:
        self._default = _Recipe(kind, lazy, schedule, options)
        self._recipes: dict[Key, _Recipe] = {}
        self._steppers: dict[Key, Stepper] = {}
        self._starts: dict[Key, int] = {}  # where each key's shard begins
        # The rates that were set later: by key, and under None for all other keys.
        self._rates: dict[Key | None, float] = {}
        # Loaded state waits here for a key's next push, which tells its shape.
        self._loaded: dict[Key, dict[str, Any]] = {}

    def override(
        self,
        keys: Key | Iterable[Key],
        kind: Any,
        *,
        lazy: bool = False,
        schedule: Schedule | None = None,
        **options: Any,
    ) -> "KVOptimizer":
        """Give some keys another optimizer, or other options. It returns this object."""
        keys = _listed(keys)
        if begun := [key for key in keys if key in self._steppers or key in self._loaded]:
            raise InvalidError(f"key {begun[0]!r} already has an optimizer's state: call override before serve")
        self._recipes |= dict.fromkeys(keys, _Recipe(kind, lazy, schedule, options))
        return self

    def set_learning_rate(self, rate: float, keys: Key | Iterable[Key] | None = None) -> None:
        """Replace the learning rate of some keys, or of all. A schedule goes on multiplying it."""
        rate = checked_rate(rate)
        if keys is None:
            self._rates = {None: rate}
        else:
            self._rates |= dict.fromkeys(_listed(keys), rate)

    def __call__(self, key: Key, pushed: Any, weight: Any, part: "KVPart") -> None:
        import torch  # noqa: PLC0415

        if self._starts.setdefault(key, part.start) != part.start:
            raise InvalidError("two servers share this KVOptimizer, and would mix their state: make one for each")
        shard, gradient, weight = (_tensor(key, array) for array in (part.shard, pushed, weight))
        recipe = self._recipe(key)
        traits = recipe.traits(shard.dim())
        stepper = self._stepper(key, traits)
        index = slice(0, 1) if part.index is ... else part.index

        def rate(steps: int) -> float:
            base = self._rates.get(key, self._rates.get(None, recipe.rate))
            return base * recipe.schedule(steps) if recipe.schedule else base

        rows_at_hand = len(weight if isinstance(index, slice) else shard)
        if not traits.separable and part.shape and rows_at_hand < part.shape[0]:
            raise InvalidError(
                f"{recipe.name} needs all of key {key!r} at once, but a key this large is cut into parts: "
                "give it an elementwise optimizer with KVOptimizer.override, or store it as keys of less than 1 MiB"
            )
        if isinstance(index, slice):
            stepper.step_slice(shard, index, gradient, rate)
            return

        rows = torch.as_tensor(index)
        if traits.skips_rows or (recipe.lazy and traits.separable):
            stepper.step_rows(shard, rows, gradient, rate)
        else:
            stepper.step_whole(shard, torch.zeros_like(shard).index_copy_(0, rows, gradient), rate)
        weight.copy_(shard[rows])  # the server writes this copy of the rows back over the shard

    def state_dict(self) -> dict[str, Any]:
        """Return this server's part of the optimizer's state. Its tensors are the live ones."""
        keys = {
            key: {
                "optimizer": self._recipe(key).name,
                "by_row": stepper.by_row,
                "progress": {start: vars(progress) for start, progress in stepper.progress.items()},
                "common": vars(stepper.common),
            }
            for key, stepper in self._steppers.items()
        }
        return {"rates": list(self._rates.items()), "keys": self._loaded | keys}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.keys() != {"rates", "keys"}:
            raise MismatchError("this state was not saved by a KVOptimizer")
        for key, saved in state["keys"].items():
            name = self._recipe(key).name
            if saved["optimizer"] != name:
                raise MismatchError(f"key {key!r} was saved with the state of {saved['optimizer']}, but now has {name}")
        self._rates, self._loaded, self._steppers = dict(state["rates"]), dict(state["keys"]), {}

    def _recipe(self, key: Key) -> _Recipe:
        return self._recipes.get(key, self._default)

    def _stepper(self, key: Key, traits: "Traits") -> "Stepper":
        from .stepper import Progress, Stepper  # noqa: PLC0415

        if key in self._steppers:
            return self._steppers[key]
        stepper = self._steppers[key] = Stepper(self._recipe(key).make, traits.initial_rows)
        if saved := self._loaded.pop(key, None):
            stepper.by_row = saved["by_row"]
            stepper.progress = {start: Progress(**progress) for start, progress in saved["progress"].items()}
            stepper.common = Progress(**saved["common"])
        return stepper


def as_update(update: Any) -> Any:
    """Return a KVOptimizer with the class and options of a torch.optim optimizer, and anything else as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(update, torch.optim.Optimizer):
        return update
    if len(update.param_groups) > 1 or any(state.get("step", 1) for state in update.state.values()):
        raise InvalidError(
            "a server cannot tell which keys an optimizer's parameter groups or state belong to: "
            "give a new optimizer with one group, or use p2pd.KVOptimizer and its override"
        )
    accepted = inspect.signature(type(update)).parameters.keys() - {"params"}
    options = {name: value for name, value in update.param_groups[0].items() if name in accepted}
    optimizer = KVOptimizer(type(update), **options)

    # An option may be kept under another name than the one that the class takes.
    copied = optimizer._default.make([torch.zeros(2, 2)]).param_groups[0]
    if lost := [name for name in update.defaults if copied.get(name) != update.param_groups[0][name]]:
        raise InvalidError(f"cannot copy this optimizer's {lost[0]}: give its class and options to p2pd.KVOptimizer")
    return optimizer


def checked_rate(rate: Any) -> float:
    try:
        number = float(rate)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise InvalidError(f"a learning rate must be a number that is not negative, not {rate!r}")
    return number


def _listed(keys: Key | Iterable[Key]) -> list[Key]:
    return [keys] if isinstance(keys, (int, str)) else list(keys)


def _tensor(key: Key, array: Any) -> Any:
    """Return a tensor on the same memory. A scalar becomes one row."""
    import torch  # noqa: PLC0415

    if isinstance(array, torch.Tensor):
        tensor = array
    elif array.dtype.name == "bfloat16":
        tensor = torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise InvalidError(f"key {key!r} holds {array.dtype}, and an optimizer needs floating-point numbers")
    return tensor if tensor.dim() else tensor.view(1)
