"""The file in which one server saves its state. It holds JSON and raw numbers, so reading it runs no code.

magic      8 bytes
format     4 bytes, little-endian
length     8 bytes, little-endian: that of the header
header     JSON
arrays     the bytes of each, in C order, with nothing between them
digest     32 bytes: the SHA-256 of all that is before it
"""

import contextlib
import hashlib
import io
import json
import os
import secrets
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import InvalidError
from .arrays import Array

# A file also depends on where layout.py cuts a key into shards and slices, so a change there needs a new format.
FORMAT = 1
_MAGIC = b"p2pd-kv\n"
_PREFIX = struct.Struct("<8sIQ")
_DIGEST_SIZE = hashlib.sha256().digest_size
_READ_SIZE = 1 << 20
_DESCRIPTORS = "/proc/self/fd"

# The temporary names of this process's drafts. Several workers may have a server save to one path at once.
_open_drafts: set[str] = set()


class Draft:
    """A file that is complete and on disk, but not in its place. What was at its path stays until `commit`.

    Until then it has no name, so that it goes if the process is killed. Some file systems, such as NFS, have no such
    files. There it has a hidden name, and one that is left behind is deleted by the next save to that path.
    """

    def __init__(self, path: Path, header: Any, arrays: Iterable[Array]) -> None:
        self.path = path
        self._temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        _delete_abandoned_drafts(path)

        nameless = _open_nameless(path.parent)
        self._is_nameless = nameless is not None
        self._file = nameless or self._temporary.open("xb")
        _open_drafts.add(self._temporary.name)
        try:
            _write(self._file, header, arrays)
        except BaseException:
            self.discard()
            raise

    def commit(self) -> None:
        try:
            if self._is_nameless:  # a link cannot replace a file, as a rename can
                _link(self._file, self._temporary)
            self._temporary.replace(self.path)
        finally:
            self.discard()
        # The file's new name, and that of a folder that was made for it, must outlast a power cut too.
        for folder in self.path.absolute().parents[:2]:
            with contextlib.suppress(PermissionError):  # a folder may be open to writing, but not to reading
                _sync_folder(folder)

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # after a write has failed, closing tries it again
            self._file.close()
        self._temporary.unlink(missing_ok=True)
        _open_drafts.discard(self._temporary.name)


def _delete_abandoned_drafts(path: Path) -> None:
    for draft in path.parent.glob(f".{path.name}.*.tmp"):
        if draft.name not in _open_drafts:
            with contextlib.suppress(OSError):  # it may be another user's
                draft.unlink()


def _open_nameless(folder: Path) -> io.BufferedWriter | None:
    """Return None if this system cannot make a file without a name, or could not give it one later."""
    if not os.path.isdir(_DESCRIPTORS):
        return None
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:
        return None
    return open(descriptor, "wb")


def _link(file: io.BufferedWriter, path: Path) -> None:
    # Python follows the symbolic link to the open file only if it is given a folder's descriptor.
    descriptors = os.open(_DESCRIPTORS, os.O_PATH)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=descriptors)
    finally:
        os.close(descriptors)
    os.fsync(file.fileno())  # its count of links has changed


def _write(file: io.BufferedWriter, header: Any, arrays: Iterable[Array]) -> None:
    digest = hashlib.sha256()

    def write(data: bytes | memoryview) -> None:
        digest.update(data)
        file.write(data)

    text = json.dumps(header).encode()
    write(_PREFIX.pack(_MAGIC, FORMAT, len(text)) + text)
    for array in arrays:
        write(_bytes_of(np.ascontiguousarray(array)))
    file.write(digest.digest())
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def read_header(file: io.BufferedReader) -> Any:
    """Check the whole file, so that no part of a damaged one is used. Return its header, and stop at its arrays."""
    prefix = file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
        raise InvalidError(f"{file.name} is damaged, or is not the checkpoint of a key-value server")
    _, version, length = _PREFIX.unpack(prefix)
    if version != FORMAT:
        raise InvalidError(f"{file.name} has format {version}, but this release of p2pd reads only format {FORMAT}")
    if not _is_intact(file):
        raise InvalidError(f"{file.name} is damaged or cut short: its checksum is wrong. Load an earlier checkpoint")

    file.seek(_PREFIX.size)
    return json.loads(file.read(length))


def _is_intact(file: io.BufferedReader) -> bool:
    digest = hashlib.sha256()
    size = file.seek(0, os.SEEK_END) - _DIGEST_SIZE
    file.seek(0)
    for offset in range(0, size, _READ_SIZE):
        digest.update(file.read(min(_READ_SIZE, size - offset)))
    return file.read() == digest.digest()


def read_array(file: io.BufferedReader, array: Array) -> None:
    """Fill a contiguous array with the file's next one."""
    if file.readinto(_bytes_of(array)) != array.nbytes:
        raise InvalidError(f"{file.name} is shorter than its header says")
