"""The soak's only way to let time pass: while it waits, it watches for errors, deaths and hangs."""

import contextlib
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from netlab import Cluster

from .jobs import STARTUP, Failure, Job

# Above the daemons' grace of 30 s, the longest that any of the faults may hold an operation up.
HANG = 45
# The first step to end after a fault may have met none of it, and a worker may take the next from its own node.
STEPS_TO_RECOVER = 3
_POLL = 0.02


class Watch:
    def __init__(self, cluster: Cluster, jobs: Sequence[Job], verbose: bool) -> None:
        self.cluster, self.jobs, self._verbose = cluster, jobs, verbose
        self.events: list[str] = []
        self._start = self._expected_since = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def note(self, event: str) -> None:
        self.events.append(f"{time.strftime('%H:%M:%S')} {self.elapsed:7.1f} s  {event}")
        if self._verbose:
            print(self.events[-1], flush=True)

    def until(self, condition: Callable[[], bool], what: str, within: float = HANG) -> None:
        deadline = time.monotonic() + within
        while True:
            met = condition()
            self._check()
            if met:
                return
            if time.monotonic() > deadline:
                raise Failure(f"hang: waited {within:g} s for {what}")
            time.sleep(_POLL)

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() >= end, "the clock", seconds + 1)

    def excuse_silence(self) -> None:
        self._expected_since = time.monotonic()

    def recover(self, jobs: Sequence[Job]) -> None:
        """Begin again those that fail, and wait until all take steps. From then on no error is excused."""
        before = {trainer: trainer.counts["steps"] for job in jobs for trainer in job.trainers}

        def running(job: Job) -> bool:
            job.replace_killed()
            if job.idle:
                job.check()
                self.note("\n    ".join([f"{job.name} begins", *(": ".join(t.error) for t in job.trainers if t.error)]))
                job.begin()
                before.update({trainer: trainer.counts["steps"] for trainer in job.trainers})
                if len(job.hosts) > 1:  # a group that has formed after the fault has no excuse
                    job.excused = set()
            stepped = all(t.counts["steps"] >= before.get(t, 0) + STEPS_TO_RECOVER for t in job.trainers)
            return stepped and not any(trainer.error for trainer in job.trainers)

        self.until(lambda: sum(map(running, jobs)) == len(jobs), "every job to go on", STARTUP + 2 * HANG)
        self.note(f"{len(jobs)} jobs go on")
        for job in jobs:
            job.excused = set()

    def _check(self) -> None:
        for host, daemon in self.cluster.daemons.items():
            if daemon.poll() is not None:
                raise Failure(f"the daemon of h{host} exited with status {daemon.returncode}")
        for job in self.jobs:
            job.check()
            for trainer in job.trainers:
                if not trainer.idle and time.monotonic() > max(trainer.heard, self._expected_since) + HANG:
                    raise Failure(f"hang: {trainer.name} has taken no step for {HANG} s")

    def keep_evidence(self, folder: Path) -> None:
        """Write the faults, each status, and the logs with every stack. That ends the daemons."""
        cluster, lab = self.cluster, self.cluster.lab
        (folder / "events.txt").write_text("\n".join(self.events) + "\n")
        for host in cluster.daemons:
            with (folder / f"status-h{host}.json").open("w") as file, contextlib.suppress(subprocess.TimeoutExpired):
                command = [str(lab.binary), "status", "--json", f"--socket={cluster.socket(host)}"]
                subprocess.run(command, stdout=file, stderr=file, timeout=5, check=False)
        for job in self.jobs:
            for trainer in job.trainers:
                trainer.process.send_signal(signal.SIGUSR1)
        for daemon in cluster.daemons.values():
            daemon.send_signal(signal.SIGQUIT)
        time.sleep(1)
        for log in lab.folder.glob("*.log"):
            shutil.copy(log, folder)
