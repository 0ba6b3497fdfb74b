"""Which daemons serve a group: the deployed ones if all ranks reach one cluster, and otherwise the job's own."""

import base64
import logging
import os
import secrets
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._daemon import Daemon, connect
from .._errors import DaemonError, Error
from .._group import Group
from . import _private
from ._meeting import Meeting, name_ranks, pauses

# Deployed daemons that started with the job may not have heard of each other yet.
_GOSSIP_PATIENCE = 3.0
_KEY_SIZE = 32

# The groups of a process share a connection, which closes with the last of them.
_connections: "weakref.WeakValueDictionary[str, Daemon]" = weakref.WeakValueDictionary()


class Placement(NamedTuple):
    group: Group
    shares_hosts: bool  # some machine has several of its ranks


def form(meeting: Meeting, name: str) -> Placement:
    """Every rank of the group calls this."""
    deployed: list[Daemon] = []
    survey = meeting.decide(lambda: _survey(deployed), _conclude_survey)
    obstacle = survey["obstacle"]
    if not obstacle and len(survey["daemons"]) > 1:
        obstacle = meeting.decide(lambda: _unseen(deployed[0], survey["daemons"]), _first_obstacle)
    daemon = _private_daemon(meeting, obstacle, survey["keyless"]) if obstacle else deployed[0]
    left = max(0.0, meeting.deadline - time.monotonic())
    group = daemon.group(f"{name}-{meeting.id[:8]}", meeting.rank, meeting.size, token=survey["token"], timeout=left)
    return Placement(group, survey["shares_hosts"])


def _connection(socket: str, attach: Callable[[], Daemon]) -> Daemon:
    daemon = _connections.get(socket)
    if daemon is None or daemon._channel.ended:
        daemon = _connections[socket] = attach()
    return daemon


def _members(daemon: Daemon) -> dict[str, Any]:
    return {member["name"]: member for member in daemon.status()["members"]}


def _survey(deployed: list[Daemon]) -> dict[str, Any]:
    found: dict[str, Any] = {
        "machine": Path("/proc/sys/kernel/random/boot_id").read_text(),
        "keyless": not os.environ.get("P2PD_KEY_FILE", "").strip(),
        "obstacle": None,
    }
    named = os.environ.get("P2PD_SOCKET", "")
    try:
        deployed.append(daemon := _connection(named, connect))
        found["daemon"] = (daemon.node, _members(daemon)[daemon.node]["incarnation"])
    except DaemonError as error:
        if named:
            raise DaemonError(f"P2PD_SOCKET is set, but {error}") from None
        found["obstacle"] = "no daemon is listening" if "is listening" in str(error) else str(error)
    return found


def _conclude_survey(found: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "obstacle": _first_obstacle([rank["obstacle"] for rank in found]),
        "daemons": sorted({tuple(rank["daemon"]) for rank in found if "daemon" in rank}),
        "keyless": [number for number, rank in enumerate(found) if rank["keyless"]],
        "shares_hosts": len({rank["machine"] for rank in found}) < len(found),
        "token": secrets.token_hex(),
    }


def _first_obstacle(obstacles: list[str | None]) -> str | None:
    return next((f"rank {rank}: {obstacle}" for rank, obstacle in enumerate(obstacles) if obstacle), None)


def _unseen(daemon: Daemon, daemons: list[list[str]]) -> str | None:
    """Look for the very daemons that the ranks found, since two clusters may have nodes of one name."""
    for _ in pauses(time.monotonic() + _GOSSIP_PATIENCE):
        members = _members(daemon)
        unseen = [name for name, incarnation in daemons if members.get(name, {}).get("incarnation") != incarnation]
        if not unseen:
            return None
    return f"its node {daemon.node!r} is not in one cluster with another rank's node {unseen[0]!r}"


def _private_daemon(meeting: Meeting, obstacle: str, keyless: list[int]) -> Daemon:
    if 0 < len(keyless) < meeting.size:
        raise DaemonError(f"cannot form a p2pd group: P2PD_KEY_FILE is set, but not for {name_ranks(keyless)}")
    # Under no group's prefix, so that groups with no rank in common still share the daemons. The first offer stands.
    store: Any = getattr(meeting.store, "_underlying_non_prefix_store", meeting.store)
    job = store.compare_set("p2pd/job", "", secrets.token_hex(8)).decode()
    offer = base64.b64encode(secrets.token_bytes(_KEY_SIZE)).decode()
    key = store.compare_set("p2pd/key", "", offer) if keyless else None
    attached: list[Daemon] = []

    def attach() -> dict[str, Any]:
        attached.append(daemon := _connection(job, lambda: _private.attach(job, key)))
        return dict(_members(daemon)[daemon.node])

    seed = meeting.decide(attach, _choose_seed)
    if seed:
        meeting.decide(lambda: _private.introduce(attached[0], seed, meeting.deadline), lambda _: None)
    if meeting.rank == 0 and store.add("p2pd/announced", 1) == 1:
        _announce(job, obstacle, bool(keyless))
    return attached[0]


def _choose_seed(nodes: list[dict[str, Any]]) -> dict[str, Any] | None:
    incarnations = {node["name"]: node["incarnation"] for node in nodes}
    for node in nodes:
        if incarnations[node["name"]] != node["incarnation"]:
            raise Error(f"two hosts both call their node {node['name']!r}: unset P2PD_NAME, or give each its own")
    return nodes[0] if len(incarnations) > 1 else None


def _announce(job: str, obstacle: str, keyless: bool) -> None:
    key = (
        "Their key went through torch's store, so whoever can reach that store could join: P2PD_KEY_FILE avoids that"
        if keyless
        else "They use the key in P2PD_KEY_FILE"
    )
    logging.getLogger("p2pd").warning(
        "p2pd: this job runs its own daemon on each host, at %s (%s). %s.", _private.socket_of(job), obstacle, key
    )
