"""Arrays that call back as libp2pd copies them, so that a test can act in the middle of a copy."""

import ctypes

from p2pd import _native, _payload
from p2pd._piece import StridedPiece


class Hooked(StridedPiece):
    """Stands for a dense array. The library's thread calls the hook after each range that it copies."""

    dense = True

    def __init__(self, array, hook):
        plain = _payload.piece_of(array, False)
        shape, itemsize = plain.entry[2], plain.form.itemsize
        assert len(shape) == 1
        super().__init__(plain.form, plain, plain.address, (itemsize,))
        self.hook = hook

    def copier(self):
        return ctypes.cast(copy, ctypes.c_void_p).value, id(self)


@_native.COPIER
def copy(piece, offset, length, host, to_host):
    ends = (host, piece.address + offset)
    ctypes.memmove(*(ends if to_host else reversed(ends)), length)
    piece.hook()
    return True
