"""The examples of docs/operating.md and docs/diagnosing.md, as they are written there."""

import re

import pytest
from harness import ROOT
from terminals import Terminal, await_output

from netlab import Lab, address

pytestmark = pytest.mark.usefixtures("namespaces")

# What a command must say of the script in docs/diagnosing.md. The page's other lines have figures that vary.
VERDICTS = {
    "p2pd status": ["rank 0 waits for rank 1", "has nothing in flight", "all_reduce #3, done"],
    "p2pd status --group default_pg": ["waits for 1", "idle (cause)"],
    "p2pd profile summary": ["Others waited", "for rank 1 of"],
}


def steps(page):
    """Yield each command of the page's console blocks with its host, and the lines of output that the page shows."""
    for block in re.findall(r"```console\n(.*?)```", page, re.DOTALL):
        for host, command, shown in re.findall(r"^(\w?)\$ (.*)\n((?:(?!\w?\$ ).*\n)*)", block, re.MULTILINE):
            yield host, command, [" ".join(line.split()) for line in shown.splitlines()]


def test_a_cluster_is_started_by_hand(binary):
    page = (ROOT / "docs/operating.md").read_text().replace("a.example", address(1))
    with Lab("open", binary) as lab:
        terminals = {name: Terminal(lab, name) for name in "ab"}
        for terminal in terminals.values():
            terminal.run("cd")
        for host, command, shown in steps(page):
            await_output(terminals[host], command, shown)
            if command.startswith("p2pd serve"):
                await_output(terminals[host], "p2pd status", [])
        await_output(terminals["a"], "p2pd status", [f"b direct {address(2)}:7460"])


@pytest.mark.slow
def test_the_late_rank_is_named_whether_its_job_is_stuck_or_slow(binary):
    page = (ROOT / "docs/diagnosing.md").read_text()
    unchecked = dict(VERDICTS)
    with Lab("open", binary) as lab:
        terminal = Terminal(lab, "a")
        terminal.run("cd")
        (lab.folder / "a/late.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])

        for _, command, shown in steps(page):
            verdict = unchecked.pop(command, [])
            assert all(words in " ".join(shown) for words in verdict)
            headings = [line for line in shown if not re.search(r"[\d…]", line)]
            await_output(terminal, command, verdict + headings)

            if command.startswith("p2pd run"):
                await_output(terminal, "p2pd status --group default_pg", ["all_reduce"])
            if command.startswith("kill"):
                await_output(terminal, "wait; ! p2pd status", [])
    assert not unchecked
