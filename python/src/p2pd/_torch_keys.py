"""The private names that PyTorch puts into the keys of a state_dict.

They stand apart from `_torch_internals.py`, since a process that has no PyTorch may fetch such a state too.
"""

COMPILED = "_orig_mod"
"""What `torch.compile` calls the module inside its wrapper."""

WRAPPERS = ("module", COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What PyTorch's wrappers call the module inside them. A model may have a `module` of its own too."""

EXTRA_STATE = "_extra_state"
"""The end of the key that holds what a module's `get_extra_state` returns."""
