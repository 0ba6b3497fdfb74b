"""Spans: periods that a program names, and that its daemon adds to whatever recordings run there."""

import ctypes
import json
import numbers
import os
import sys
import threading
from time import monotonic
from typing import Any

from . import _native
from ._channel import Channel
from ._errors import InvalidError

# The horizon while a recording runs.
_ON = 2**63 - 1
_MAX_ARGS = 1 << 10
# Where args do not fit, each is cut to so many characters.
_SHORT_VALUE = 64
# Times from another clock, such as time.time(), are much further ahead than this.
_MAX_AHEAD = 60.0


class Spans:
    """A connection's buffer of spans. The daemon writes there which spans it wants, so asking takes no call."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel  # The buffer lasts for as long as this does.
        self.client = channel.client
        self.horizon = ctypes.c_int64.from_address(_native.open_spans(self.client, _native.c_text(_program())))
        """The spans that began before this time, in nanoseconds, are wanted."""

    @property
    def recording(self) -> bool:
        return self.horizon.value == _ON

    def add(self, name: str, start: float, end: float, args: dict[str, Any]) -> None:
        """Check a span of the user's, and add it. A mistake must not wait for the first recording to show."""
        if not isinstance(name, str):
            raise invalid_name(name)
        now = monotonic()
        try:
            is_period = 0 <= start <= end <= now + _MAX_AHEAD
        except TypeError:
            is_period = False
        if not is_period:
            raise InvalidError(
                f"a span's start and end must be times from time.monotonic(), in that order, "
                f"not {start!r} and {end!r}: it is now {now:.3f}"
            )
        if start * 1e9 < self.horizon.value:
            self.write(name, float(start), float(end), args)

    def write(self, name: str, start: float, end: float, args: dict[str, Any]) -> None:
        """Add a span on the calling thread's row."""
        _native.add_span(self.client, _thread.row, _native.c_text(name), start, end, encode_args(args))


class Span:
    """What `Daemon.span` returns. Its `with` block is the span, and may add to `args` what it learns on the way."""

    __slots__ = ("_name", "_spans", "_start", "args")

    def __init__(self, spans: Spans, name: str, args: dict[str, Any]) -> None:
        if not isinstance(name, str):
            raise invalid_name(name)
        self._spans = spans
        self._name = name
        self.args = args

    def __enter__(self) -> "Span":  # noqa: PYI034
        self._start = monotonic()
        return self

    def __exit__(self, kind: type[BaseException] | None, _error: object, _traceback: object) -> None:
        if self._start * 1e9 < self._spans.horizon.value:
            end = monotonic()
            args = self.args if kind is None else {"error": kind.__name__, **self.args}
            self._spans.write(self._name, self._start, end, args)


def invalid_name(name: object) -> InvalidError:
    return InvalidError(f"a span's name must be a string, not {name!r}")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.row = _native.c_text(f"{threading.current_thread().name[:_SHORT_VALUE]} ({threading.get_native_id()})")


_thread = _Thread()
os.register_at_fork(after_in_child=_thread.__init__)  # type: ignore[misc]


def _program() -> str:
    """Return this process's name in profiles: its script's, and the rank that a launcher has given it."""
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    if script in ("", "-", "-c", "-m", "__main__.py"):
        script = "python"
    rank = os.environ.get("RANK")
    return f"{script}, rank {rank}" if rank else script


def _plain(value: Any) -> Any:
    """Return what JSON can hold of another kind of value, such as a number of NumPy's."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else str(value)


_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain).encode


def encode_args(args: dict[str, Any]) -> bytes | None:
    """Return a JSON object. This never fails, since someone's starting a recording must not end the program."""
    if not args:
        return None
    try:
        encoded = _to_json(args).encode(errors="replace")
        if len(encoded) <= _MAX_ARGS:
            return encoded
    except Exception:  # noqa: BLE001 - such as for NaN, a cycle, or an object's own __str__
        pass
    return _to_json({str(key): _shortened(value) for key, value in args.items()}).encode(errors="replace")


def _shortened(value: Any) -> Any:
    """Return a value that is short and that JSON can hold as it is, and any other as text."""
    try:
        if len(_to_json(value)) <= _SHORT_VALUE:
            return json.loads(_to_json(value))
    except Exception:  # noqa: BLE001
        pass
    try:
        text = str(value)
    except Exception:  # noqa: BLE001
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _SHORT_VALUE else text[:_SHORT_VALUE] + "…"
