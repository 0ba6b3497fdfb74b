"""How the ranks of a group come to share secrets, though anyone on the network may read torch's store.

A group takes its secrets from the first of these that it has:

1. The default group, if that is p2pd's. Nothing is exchanged, so a job is open to a writer only while it starts.
2. P2PD_KEY_FILE. Nothing is exchanged, so a writer gains nothing either.
3. An exchange. Each rank puts a new public key in the store, and one rank seals fresh secrets to each of them.

A rank chooses by what it knows itself and never by what the store says, or a writer could force an exchange.
"""

import base64
import contextlib
import dataclasses
import hashlib
import hmac
import os
import secrets
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._errors import DaemonError, Error
from .._torch_internals import Store, default_store, root_of
from ._command import JobCommand
from ._meeting import Meeting, name_ranks

_SIZE = 32
_NAME_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class Secrets:
    seed: bytes = dataclasses.field(repr=False)  # every token derives from it
    key: bytes | None = dataclasses.field(repr=False)  # of the job's own daemons, unless they read P2PD_KEY_FILE
    job: str  # the public name of those daemons

    def token(self, meeting: Meeting) -> str:
        return _derive(self.seed, f"token {meeting.id}")

    def fingerprint(self, meeting: Meeting) -> str:
        """Return what shows that two ranks have the same secrets, and nothing else about them."""
        return _derive(self.seed, f"fingerprint {meeting.id}")


# Those of the last default group that was p2pd's.
_of_default_group: list[Secrets] = []


def is_under_run() -> bool:
    return bool(os.environ.get("P2PD_RUN"))


def fresh_key() -> bytes:
    return secrets.token_bytes(_SIZE)


def public_name(secret: bytes, purpose: str) -> str:
    return _derive(secret, f"name {purpose}")[:_NAME_LENGTH]


def common_name(store: Store) -> str:
    """Return a name on which all of a job's groups agree, even those with no rank in common. The first offer stands."""
    offered = root_of(store).compare_set("p2pd/job", "", secrets.token_hex())
    # Hashed, so that a writer cannot choose a name that came from another job's secrets.
    return hashlib.sha256(offered).hexdigest()[:_NAME_LENGTH]


def name_on_this_host(meeting: Meeting) -> str:
    """Return the common name, and after a dot what sets it apart from that of any job with another store.

    A daemon gives its key to whoever has this name, and the common name alone is one that a writer can copy.
    """
    location = repr(_location(meeting.store)).encode()
    return f"{common_name(meeting.store)}.{hashlib.sha256(location).hexdigest()[:_NAME_LENGTH]}"


def already_known(meeting: Meeting, spans_jobs: bool) -> list[Secrets]:
    """Return the secrets that this rank has with no exchange. A key file gives several while its key is rotated."""
    if _of_default_group and not spans_jobs and _is_within_default_group(meeting):
        return list(_of_default_group)
    if not os.environ.get("P2PD_KEY_FILE", "").strip():
        return []

    with contextlib.closing(JobCommand("derive")) as command:
        seeds = [base64.b64decode(seed) for seed in command.read()]
    job = common_name(meeting.store)
    return [Secrets(seed, None, public_name(seed, job)) for seed in seeds]


def remember(chosen: Secrets) -> None:
    """Keep the default group's secrets for its subgroups."""
    _of_default_group[:] = [chosen]


def forget() -> None:
    _of_default_group.clear()


def common_fingerprint(fingerprints: list[list[str]]) -> str | None:
    """Given those of each rank's known secrets, return one that all ranks have, or None if no rank has any."""
    lacking = [rank for rank, held in enumerate(fingerprints) if not held]
    if len(lacking) == len(fingerprints):
        return None
    if lacking:
        raise Error(f"P2PD_KEY_FILE is set, but not for {name_ranks(lacking)}", rank=lacking[0])

    common = fingerprints[0]
    for rank, held in enumerate(fingerprints):
        common = [fingerprint for fingerprint in common if fingerprint in held]
        if not common:
            raise Error(f"rank {rank} has another key in P2PD_KEY_FILE than the ranks before it", rank=rank)
    return common[0]


def choose(known: list[Secrets], fingerprint: str | None, meeting: Meeting) -> Secrets:
    for candidate in known:
        if candidate.fingerprint(meeting) == fingerprint:
            return candidate
    raise DaemonError("cannot form a p2pd group: what its ranks agreed on was changed in torch's store")


class Exchange:
    """One rank's part in dealing fresh secrets. Its private key is in a process of its own, and ends with that."""

    def __init__(self) -> None:
        self._command = JobCommand("exchange")
        self._dealt = b""

    def run(self, meeting: Meeting, dealer: int, key_of_dealer: Callable[[], bytes]) -> tuple[bytes, bytes]:
        """Return a fresh seed and the dealer's key. Every rank of the group calls this."""

        def seal(public_keys: list[str]) -> Any:
            self._dealt = secrets.token_bytes(_SIZE) + key_of_dealer()
            secret = base64.b64encode(self._dealt).decode()
            return self._command.ask({"context": meeting.id, "secret": secret, "recipients": public_keys})

        sealed = meeting.deal(dealer, self._command.read, seal)
        if meeting.rank != dealer:
            self._dealt = base64.b64decode(self._command.ask({"context": meeting.id, "sealed": sealed}))
        return self._dealt[:_SIZE], self._dealt[_SIZE:]

    def close(self) -> None:
        self._command.close()


def _derive(secret: bytes, purpose: str) -> str:
    return hmac.digest(secret, f"p2pd {purpose}".encode(), "sha256").hex()


def _is_within_default_group(meeting: Meeting) -> bool:
    """A group with a store of its own, such as one of trainers and inference workers, reaches beyond the job."""
    if not dist.is_initialized():
        return False
    # Under `p2pd run` the default group goes by another name, and `_run.py` sees to it that the secrets are its own.
    if ":p2pd" not in dist.get_backend_config() and not is_under_run():
        return False
    return _location(meeting.store) == _location(default_store())


def _location(store: Store) -> list[Any]:
    """Stores cannot be compared as objects, because splitting a group clones its store."""
    return [getattr(root_of(store), name, None) for name in ("host", "port", "path")]
