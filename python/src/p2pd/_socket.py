"""Finding the daemon's socket, and saying hello."""

import os
import socket
import struct
from typing import NamedTuple

from . import _jobs, _lifeline, _wire
from ._arguments import DEFAULT_TIMEOUT
from ._errors import DaemonError

_SYSTEM_SOCKET = "/run/p2pd/p2pd.sock"
_CREDENTIALS = struct.Struct("iII")
_MAX_WELCOME = 4096
_LEAST_TIMEOUT = 0.001  # to a socket, 0 means non-blocking


class Attached(NamedTuple):
    """A connection that the daemon has welcomed."""

    connection: socket.socket
    path: str
    node: str
    regions: int  # of tensors, that it may map
    grace: float  # for how long to wait for the daemon if it dies


class RefusalError(DaemonError):
    """The daemon has answered, and will not have this client."""


def _user_sockets() -> list[str]:
    paths = [f"/tmp/p2pd-{os.getuid()}/p2pd.sock", f"/run/user/{os.getuid()}/p2pd/p2pd.sock"]  # noqa: S108
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        paths.insert(0, os.path.join(runtime, "p2pd", "p2pd.sock"))
    return list(dict.fromkeys(paths))


def dial(path: str, own: bool, timeout: float) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    connection.settimeout(timeout)
    try:
        connection.connect("\0" + path[1:] if path.startswith("@") else path)
        _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    except OSError as error:
        connection.close()
        if own or isinstance(error, (FileNotFoundError, ConnectionRefusedError)):
            return None
        if isinstance(error, PermissionError):
            raise DaemonError(
                f'permission denied at {path}: this user must be in the socket\'s group, usually "p2pd"'
            ) from None
        raise DaemonError(f"cannot connect to {path}: {error}") from None
    if own and uid != os.getuid():  # anyone can make a folder in /tmp, or take an abstract name
        connection.close()
        return None
    return connection


def _greet(connection: socket.socket) -> tuple[str, int, float]:
    _lifeline.send(connection, _wire.hello())
    with connection.makefile("rb") as stream:
        length = int.from_bytes(stream.read(_wire.LENGTH.size), "little")
        frame = stream.read(length) if length <= _MAX_WELCOME else b""
    if frame[:1] == bytes([_wire.FATAL]):
        reason = _wire.parse_text(frame, 1)
        if reason.endswith("and the daemon 1 to 1"):  # later daemons give this advice themselves
            reason += ": upgrade the daemon"
        raise ConnectionAbortedError(reason)
    if frame[:1] != bytes([_wire.WELCOME]):
        raise ConnectionError("it does not speak p2pd's protocol")
    return _wire.parse_welcome(frame, 1)[1:]


def attach(named: str | None, timeout: float) -> Attached:
    timeout = min(max(timeout, _LEAST_TIMEOUT), DEFAULT_TIMEOUT)
    named = named or os.environ.get("P2PD_SOCKET")
    paths = [os.path.expanduser(named)] if named else [*_user_sockets(), _SYSTEM_SOCKET]
    for path in paths:
        if connection := dial(path, path.startswith("@") if named else path != _SYSTEM_SOCKET, timeout):
            try:
                return Attached(
                    connection, path if path.startswith("@") else os.path.abspath(path), *_greet(connection)
                )
            except (OSError, struct.error) as error:
                connection.close()
                cause = "it does not answer" if isinstance(error, TimeoutError) else error
                kind = RefusalError if isinstance(error, ConnectionAbortedError) else DaemonError
                raise kind(f"the daemon at {path} did not accept this client: {cause}") from None
    raise DaemonError(
        f"no p2pd daemon is listening at {' or '.join(paths)}: "
        "start one with `p2pd serve`, or set P2PD_SOCKET to its socket" + ("" if named else _jobs.hint())
    )
