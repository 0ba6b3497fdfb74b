"""A soak's job of two ranks that send both ways at once, and cancel some of it."""

import random
import time
from typing import Any, NamedTuple

import p2pd

from .payloads import LARGEST, Payloads, Wrong, blank, copy_of, log_uniform

IN_FLIGHT, TAGS = 8, 3
VERDICT_TAG = -1
SCRIBBLE = 0xA5
DELIVERED, FAILED, UNKNOWN = b"delivered", b"failed", b"unknown"


class Message(NamedTuple):
    wanted: Any
    sends: bool
    buffer: Any  # None for a receive without out=
    future: p2pd.Future[Any]


def _post(group: p2pd.Group, payloads: Payloads, dice: random.Random, tag: int) -> Message:
    wanted = payloads.draw(dice, int(log_uniform(dice, 1, LARGEST)))
    source, peer = dice.randrange(2), 1 - group.rank
    from_shared, into_shared, has_out = (dice.random() < share for share in (0.5, 0.5, 0.7))
    if source == group.rank:
        tensor = copy_of(wanted, from_shared)
        return Message(wanted, True, tensor, group.isend(tensor, peer, tag))
    out = blank(len(wanted), wanted.dtype, into_shared) if has_out else None
    return Message(wanted, False, out, group.irecv(peer, tag, out=out))


def _finish(message: Message, payloads: Payloads) -> None:
    got = message.future.result()
    if not message.sends:
        payloads.verify("a message", got if message.buffer is None else message.buffer, message.wanted)


def _scribble(message: Message) -> None:
    """If the daemon still reads the buffer, the receiver sees this. If it still writes there, this does not last."""
    if message.buffer is not None:
        message.buffer[:] = SCRIBBLE


def _cancel(message: Message, payloads: Payloads) -> bytes:
    message.future.cancel()
    try:
        _finish(message, payloads)
    except (p2pd.CancelledError, p2pd.AbortedError) as error:
        payloads.cancelled += 1
        return UNKNOWN if message.sends and "not known" in str(error) else FAILED
    return DELIVERED


def _race(group: p2pd.Group, payloads: Payloads, dice: random.Random) -> Message:
    """One end cancels at some moment and says how that ended. The other end must have the same outcome."""
    message = _post(group, payloads, dice, tag=TAGS + dice.getrandbits(48))
    canceller, delay, peer = dice.randrange(2), log_uniform(dice, 1e-5, 0.03), 1 - group.rank
    if canceller == group.rank:
        time.sleep(delay)
        verdict = _cancel(message, payloads)
        _scribble(message)
        group.send(verdict, peer, VERDICT_TAG)
        return message
    verdict = bytes(group.recv(peer, VERDICT_TAG))
    if verdict == DELIVERED:
        _finish(message, payloads)
    elif _cancel(message, payloads) == DELIVERED and verdict == FAILED:
        raise Wrong(f"a cancelled message of {len(message.wanted)} bytes failed at one end only")
    _scribble(message)
    return message


def step(group: p2pd.Group, payloads: Payloads, dice: random.Random) -> None:
    group.barrier()
    messages = [_post(group, payloads, dice, dice.randrange(TAGS)) for _ in range(dice.randint(1, IN_FLIGHT))]
    raced = [_race(group, payloads, dice)] if dice.random() < 0.5 else []
    for message in messages:
        _finish(message, payloads)
        _scribble(message)
    for message in messages + raced:
        if message.buffer is not None and (message.buffer != SCRIBBLE).any():
            raise Wrong(f"a buffer of {len(message.wanted)} bytes was written after its operation had ended")
