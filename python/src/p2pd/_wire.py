"""Frames of the socket protocol. internal/proto is the twin of this file."""

from struct import Struct, pack, unpack_from

VERSION = 2
MAX_INLINE = 32 << 10
INLINE_BUDGET = 1 << 20
MAX_TINY = 512
COLLECTIVE_BUDGET = 256 << 10
MAX_META = 4 << 20
MAX_REASON = 2 << 10
STAGING_SIZE = 48 << 20
WORK_SIZE = 30 << 20
MAX_WORK_AREAS = 16
MAX_BLOCK = 1 << 48
ANY_SOURCE = OWN_RANK = -1

OK, CANCELLED, TIMED_OUT, MISMATCH, PEER_LOST, ABORTED, REFUSED, LIMIT, INVALID, FAILED = range(10)
TENSORS, SEND_STAGING, RECV_STAGING, WORK = range(4)
INLINE, STAGED, SHARED = range(3)
WELCOME, FATAL, DONE, MATCHED = range(64, 68)
ARRIVED, STAGE, RESULT, PULL, GONE, PARTING = range(69, 75)
(
    _HELLO,
    _MAP,
    _UNMAP,
    _JOIN,
    _LEAVE,
    _SEND,
    _RECV,
    _ACCEPT,
    _COPIED,
    _DELIVERED,
    _CANCEL,
    _STATUS,
    _BENCH,
    _COLLECTIVE,
    _PUSH,
    _ABSTAIN,
    _MEET,
    _PROFILE,
    _DOCTOR,
    _RESUME,
    _OBSERVE,
    _STORE,
    _MOVE,
    _RELEASE,
) = range(1, 25)

Place = tuple[int, int, int]
"""How a payload passes, and for SHARED its region and offset."""

LENGTH = Struct("<I")
OP = Struct("<Q")
_HEAD = Struct("<IB")
_OP_FRAME = Struct("<IBQ")
_SEND_FRAME = Struct("<IBQQiqQqBQqI")
_RECV_FRAME = Struct("<IBQQiq")
_COPIED_FRAME = Struct("<IBQq")
_INTS = Struct("<ii")
_MAP_BODY = Struct("<QqB")
_ACCEPT_BODY = Struct("<QBQq")
_DONE_BODY = Struct("<QBI")
_MATCHED_BODY = Struct("<QiQq?I")
_COLLECTIVE_HEAD = Struct("<QQQBBiqq")
_COLLECTIVE_TAIL = Struct("<BQqBQqQ?I")
_STAGE_BODY = Struct("<qqqq?")
_MOVE_BODY = Struct("<QQQqqq")
_GONE_BODY = Struct("<Qi?I")
_PARTING_BODY = Struct("<qI")
_NO_SIZES = bytes(3 * LENGTH.size)


def _frame(kind: int, *fields: bytes) -> bytes:
    body = b"".join(fields)
    return _HEAD.pack(len(body) + 1, kind) + body


def _bytes(field: bytes) -> bytes:
    return LENGTH.pack(len(field)) + field


def _text(field: str) -> bytes:
    return _bytes(field.encode(errors="backslashreplace"))


def as_sent(text: str) -> str:
    """Return the text that the daemon gets for this one."""
    return text.encode(errors="backslashreplace").decode()


def hello() -> bytes:
    return _frame(_HELLO, _text("p2pd"), _INTS.pack(VERSION, VERSION))


def map_region(region: int, size: int, use: int) -> bytes:
    return _frame(_MAP, _MAP_BODY.pack(region, size, use))


def unmap_region(region: int) -> bytes:
    return _frame(_UNMAP, OP.pack(region))


def join(op: int, rank: int, size: int, nonce: bytes, name: str, token: str) -> bytes:
    return _frame(_JOIN, OP.pack(op), _INTS.pack(rank, size), _bytes(nonce), _text(name), _text(token))


def resume(group: int, record: str) -> bytes:
    return _frame(_RESUME, OP.pack(group), _text(record))


def leave(group: int) -> bytes:
    return _frame(_LEAVE, OP.pack(group))


def send(op: int, group: int, dst: int, tag: int, seq: int, size: int, place: Place, meta: bytes, data: bytes) -> bytes:
    length = _SEND_FRAME.size + len(meta) + len(data)
    head = _SEND_FRAME.pack(length, _SEND, op, group, dst, tag, seq, size, *place, len(meta))
    return b"".join((head, meta, LENGTH.pack(len(data)), data))


def recv(op: int, group: int, src: int, tag: int) -> bytes:
    return _RECV_FRAME.pack(_RECV_FRAME.size - LENGTH.size, _RECV, op, group, src, tag)


def accept(op: int, place: Place) -> bytes:
    return _frame(_ACCEPT, _ACCEPT_BODY.pack(op, *place))


def copied(op: int, ticket: int) -> bytes:
    return _COPIED_FRAME.pack(_COPIED_FRAME.size - LENGTH.size, _COPIED, op, ticket)


def delivered(op: int) -> bytes:
    return _OP_FRAME.pack(_OP_FRAME.size - LENGTH.size, _DELIVERED, op)


def cancel(op: int, code: int, reason: str) -> bytes:
    return _frame(_CANCEL, OP.pack(op), bytes([code]), _text(reason[:MAX_REASON]))


def status(op: int, group: str) -> bytes:
    return _frame(_STATUS, OP.pack(op), _text(group))


def meet(op: int, node: str, addresses: list[str]) -> bytes:
    return _frame(_MEET, OP.pack(op), _text(node), _text(" ".join(addresses)))


def profile(op: int, request: str) -> bytes:
    return _frame(_PROFILE, OP.pack(op), _text(request))


def store(op: int, request: str) -> bytes:
    return _frame(_STORE, OP.pack(op), _text(request))


def move(op: int, handle: int, region: int, offset: int, length: int, slot: int) -> bytes:
    return _frame(_MOVE, _MOVE_BODY.pack(op, handle, region, offset, length, slot))


def release(handle: int) -> bytes:
    return _frame(_RELEASE, OP.pack(handle))


def collective(
    op: int,
    group: int,
    seq: int,
    agreed: tuple[int, ...],
    dtype: str,
    sizes: tuple[tuple[int, ...], ...],
    source: Place,
    target: Place,
    work: int,
    held: bool,
    data: bytes,
) -> bytes:
    """`agreed` is the kind, reduction, root, element and size. `sizes` is the blocks, the sends and the receives."""
    lists = b"".join(pack(f"<I{len(each)}q", len(each), *each) for each in sizes) if any(sizes) else _NO_SIZES
    head, tail = (
        _COLLECTIVE_HEAD.pack(op, group, seq, *agreed),
        _COLLECTIVE_TAIL.pack(*source, *target, work, held, len(data)),
    )
    return _frame(_COLLECTIVE, head, _text(dtype), lists, tail, data)


def push(op: int, data: bytes) -> bytes:
    return _frame(_PUSH, OP.pack(op), _bytes(data))


def abstain(group: int, seq: int, reason: str) -> bytes:
    return _frame(_ABSTAIN, OP.pack(group), OP.pack(seq), _text(reason[:MAX_REASON]))


# The parsers take a buffer and the position of a frame's body in it.


def parse_text(buffer: bytes, at: int) -> str:
    (length,) = LENGTH.unpack_from(buffer, at)
    return buffer[at + LENGTH.size : at + LENGTH.size + length].decode(errors="replace")


def parse_welcome(buffer: bytes, at: int) -> tuple[int, str, int, float]:
    """Return the version, the node, how many regions of tensors the client may map, and how long to wait if it dies."""
    version, length = _INTS.unpack_from(buffer, at)
    regions, grace = unpack_from("<iq", buffer, at + _INTS.size + length)
    return version, parse_text(buffer, at + LENGTH.size), regions, grace / 1000


def parse_gone(buffer: bytes, at: int) -> tuple[int, int, bool, str, bool]:
    """Return the group, the rank, whether it left of its own accord, the cause, and whether it is only cut off."""
    group, rank, orderly, length = _GONE_BODY.unpack_from(buffer, at)
    cause = parse_text(buffer, at + _GONE_BODY.size - LENGTH.size)
    return group, rank, orderly, cause, bool(buffer[at + _GONE_BODY.size + length])


def parse_parting(buffer: bytes, at: int) -> tuple[float, set[int], set[int]]:
    """Return how long to wait, the groups in which something pending may have begun, and those with doubtful sends."""
    wait, count = _PARTING_BODY.unpack_from(buffer, at)
    *unfinished, doubts = unpack_from(f"<{count}QI", buffer, at + _PARTING_BODY.size)
    doubtful = unpack_from(f"<{doubts}Q", buffer, at + _PARTING_BODY.size + count * OP.size + LENGTH.size)
    return wait / 1000, set(unfinished), set(doubtful)


def parse_done(buffer: bytes, at: int) -> tuple[int, str]:
    """Return the code and the text."""
    _, code, length = _DONE_BODY.unpack_from(buffer, at)
    return code, parse_text(buffer, at + _DONE_BODY.size - LENGTH.size) if length else ""


def parse_matched(buffer: bytes, at: int) -> tuple[int, int, int, bytes, bytes | None]:
    """Return the source, the number, the size, the description, and the data if it is inline."""
    _, src, seq, size, inline, meta_length = _MATCHED_BODY.unpack_from(buffer, at)
    meta = at + _MATCHED_BODY.size
    data = meta + meta_length + LENGTH.size
    return src, seq, size, buffer[meta : meta + meta_length], buffer[data : data + size] if inline else None


def parse_stage(buffer: bytes, at: int) -> tuple[int, int, int, int, bool]:
    """Return the ticket, the offset, the length, the slot, and whether to drain it."""
    return _STAGE_BODY.unpack_from(buffer, at + OP.size)


def parse_result(buffer: bytes, at: int) -> bytes:
    start = at + OP.size + LENGTH.size
    return buffer[start : start + LENGTH.unpack_from(buffer, at + OP.size)[0]]
