"""What to tell a worker that may be looking for a job's weights in the wrong place. See internal/proto/jobs.go."""

from pathlib import Path

_PREFIX = b"@p2pd-"
_MAX_NAMED = 4


def sockets() -> list[str]:
    """Return those of jobs' own daemons in this network namespace, whoever owns them."""
    try:
        table = Path("/proc/net/unix").read_bytes()
    except OSError:  # some sandboxes hide it
        return []
    return sorted({word.decode(errors="replace") for word in table.split() if word.startswith(_PREFIX)})


def hint() -> str:
    """Return the end of a message, or nothing if no job's own daemon runs on this host."""
    found = sockets()
    if not found:
        return ""
    return (
        f"; a job on this host runs its own daemon, at {', '.join(found[:_MAX_NAMED])}, "
        "and no other cluster sees what is published there; "
        "to fetch that while the job runs, set P2PD_SOCKET to that socket, as the job's user; "
        "for workers outside the job, run `p2pd serve` on its hosts and on theirs, as one cluster, "
        "and publish through connect()"
    )
