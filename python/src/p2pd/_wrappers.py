"""Takes DDP's and torch.compile's parts out of a module's names, so that a plain copy of the model can load its state.

This has the module at hand, and so can tell a wrapper from a child that is only called `module`.
"""

import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from . import _values
from ._torch_keys import COMPILED


def unwrapped(holder: Any, state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Return an object's state_dict as it would be with no wrappers. Only a module's can differ."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(holder, torch.nn.Module):
        return state

    names = [_plain_name(holder, name) for name in state]
    would_clash = len(set(names)) < len(names)
    if would_clash or names == list(state):
        return state

    renamed: Any = OrderedDict(zip(names, state.values(), strict=True))
    versions = _values.module_versions(state)
    if isinstance(versions, Mapping):
        # A module comes after its wrapper here, so its entry is the one that stays.
        renamed._metadata = OrderedDict((_plain_path(holder, path), entry) for path, entry in versions.items())
    return renamed  # type: ignore[no-any-return]


def _plain_name(root: Any, name: Any) -> Any:
    if not isinstance(name, str):
        return name
    path, _, tensor = name.rpartition(".")
    path = _plain_path(root, path)
    return f"{path}.{tensor}" if path else tensor


def _plain_path(root: Any, path: str) -> str:
    """Return the dotted name of one of root's modules, without the steps that lead from a wrapper into its model."""
    if "module" not in path and COMPILED not in path:
        return path

    nn = sys.modules["torch"].nn
    parent, kept = root, []
    for step in path.split("."):
        is_parallel = isinstance(parent, (nn.parallel.DistributedDataParallel, nn.DataParallel))
        enters_wrapped = step == COMPILED or (step == "module" and is_parallel)
        if not enters_wrapped:
            kept.append(step)
        parent = getattr(parent, step, None)
    return ".".join(kept)
