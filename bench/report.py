"""What a comparison prints."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from contenders import Contender


def _processor_ticks() -> tuple[int, int]:
    """Return all of them, and those that the hypervisor gave to someone else."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return sum(ticks), ticks[7]


class Report:
    def __init__(self) -> None:
        self._missed: list[str] = []
        self._case = ""

    @contextlib.contextmanager
    def case(self, name: str) -> Iterator[None]:
        self._case = name
        print(f"\n{name}", flush=True)
        ticks, stolen = _processor_ticks()
        yield
        ticks_after, stolen_after = _processor_ticks()
        print(f"  ({(stolen_after - stolen) / (ticks_after - ticks):.0%} of processor time was stolen)", flush=True)

    def speeds(self, contenders: Mapping[str, Contender]) -> None:
        for name, c in contenders.items():
            print(f"  {name:34} {c.speed:6.2f} Gbit/s  ({min(c.speeds):.2f} to {max(c.speeds):.2f})  {c.congestion}")

    def figure(self, name: str, value: float, unit: str) -> None:
        print(f"  {name:34} {value:6.3g} {unit}")

    def at_least(self, name: str, value: float, target: float) -> None:
        self._judge(name, value, f">= {target:g}", value >= target)

    def at_most(self, name: str, value: float, target: float) -> None:
        self._judge(name, value, f"<= {target:g}", value <= target)

    def _judge(self, name: str, value: float, target: str, met: bool) -> None:
        print(f"  {'ok  ' if met else 'MISS'} {name:50} {value:7.2f}  target {target}", flush=True)
        if not met:
            self._missed.append(f"{self._case}: {name}")

    def conclude(self) -> int:
        """Return the exit status."""
        print("\nMissed: " + "; ".join(self._missed) if self._missed else "\nEvery target was met.")
        return 1 if self._missed else 0
