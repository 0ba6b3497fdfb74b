"""Entries and their payloads, between one worker and one server.

Entries are batched into messages with tag 0, which keep their order:

    the length of the JSON, as 4 bytes | a JSON list of entries | the small payloads, each aligned

A large payload is a message of its own, whose tag is its entry's id. So the receiver chooses when to take it, and
into what memory. Every message arrives exactly once, also across a restart of a daemon.
"""

import json
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import AbortedError, Error
from .._group import Group
from .._operation import Operation
from .._record import Departure
from .arrays import Array, Job
from .loop import Loop
from .protocol import ALIGNMENT, Entry, aligned

# The largest payload that rides with its entry.
MAX_INLINE = 256 << 10
# A batch leaves once it has this many bytes, so that the other end can begin while the next is being packed.
_BATCH = 512 << 10
# What an entry counts for in a batch, beside its payload.
_ENTRY_COST = 64
_RECEIVES_AHEAD = 4
# Messages that are being received share the wire, and so end together, too late for their replies to overlap them.
# So the next large payload is received only while less than this is. The daemon sends ahead to keep the wire busy.
_RECEIVING = 4 << 20
_PADDING = [bytes(size) for size in range(ALIGNMENT)]

Receiver = Callable[[Entry, Array | None], object]


class Link:
    """It belongs to the thread of its loop, and calls back only from there.

    `on_entry` gets each entry, with its payload if that is small. `on_loss` is called once, after the last entry.
    `on_sent` is called whenever the backlog has shrunk.
    """

    def __init__(
        self, loop: Loop, group: Group, on_entry: Receiver, on_loss: Callable[[Error], object], on_sent: Job
    ) -> None:
        self.loop, self.group = loop, group
        self.peer = 1 - group.rank
        self.node = group.nodes[self.peer]
        self.is_open = True
        self.backlog = 0  # the bytes that have been posted, and have not arrived
        self._on_entry, self._on_loss, self._on_sent = on_entry, on_loss, on_sent

        self._entries: list[Entry] = []
        self._payloads: list[Any] = []
        self._batched = 0
        self._queued: dict[Transfer, None] = {}  # the large payloads that wait to be received, in order
        self._receiving = 0  # the bytes of those that are being received
        self._receives: deque[Operation] = deque()
        for _ in range(_RECEIVES_AHEAD):
            self._receive_batch()

    def post(self, entry: Entry, payload: Any = None) -> None:
        """Add an entry to the batch. A small payload is contiguous, and must not change until the next `flush`."""
        self._entries.append(entry)
        cost = _ENTRY_COST
        if payload is not None:
            size = entry[-1]
            cost += size
            self._payloads.append(payload)
            if size % ALIGNMENT:
                self._payloads.append(_PADDING[-size % ALIGNMENT])
        self._batched += cost
        self.backlog += cost
        if self._batched >= _BATCH:
            self.flush()

    def flush(self) -> None:
        if not self._entries:
            return
        cost = self._batched
        op = self._pack()
        self.loop.start(op, math.inf, lambda: self._batch_sent(op, cost))

    def send_last(self, entry: Entry, timeout: float) -> Operation:
        """Send an entry and those before it, when the loop has stopped."""
        self._entries.append(entry)
        op = self._pack()
        self.loop.start(op, timeout, lambda: None)
        return op

    def _pack(self) -> Operation:
        text = json.dumps(self._entries, separators=(",", ":")).encode()
        padding = _PADDING[-(4 + len(text)) % ALIGNMENT]
        message = b"".join([len(text).to_bytes(4, "little"), text, padding, *self._payloads])
        self._entries, self._payloads, self._batched = [], [], 0
        return self.group._send(message, self.peer, 0)

    def _batch_sent(self, op: Operation, cost: int) -> None:
        if op.error:
            self.lose(op.error)
        self.note_sent(cost)

    def note_sent(self, size: int) -> None:
        self.backlog -= size
        self._on_sent()

    def queue_receive(self, transfer: "Transfer") -> None:
        self._queued[transfer] = None
        self._start_receives()

    def note_received(self, size: int) -> None:
        self._receiving -= size
        self._start_receives()

    def _start_receives(self) -> None:
        while self._queued and self._receiving < _RECEIVING:
            self.start_now(next(iter(self._queued)))

    def start_now(self, transfer: "Transfer") -> None:
        """Start a transfer, if it is still waiting for its turn."""
        if transfer in self._queued:
            del self._queued[transfer]
            self._receiving += transfer.memory.nbytes
            transfer.start()

    def _receive_batch(self) -> None:
        op = self.group._recv(self.peer, 0, None, None)
        self._receives.append(op)
        self.loop.start(op, math.inf, self._take_batches)

    def _take_batches(self) -> None:
        while self.is_open and self._receives[0].done:
            op = self._receives.popleft()
            if op.error:
                self._end(op.error)
                return
            self._receive_batch()
            self._unpack(op.result)

    def _unpack(self, message: bytearray) -> None:
        length = int.from_bytes(message[:4], "little")
        memory = np.frombuffer(message, np.uint8)
        offset = aligned(4 + length)
        for entry in json.loads(message[4 : 4 + length]):
            if not self.is_open:
                return
            size = entry[-1]
            if size > MAX_INLINE:
                self._on_entry(entry, None)
            else:
                self._on_entry(entry, memory[offset : offset + size])
                offset += size + -size % ALIGNMENT

    def lose(self, error: Error) -> None:
        """End the link for an error, but first take what has come: the other end may have said why it went."""
        self._take_batches()
        self._end(error)

    def _end(self, error: Error) -> None:
        if self.is_open:
            self.is_open = False
            self._on_loss(error)

    def departure(self, error: Error) -> Departure:
        """Return how the other end went, given the PeerLostError with which the link has ended."""
        return self.group._record.first_departure() or Departure(self.peer, f"was lost: {error}", False)

    def close(self) -> None:
        """Leave the group, which cancels whatever is in flight."""
        self.is_open = False
        self.group.close()

    def abandon(self) -> None:
        """Leave the group, without waiting for a daemon that is away to come back."""
        self.is_open = False
        self.loop.channel.abandon(self.group._record.number)


class Transfer:
    """A large payload on its way, in either direction. `on_end` is called once nothing touches `memory` any more.

    A worker whose call has timed out needs its memory back at once, and yet must not leave a push half made.
    So it can `detach` a transfer: that cancels the message, and both ends begin it again, the worker with a copy.
    """

    def __init__(
        self, link: Link, tag: int, memory: Array, is_send: bool, on_end: Callable[["Transfer"], object]
    ) -> None:
        self.memory = memory
        self.succeeded = False
        self.link, self._tag, self._is_send = link, tag, is_send
        self._on_end: Callable[[Transfer], object] | None = on_end
        self._is_detaching = self._is_cancelled = False
        if is_send:
            link.backlog += memory.nbytes
            self.start()
        else:
            link.queue_receive(self)

    def detach(self) -> None:
        if self._on_end and not self._is_detaching:
            self._is_detaching = True
            self._cancel_message()

    def cancel(self) -> None:
        self._is_cancelled = True
        self._cancel_message()

    def _cancel_message(self) -> None:
        self.link.start_now(self)  # so that every transfer ends in the same way
        self.link.loop.channel.cancel(self._op)

    def start(self) -> None:
        group, peer = self.link.group, self.link.peer
        self._op: Operation = (
            group._send(self.memory, peer, self._tag)
            if self._is_send
            else group._recv(peer, self._tag, self.memory, None)
        )
        self.link.loop.start(self._op, math.inf, self._ended)

    def _ended(self) -> None:
        error = self._op.error
        is_wanted = self.link.is_open and not self._is_cancelled
        if error and is_wanted and self._is_detaching:
            self._is_detaching = False
            self.memory = self.memory.copy() if self._is_send else np.empty_like(self.memory)
            self.start()
            self._release()
            return
        if isinstance(error, AbortedError) and is_wanted:  # the other end has detached
            self.start()
            return

        self.succeeded = not error
        if error and is_wanted:
            self.link.lose(error)
        if self._is_send:
            self.link.note_sent(self.memory.nbytes)
        else:
            self.link.note_received(self.memory.nbytes)
        self._release()

    def _release(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(self)
