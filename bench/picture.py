"""Draw docs/striped.svg from the trace of a real send over three unequal rails, of which one is cut midway. Needs root.

.venv/bin/python bench/picture.py [FOLDER_FOR_THE_TRACE]
"""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import p2pd
from endurance import pair
from netlab import Cluster, Lab

ROOT = Path(__file__).parents[1]
SIZE = 96 << 20
RAILS = {"eth1": "2 Gbit/s", "eth2": "1 Gbit/s", "eth3": "0.5 Gbit/s"}
COLOURS = {"chunk": "#4477aa", "unused chunk": "#bbbbbb", "resent chunk": "#ee7733"}
LEGEND = {"chunk": "chunk", "unused chunk": "copy that did not count", "resent chunk": "chunk sent again"}
LEFT, WIDTH, ROW, TICK = 170, 640, 18, 50_000  # the last in microseconds


def record(folder: str) -> Path:
    data, out = os.urandom(SIZE), bytearray(SIZE)
    with Lab("rails", ROOT / "bin/p2pd") as lab:
        cluster = Cluster(lab, "--links=6").start()
        sender, receiver = pair(cluster, "job")

        def transfer(cut: bool) -> None:
            start = lab.sent_bytes(1)
            futures = receiver.irecv(0, out=out), sender.isend(data, 1)
            while cut and lab.sent_bytes(1) - start < SIZE // 3:
                time.sleep(0.005)
            if cut:
                lab.netlab("cut", 1, 2)
            for future in futures:
                future.wait()

        transfer(cut=False)
        with p2pd.connect(cluster.socket(1)) as daemon, daemon.profile(all_nodes=True, dump_to=folder) as profile:
            transfer(cut=True)
    return profile.files[0]


def draw(events: list[dict[str, Any]]) -> str:
    [send] = (event for event in events if event["name"] == "send")
    named = (
        (e["tid"], re.match(r"(link \d+) to h2 .*(eth\d)", e["args"]["name"]))
        for e in events
        if e["name"] == "thread_name"
    )
    links = sorted((match[2], match[1], thread) for thread, match in named if match)
    bottom = ROW * (len(links) + 1)

    def x(microseconds: float) -> float:
        return float(round(LEFT + WIDTH * min(microseconds / send["dur"], 1), 1))

    shapes = [f'<text x="{x(at)}" y="{bottom + 14}">{at // 1000} ms</text>' for at in range(0, int(send["dur"]), TICK)]
    for row, (rail, name, thread) in enumerate(links, 1):
        shapes.append(f'<text x="8" y="{ROW * row + 11}">{rail}, {RAILS[rail]}, {name}</text>')
        for e in (e for e in events if e["tid"] == thread and e["ph"] == "X"):
            left, right = x(e["ts"] - send["ts"]), x(e["ts"] + e["dur"] - send["ts"])
            shapes.append(
                f'<path d="M{left} {ROW * row + 7}H{max(left + 0.5, right - 1):.1f}" stroke="{COLOURS[e["name"]]}"/>'
            )
    drawn = [(name, colour) for name, colour in COLOURS.items() if colour in "".join(shapes)]
    for i, (name, colour) in enumerate(drawn):
        left = LEFT + 190 * i
        shapes.append(f'<path d="M{left} {bottom + 32}h14" stroke="{colour}"/>')
        shapes.append(f'<text x="{left + 20}" y="{bottom + 36}">{LEGEND[name]}</text>')
    size = f'width="{LEFT + WIDTH + 50}" height="{bottom + 50}"'
    style = 'font-family="sans-serif" font-size="11" stroke-width="14"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}><rect {size} fill="white"/>{"".join(shapes)}</svg>\n'
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trace = record(sys.argv[1] if sys.argv[1:] else scratch)
        (ROOT / "docs/striped.svg").write_text(draw(json.loads(trace.read_text())["traceEvents"]))
