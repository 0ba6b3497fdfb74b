"""The handle of an operation in flight."""

import contextlib
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, Generic, TypeVar

from ._arguments import DEFAULT_TIMEOUT, seconds
from ._channel import Channel
from ._errors import CancelledError
from ._operation import Operation

T = TypeVar("T")


class Future(Generic[T]):
    """What `isend`, `irecv` and the like return. It makes progress whether or not anyone waits, and can be awaited.

    The operation uses its tensor until `done()` is true.
    """

    def __init__(self, channel: Channel, op: Operation, owner: object) -> None:
        self._channel = channel
        self._op = op
        self._owner = owner  # the connection stays open while a future is held

    def done(self) -> bool:
        """Return whether the operation has ended, well or not."""
        return self._op.done

    def result(self, timeout: float | None = DEFAULT_TIMEOUT) -> T:
        """Wait for the end, and return what was received or raise why it failed.

        This timeout ends the wait alone. The operation goes on until its own timeout, or `cancel()`.
        """
        op = self._op
        if not op.done:
            timeout = seconds(timeout)
            self._channel.serve(op, monotonic() + timeout)
            if not op.done:
                raise op.still_in_flight(timeout)
        if op.error:
            raise op.error
        result: T = op.result
        return result

    def wait(self, timeout: float | None = DEFAULT_TIMEOUT) -> T:
        """Do the same as `result`, under the name that torch.distributed uses."""
        return self.result(timeout)

    def cancel(self) -> bool:
        """End the operation and wait until it has. Return False if it succeeded or failed first."""
        self._request_cancel()
        self._channel.serve(self._op)
        return isinstance(self._op.error, CancelledError)

    def _request_cancel(self) -> None:
        self._channel.cancel(self._op)

    @property
    def source(self) -> int | None:
        """The rank that a receive was matched with, or None until it has been."""
        return self._op.source

    def add_done_callback(self, callback: "Callable[[Future[T]], object]") -> None:
        """Call back from the client's own thread when the operation ends, or now if it has. It must be quick."""
        self._channel.when_done(self._op, lambda: callback(self))

    def __await__(self) -> Generator[Any, None, T]:
        return self._awaited().__await__()

    async def _awaited(self) -> T:
        import asyncio  # noqa: PLC0415 - most trainers never pay for it

        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            self._request_cancel()
            await ended.wait()  # the task may reuse the tensor once it has been cancelled
            raise
        return self.result()
