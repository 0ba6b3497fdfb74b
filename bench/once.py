"""Time a few contenders at a few sizes, for tuning. It judges nothing. Needs root.

bench/once.py open send 4 64K 1M --with torch,gloo --flag=--encrypt=false
bench/once.py cloud send 1M 4M --with go,gloo-tuned
bench/once.py open all_reduce 256M --with go-shared --flag=--encrypt=false
bench/once.py open send 1M --with go-shared,gloo --first
"""

import argparse
import itertools
import statistics
from pathlib import Path

from contenders import Iperf, Job
from go_ranks import ROOT, Probe
from middle_sizes import first_round
from netlab import Cluster, Lab
from pytorch import beside_python
from sweep import BACKEND, GO, GO_SHARED, PYTHON, TORCH, TUNINGS, contender, take_turns
from tables import WORKS, size_name
from torch_sizes import TURN_SECONDS

NAMES = {
    "python": PYTHON,
    "torch": BACKEND,
    "go": GO,
    "go-shared": GO_SHARED,
    "gloo": "Gloo",
    "gloo-tuned": "Gloo, tuned",
    "mpi": "Open MPI",
    "mpi-tuned": "Open MPI, tuned",
}
# A send with isend and wait, and an asynchronous all-reduce while one rank runs Python.
TORCH_WORKS = ("isend", "overlap")
PROBES = {"probe-plain": "plain", "probe-tls": "tls", "probe-records": "records"}


def size(text: str) -> int:
    shift = {"K": 10, "M": 20, "G": 30}.get(text[-1:], 0)
    return int(text[:-1] if shift else text) << shift


def _arguments() -> argparse.Namespace:
    choices = ", ".join([*NAMES, *PROBES])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profile", choices=[*TUNINGS, "long", "wide"])
    parser.add_argument("work", choices=[*WORKS, *TORCH_WORKS])
    parser.add_argument("sizes", nargs="+", type=size, metavar="SIZE", help="bytes, or a number with K, M or G")
    parser.add_argument("--with", dest="names", default="go", metavar="NAME,...", help=choices)
    parser.add_argument("--iperf", action="store_true", help="also run iperf3")
    parser.add_argument("--first", action="store_true", help="time the first transfer of a new job on new daemons")
    parser.add_argument("--flag", action="append", default=[], help="a flag for the daemons; may be repeated")
    parser.add_argument("--binary", type=Path, default=ROOT / "bin" / "p2pd")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()

    args.names = args.names.split(",")
    for name in args.names:
        if name not in NAMES and name not in PROBES:
            parser.error(f"there is no contender {name!r}: choose from {choices}")
        if name in PROBES and args.work != "send":
            parser.error("the probe only sends")
        if args.work in TORCH_WORKS and name not in ("torch", "gloo"):
            parser.error(f"{args.work} runs only with torch and gloo")
        if name.endswith("-tuned") and args.profile not in TUNINGS:
            parser.error(f"the peers have no tuning for {args.profile}")
    return args


def _start(name: str, cluster: Cluster, work: str) -> Job:
    if name in PROBES:
        return Probe(cluster.lab, PROBES[name])
    daemons = None if name == "gloo" else cluster
    if work == "isend":
        return Job(cluster.lab, daemons, TORCH, "--isend")
    if work == "overlap":
        return beside_python(cluster.lab, daemons)
    return contender(NAMES[name], cluster, work)


def _first(name: str, length: int, lab: Lab, args: argparse.Namespace) -> float:
    cluster = Cluster(lab, *args.flag).start()
    return first_round(_start(name, cluster, args.work), cluster, length)


def _show(name: str, length: int, seconds: float, gloo: float | None = None) -> None:
    line = f"{size_name(length):>11}  {name:14} {seconds * 1e3:10.3f} ms {length * 8 / seconds / 1e9:7.2f} Gbit/s"
    print(line + (f" {gloo / seconds:6.2f} of Gloo's speed" if gloo else ""), flush=True)


def main() -> None:
    args = _arguments()
    with Lab(args.profile, args.binary, loss=0.001) as lab:
        if args.first:
            for length, name in itertools.product(args.sizes, args.names):
                _show(name, length, statistics.median(_first(name, length, lab, args) for _ in range(args.turns)))
        else:
            cluster = Cluster(lab, *args.flag).start()
            jobs = {name: _start(name, cluster, args.work) for name in args.names}
            for length in args.sizes:
                times = take_turns(jobs, length, args.turns, TURN_SECONDS)
                for name, seconds in times.items():
                    _show(name, length, seconds, None if name == "gloo" else times.get("gloo"))
            for job in jobs.values():
                job.stop()

        if args.iperf:
            iperf = Iperf(lab, rails=tuple(range(1, lab.rails + 1)))
            iperf.take_turn()
            print(f"iperf3: {iperf.speed:.2f} Gbit/s")


if __name__ == "__main__":
    main()
