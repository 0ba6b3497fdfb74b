"""The plot of every contender at every size."""

from pathlib import Path

import matplotlib as mpl  # type: ignore[import-not-found,unused-ignore]
from matplotlib.figure import Figure  # type: ignore[import-not-found,unused-ignore]

from tables import PROFILES, WORKS, Results, points, size_name

COLOURS = {"Gloo": "#ee7733", "Open MPI": "#0077bb"}
LEADS = (1 / 16, 1 / 4, 1, 4, 16)
TICKS = (4, 4 << 10, 1 << 20, 1 << 30)


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    grid = figure.subplots(len(WORKS), len(PROFILES), sharex=True, sharey=True)
    for work, row in zip(WORKS, grid, strict=True):
        for profile, axes in zip(PROFILES, row, strict=True):
            by_size = points(results, profile, work)
            axes.axhspan(LEADS[0] / 2, 1, color="#f0f0f0")
            for name in (name for name in by_size[TICKS[0]] if not name.startswith("p2pd")):
                peer, _, tuned = name.partition(", ")
                leads = [seconds[name] / seconds["p2pd"] for seconds in by_size.values()]
                axes.loglog(list(by_size), leads, ".--" if tuned else ".-", color=COLOURS[peer], label=name)
            axes.set(title=f"{profile}, {WORKS[work]}", ylim=(LEADS[0] / 2, LEADS[-1]))
            axes.set_xticks(TICKS, list(map(size_name, TICKS)))
            axes.set_yticks(LEADS, [f"{lead:g}×" if lead >= 1 else f"1/{1 / lead:g}" for lead in LEADS])
            axes.minorticks_off()
    figure.supylabel("The peer's time over p2pd's. In the grey, p2pd loses", fontsize="medium")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    with mpl.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "p2pd"}
    ):  # so that the same results give the same file
        figure.savefig(path, metadata={"Date": None, "Creator": None})
