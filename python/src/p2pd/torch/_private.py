"""A job's own daemon on this host.

Its socket is abstract: that is one per network namespace, lets only one of several starters win, and is no file.
"""

import base64
import contextlib
import os
import socket
import struct
import subprocess
import threading
import time
from typing import Any

from .._daemon import Daemon, connect
from .._errors import DaemonError, PeerLostError
from .._patience import Patience
from . import _command
from ._meeting import retries

# How long a socket or port may stay taken: by a daemon that another rank is starting, or by one that is ending.
_TAKEN_PATIENCE = 5.0
# A seed that hundreds of hosts join at once turns some away.
_INTRODUCTION_PATIENCE = 10.0
# The daemon gives up each attempt after this long.
_INTRODUCTION_ATTEMPT = 5.0
_STDERR = 2
_CREDENTIALS = struct.Struct("iII")  # struct ucred: a process, its user and its group


def socket_of(job: str) -> str:
    return f"@p2pd-{job}"


def attach(job: str, key: bytes | None, share_key: bool = False) -> Daemon:
    """Connect to the job's daemon, and first start it if no other rank has. Without a key it reads P2PD_KEY_FILE."""
    for _ in retries(Patience(_TAKEN_PATIENCE)):
        with contextlib.suppress(DaemonError):
            return connect(socket_of(job))
        failure = _start(job, key, share_key)
        if failure and "address already in use" not in failure:
            break
        try:
            return connect(socket_of(job))
        except DaemonError as error:
            failure = failure or str(error)
    raise DaemonError(f"cannot start this job's own daemon: {failure}")


def shared_key(job: str) -> bytes | None:
    """Return the key of the job's daemon, if one runs on this host and was started to share it."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answer:
        connection.settimeout(_command.TIMEOUT)
        try:
            connection.connect(f"\0p2pd.key-{job}")
            # Anyone can take an abstract name.
            is_ours = _user_behind(connection) == os.getuid()
            line = answer.readline() if is_ours and _command.await_output(connection) else b""
        except OSError:  # there is no such daemon, or it is ending
            return None
    return base64.b64decode(line) or None


def _user_behind(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def introduce(daemon: Daemon, seed: dict[str, Any], deadline: float) -> None:
    """Make the daemon join the node that `seed` describes."""
    for _ in retries(Patience(_INTRODUCTION_PATIENCE, longest_turn=_INTRODUCTION_ATTEMPT), deadline):
        try:
            timeout = max(deadline - time.monotonic(), _INTRODUCTION_ATTEMPT)
            return daemon._channel.meet(seed["name"], seed["gossip"], f"node {daemon.node!r}", timeout)
        except PeerLostError as error:
            failure = error
    raise DaemonError(f"{failure}; behind a firewall, set P2PD_LINK_PORT and P2PD_GOSSIP_PORT to ports that are open")


def _start(job: str, key: bytes | None, share_key: bool) -> str:
    """Return why it could not start, or nothing once it is ready. It logs to this process's standard error."""
    command = [_command.binary(), "serve", f"--private={job}"]
    if key:
        command.append("--key-file=/dev/stdin")
    if share_key:
        command.append("--share-key")
    key_out, key_in = os.pipe()
    with open(key_in, "wb") as pipe:
        pipe.write(base64.b64encode(key or b""))
    ours, theirs = socket.socketpair()
    with ours, ours.makefile(errors="replace") as complaint:
        try:
            with theirs, open(key_out, "rb") as stdin:
                # In a session of its own, so that what ends this rank does not end it.
                process = subprocess.Popen(
                    command, stdin=stdin, stdout=_STDERR, stderr=theirs.fileno(), start_new_session=True
                )
        except OSError as error:
            return f"{error}: {_command.REMEDY}"
        threading.Thread(target=process.wait, name="p2pd reaper", daemon=True).start()
        if not _command.await_output(ours):
            process.kill()
            return f"{command[0]} was not ready after {_command.TIMEOUT:g} s"
        return complaint.read().strip().removeprefix("p2pd: ")
