"""The commands of docs/sites.md, as they are written there, on hosts behind NAT."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT, until

from netlab import Lab, address

pytestmark = pytest.mark.usefixtures("namespaces")

HOSTS = {"a": 1, "b": 2, "c": 3}
IN_THE_LAB = {"a.example": address(1), "203.0.113.": "198.18.1.", "10.2.0.2": "198.19.2.2", "10.3.0.2": "198.19.3.2"}
ENDED = "the command has ended with"


def steps():
    """Yield each command of the page with its host, and the lines that the page shows of its output."""
    page = (ROOT / "docs/sites.md").read_text()
    for written, real in IN_THE_LAB.items():
        page = page.replace(written, real)
    for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        for host, command, shown in re.findall(r"^(\w)\$ (.*)\n((?:(?!\w\$ ).*\n)*)", block, re.MULTILINE):
            yield host, command, [" ".join(line.split()) for line in shown.splitlines()]


class Terminal:
    """A shell on a host, with a home of its own."""

    def __init__(self, lab, name):
        home = lab.folder / name
        home.mkdir()
        variables = {
            "HOME": str(home),
            "XDG_CONFIG_HOME": str(home / ".config"),
            "XDG_RUNTIME_DIR": str(home),
            "PATH": f"{lab.folder}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
        }
        self._log = home / "output"
        with self._log.open("a") as log:
            self._shell = lab.spawn(
                HOSTS[name], "bash", env=variables, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        self.run(f'scp() {{ cp "{lab.folder}/a/${{1#*:}}" "$2"; }}')  # the lab has no SSH server

    def type(self, command):
        self._log.write_text("")
        print(f'{command}\necho "{ENDED} $?"', file=self._shell.stdin, flush=True)

    def result(self):
        """Return whether the last command succeeded, and its output on one line."""
        until(lambda: ENDED in self._log.read_text(), "the command", 3 * PATIENCE)
        output = self._log.read_text()
        return f"{ENDED} 0" in output, " ".join(output.split())

    def run(self, command):
        self.type(command)
        return self.result()


def await_output(terminal, command, lines):
    """Repeat a command, since a reader would have left the daemons a moment to meet."""
    output = ""

    def appears():
        nonlocal output
        succeeded, output = terminal.run(command)
        return succeeded and all(line in output for line in lines)

    try:
        until(appears, command)
    except AssertionError:
        pytest.fail(f"{command} printed {output}")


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
