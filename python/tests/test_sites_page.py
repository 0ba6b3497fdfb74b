"""The commands of docs/sites.md, as they are written there, on hosts behind NAT."""

import re

import pytest
from harness import ROOT
from terminals import HOSTS, Terminal, await_output

from netlab import Lab, address

pytestmark = pytest.mark.usefixtures("namespaces")

IN_THE_LAB = {"a.example": address(1), "203.0.113.": "198.18.1.", "10.2.0.2": "198.19.2.2", "10.3.0.2": "198.19.3.2"}


def steps():
    """Yield each command of the page with its host, and the lines that the page shows of its output."""
    page = (ROOT / "docs/sites.md").read_text()
    for written, real in IN_THE_LAB.items():
        page = page.replace(written, real)
    for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        for host, command, shown in re.findall(r"^(\w)\$ (.*)\n((?:(?!\w\$ ).*\n)*)", block, re.MULTILINE):
            yield host, command, [" ".join(line.split()) for line in shown.splitlines()]


@pytest.mark.slow
def test_the_page_leads_from_two_machines_to_a_job(binary):
    with Lab("nat", binary, hosts=3) as lab:
        terminals = {name: Terminal(lab, name) for name in HOSTS}
        launched, losses = [], ""
        for host, command, shown in steps():
            terminal = terminals[host]
            if command.startswith("torchrun"):
                terminal.type(command)
                launched.append(terminal)
                continue
            while launched:
                succeeded, output = launched.pop().result()
                assert succeeded, output
                assert "its own daemon" not in output
                losses += output
            await_output(terminal, command, shown)
            if command.startswith("p2pd serve"):
                await_output(terminal, "p2pd status", [])
        assert "step 10: loss" in losses
