"""Rewrite the figures of the README and the benchmarks page, and the plot, from bench/results.json.

A table stands between `<!-- NAME ARGUMENT... -->` and `<!-- end -->`, where NAME is a function of tables.py.
"""

import json
import re
from pathlib import Path

import tables

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench/results.json"
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
BLOCK = re.compile(r"<!-- ([^>]+) -->\n.*?<!-- end -->", re.DOTALL)


def filled(text: str, results: tables.Results) -> str:
    def fill(block: re.Match[str]) -> str:
        name, *arguments = block[1].split()
        return f"<!-- {block[1]} -->\n\n{getattr(tables, name)(results, *arguments)}\n\n<!-- end -->"

    return BLOCK.sub(fill, text)


def main() -> None:
    import plot  # noqa: PLC0415 - the test of the pages runs without Matplotlib

    results = json.loads(RESULTS.read_bytes())
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    plot.draw(results, ROOT / "docs/sizes.svg")


if __name__ == "__main__":
    main()
