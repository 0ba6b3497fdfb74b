"""The forms in which a group's collectives can be called, which PyTorch's C++ bindings give to other backends.

Python finds a Python backend's own methods before those bindings. So these take the short forms and the keywords too,
and turn them into the full form: tensors in their lists, and then the options.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._counting import counted
from .._errors import InvalidError
from .._modes import unobserved
from .._torch_internals import AllgatherOptions, with_private_names
from ._collectives import Collectives
from ._member import awaited

_SPLIT_SIZES = -1


class _Form(NamedTuple):
    options: Any
    # How deep in lists each tensor argument lies.
    depths: tuple[int, ...]
    earlier_name: str | None = None


FORMS = {
    "allreduce": _Form(dist.AllreduceOptions, (1,)),
    "allreduce_sparse": _Form(dist.AllreduceOptions, (1,)),
    "allreduce_coalesced": _Form(dist.AllreduceCoalescedOptions, (1,)),
    "reduce": _Form(dist.ReduceOptions, (1,)),
    "reduce_scatter": _Form(dist.ReduceScatterOptions, (1, 2)),
    "reduce_scatter_single": _Form(dist.ReduceScatterOptions, (0, 0)),
    "reduce_scatter_single_coalesced": _Form(dist.ReduceScatterOptions, (1, 1), "reduce_scatter_tensor_coalesced"),
    "broadcast": _Form(dist.BroadcastOptions, (1,)),
    "allgather": _Form(AllgatherOptions, (2, 1)),
    "allgather_coalesced": _Form(AllgatherOptions, (2, 1)),
    "all_gather_single": _Form(AllgatherOptions, (0, 0)),
    "all_gather_single_coalesced": _Form(AllgatherOptions, (1, 1), "allgather_into_tensor_coalesced"),
    "gather": _Form(dist.GatherOptions, (2, 1)),
    "gather_single": _Form(dist.GatherOptions, (0, 0), "gather_into_tensor"),
    "scatter": _Form(dist.ScatterOptions, (1, 2)),
    "alltoall": _Form(dist.AllToAllOptions, (1, 1)),
    "all_to_all_single": _Form(dist.AllToAllOptions, (0, 0, _SPLIT_SIZES, _SPLIT_SIZES), "alltoall_base"),
    "barrier": _Form(dist.BarrierOptions, ()),
    "monitored_barrier": _Form(dist.BarrierOptions, ()),
}

# Every keyword of the bindings, in the order in which the arguments come.
_KEYWORDS = (
    *("output", "outputs", "output_tensor", "output_tensors", "output_lists", "outputTensor"),
    *("input", "inputs", "input_tensor", "input_tensors", "input_list", "inputTensor", "tensor", "tensors"),
    *("output_split_sizes", "input_split_sizes", "opts"),
)
# What the short forms take in place of options, likewise in order, with the field that each one sets.
_SHORT_KEYWORDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


class EveryForm(Collectives):
    """Each collective of `FORMS`, counted and hidden from the caller's modes."""


def _pop_in_order(named: dict[str, Any]) -> list[Any]:
    """Take the tensors and the options out of the keyword arguments."""
    return [named.pop(keyword) for keyword in _KEYWORDS if keyword in named]


def _nested(value: Any, depth: int) -> Any:
    """Put a bare tensor, or a list of them, in as many lists as the full form has."""
    if depth == _SPLIT_SIZES:
        return list(value)
    if depth == 0:
        return awaited(value)
    if depth == 1 and type(value) is list:
        return list(map(awaited, value))
    if isinstance(value, torch.Tensor) or (depth == 2 and value and isinstance(value[0], torch.Tensor)):
        value = [value]
    return [_nested(item, depth - 1) for item in value]


def _options(kind: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Return the options that were given, or make them from a short form's root, reduction and timeout."""
    if given and isinstance(given[0], kind):
        return given[0]
    keywords = [keyword for keyword, field in _SHORT_KEYWORDS.items() if hasattr(kind, field)]
    unknown = named.keys() - {*keywords, "wait_all_ranks"}
    if unknown:
        raise InvalidError(f"this collective takes no keyword {min(unknown)!r}")

    # That leaves out monitored_barrier's wait_all_ranks, since any barrier names all the ranks that are missing.
    values = dict(zip(keywords, given, strict=False)) | named
    opts = kind()
    for keyword in keywords:
        if values.get(keyword) is not None:
            setattr(opts, _SHORT_KEYWORDS[keyword], values[keyword])
    return opts


def _in_every_form(method: Callable[..., Any], form: _Form) -> Callable[..., Any]:
    hidden, count = unobserved(method), len(form.depths)

    def call(self: Collectives, *args: Any, **named: Any) -> Any:
        given = (*args, *_pop_in_order(named)) if named else args
        return hidden(self, *map(_nested, given, form.depths), _options(form.options, given[count:], named))

    return counted(call)


for _name, _form in FORMS.items():
    for _alias in filter(None, (_name, _form.earlier_name)):
        setattr(EveryForm, _alias, _in_every_form(getattr(Collectives, _name), _form))
with_private_names(EveryForm)
