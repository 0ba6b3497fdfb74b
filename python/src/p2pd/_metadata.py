"""What a publisher attaches to a version."""

import json
from typing import Any

from ._errors import InvalidError, LimitError

_MAX_SIZE = 1 << 20


def encode(metadata: Any) -> str:
    """Return JSON that is the same for equal values, or nothing for None."""
    if metadata is None:
        return ""
    try:
        _check_keys(metadata)
        text = json.dumps(metadata, sort_keys=True, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidError(f"metadata must consist of JSON values: {error}") from None
    if len(text) > _MAX_SIZE:
        raise LimitError("the metadata takes more than 1 MiB: publish what is large as a tensor")
    return "" if text == "{}" else text  # a fetch gives {} for none


def _check_keys(value: Any) -> None:
    """Refuse the keys that `json` would turn into strings, since they would come back changed."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"a key must be a string, not {key!r}")
            _check_keys(item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            _check_keys(item)
