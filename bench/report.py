"""What a comparison prints, and the results file that it can keep."""

import contextlib
import json
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from contenders import Contender


def _processor_ticks() -> tuple[int, int]:
    """Return all of them, and those that the hypervisor gave to someone else."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return sum(ticks), ticks[7]


def _release(text: str) -> str:
    return str(re.findall(r"\d+\.\d+", text)[0])


def _machine() -> str:
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    commands = {"Go": "go version", "Open MPI": "mpirun --version", "iperf3": "iperf3 --version"}
    versions = {"Linux": platform.release(), "PyTorch": metadata.version("torch")}
    versions |= {name: subprocess.check_output(command.split(), text=True) for name, command in commands.items()}
    software = ", ".join(f"{name} {_release(text)}" for name, text in versions.items())
    return f"{len(os.sched_getaffinity(0))} cores of {model[0]}; {software}"


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


class Report:
    def __init__(self, results: Path | None) -> None:
        self._results = results
        self._missed: list[str] = []
        self._name = ""
        self._case: dict[str, Any] = {}

    @contextlib.contextmanager
    def case(self, name: str) -> Iterator[None]:
        self._name, self._case = name, {"machine": _machine()}
        print(f"\n{name}", flush=True)
        ticks, stolen = _processor_ticks()
        yield
        ticks_after, stolen_after = _processor_ticks()
        share = self._case["stolen"] = round((stolen_after - stolen) / (ticks_after - ticks), 2)
        print(f"  ({share:.0%} of processor time was stolen)", flush=True)
        if self._results:
            earlier = json.loads(self._results.read_bytes()) if self._results.exists() else {}
            text = json.dumps(earlier | {name: self._case}, indent=1, ensure_ascii=False)
            self._results.write_text(text + "\n", encoding="utf-8")

    def _keep(self, kind: str, **row: object) -> None:
        self._case.setdefault(kind, []).append(row)

    def speeds(self, contenders: Mapping[str, Contender]) -> None:
        for name, c in contenders.items():
            print(f"  {name:34} {c.speed:6.2f} Gbit/s  ({min(c.speeds):.2f} to {max(c.speeds):.2f})  {c.congestion}")
            spread = f"{min(c.speeds):.3g} to {max(c.speeds):.3g}"
            self._keep("figures", name=name, value=_rounded(c.speed), unit="Gbit/s", range=spread, flows=c.congestion)

    def figure(self, name: str, value: float, unit: str) -> None:
        print(f"  {name:34} {value:6.3g} {unit}")
        self._keep("figures", name=name, value=_rounded(value), unit=unit)

    def point(self, work: str, size: int, seconds: Mapping[str, float]) -> None:
        print(f"  {work} {size:10} B, ms: " + "; ".join(f"{n} {s * 1e3:.4g}" for n, s in seconds.items()), flush=True)
        self._keep("points", work=work, bytes=size, seconds={name: _rounded(s) for name, s in seconds.items()})

    def at_least(self, name: str, value: float, target: float) -> None:
        self._judge(name, value, f"≥ {target:g}", value >= target)

    def at_most(self, name: str, value: float, target: float) -> None:
        self._judge(name, value, f"≤ {target:g}", value <= target)

    def _judge(self, name: str, value: float, target: str, met: bool) -> None:
        print(f"  {'ok  ' if met else 'MISS'} {name:50} {value:7.2f}  target {target}", flush=True)
        self._keep("targets", name=name, value=_rounded(value), target=target, met=met)
        if not met:
            self._missed.append(f"{self._name}: {name}")

    def conclude(self) -> int:
        """Return the exit status."""
        print("\nMissed: " + "; ".join(self._missed) if self._missed else "\nEvery target was met.")
        return 1 if self._missed else 0
