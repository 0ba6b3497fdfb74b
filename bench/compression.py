"""What compression gains on real weights, and what it costs where it cannot gain."""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import model
from contenders import Job
from netlab import Cluster, Lab
from report import Report
from speed import measure

OFF = "--compress=off"
# The cost is far below the noise of one turn, so it takes many short ones.
PAIRS_PER_TURN = 30


def real_weights(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        lab.limit("1gbit")
        auto, off = Cluster(lab).start(), Cluster(lab, OFF).start()
        for label, dtype, most in (("bf16", torch.bfloat16, 0.7), ("fp32", torch.float32, 0.86)):
            weights, path = model.weights(dtype), lab.folder / f"{label}.safetensors"
            save_file(weights, path)
            jobs = {
                f"{label}, {mode}": Job(lab, cluster, f"--weights={path}", size=model.size(weights))
                for mode, cluster in (("auto", auto), ("off", off))
            }
            with_auto, without = measure(jobs, turns, report).values()
            first, *later = jobs[f"{label}, auto"].wire_shares
            report.figure(f"{label}, on the wire in the warm-up", first, "")
            report.at_most(f"{label}, bytes on the wire / tensors' bytes", statistics.median(later), most)
            if dtype == torch.bfloat16:
                report.at_least("bf16, speed of auto / off", with_auto / without, 1.3)


def _loss(lab: Lab, flags: list[str], options: list[str], size: int, pairs: int) -> float:
    """Return the throughput that auto loses to off, in percent: the median over neighbouring turns."""
    clusters = Cluster(lab, *flags).start(), Cluster(lab, *flags, OFF).start()
    auto, off = jobs = [Job(lab, cluster, *options, size=size, rounds=3) for cluster in clusters]
    for job in jobs:
        job.warm_up()
    ratios = []
    for pair in range(pairs):
        seconds = {job: statistics.median(job.run(job.rounds)) for job in (jobs if pair % 2 else reversed(jobs))}
        ratios.append(seconds[off] / seconds[auto])
    for job, cluster in zip(jobs, clusters, strict=True):
        job.stop()
        cluster.stop()
    return 100 - 100 * statistics.median(ratios)


def cost(binary: Path, turns: int, report: Report) -> None:
    pairs, weights = PAIRS_PER_TURN * turns, model.weights(torch.bfloat16)
    with Lab("cloud", binary) as lab:
        report.at_most("cloud, incompressible: auto loses, %", _loss(lab, [], [], 64 << 20, pairs // 5), 3)
    with Lab("open", binary) as lab:
        save_file(weights, path := lab.folder / "weights.safetensors")
        for label, flags in (("plain", ["--encrypt=false"]), ("encrypted", [])):
            report.at_most(f"open, {label}, incompressible: auto loses, %", _loss(lab, flags, [], 64 << 20, pairs), 3)
            loss = _loss(lab, flags, [f"--weights={path}"], model.size(weights), pairs // 2)
            report.at_most(f"open, {label}, bf16 weights: auto loses, %", loss, 3)


def codec(_binary: Path, turns: int, report: Report) -> None:
    with tempfile.NamedTemporaryFile() as file:
        for tensor in model.weights(torch.bfloat16).values():
            file.write(tensor.view(torch.uint8).numpy().tobytes())
        file.flush()
        for work, target in (("Encode", 1), ("Decode", 1.5)):
            command = ["go", "test", "./chunk", "-run=^$", f"-bench={work}/bfloat16", f"-count={turns}", "-cpu=1"]
            environment = {**os.environ, "P2PD_BENCH_BFLOAT16": file.name}
            words = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment, text=True).split()
            speeds = [float(words[i - 1]) / 1e3 for i, word in enumerate(words) if word == "MB/s"]
            report.at_least(f"{work.lower()} bf16 on one core, GB/s", statistics.median(speeds), target)
