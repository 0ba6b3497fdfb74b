"""A `send` or `fetch` of real processes is interrupted in each way, and the kernel counts what crosses after that."""

import filecmp
import json
import os
import signal
import subprocess

import pytest
from harness import until

from netlab import Cluster, Lab, address

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces")]

MIB = 1 << 20
SIZE = 96 * MIB
# Headers, and what was on its way when the transfer ended.
SLACK = 16 * MIB


class Transfer:
    """Moves a folder with one large file from host 1 to host 2."""

    def __init__(self, lab, folder, kind, *flags, size=SIZE):
        self.lab, self.kind = lab, kind
        self.cluster = Cluster(lab, *flags).start()
        self.source, self.copy = folder / "source", folder / "copy"
        self.source.mkdir()
        (self.source / "config").write_text("small")
        (self.source / "weights").write_bytes(os.urandom(size))
        self.publish()

    def cli(self, host, *arguments):
        command = [self.lab.binary, *arguments, f"--socket={self.cluster.socket(host)}"]
        return self.lab.spawn(host, *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def publish(self):
        if self.kind == "fetch":
            assert self.cli(1, "publish", "m", self.source).wait() == 0

    def start(self):
        """Return the commands, the receiver's first."""
        if self.kind == "fetch":
            return [self.cli(2, "fetch", "m", self.copy, "--json")]
        return [self.cli(2, "recv", self.copy, "--from=h1"), self.cli(1, "send", self.source, "--to=h2")]

    def await_crossed(self, size):
        until(lambda: self.lab.sent_bytes(1) > size, "enough to cross")

    def restart(self, host):
        self.cluster.daemons[host].kill()
        self.cluster.daemons[host].wait()
        self.cluster.serve(host, f"--join={address(3 - host)}:{self.cluster.gossip_port}")
        self.cluster.await_members()

    def assert_whole(self, commands):
        printed = [command.communicate()[0] for command in commands]
        assert not any(command.returncode for command in commands), printed
        assert filecmp.cmp(self.source / "weights", self.copy / "weights", shallow=False)
        assert sorted(os.listdir(self.copy.parent)) == ["copy", "source"]
        return printed


def ctrl_c(transfer, commands):
    commands[0].send_signal(signal.SIGINT)
    assert "is kept: run the same command" in commands[0].communicate()[0]


def kill_the_receiver(transfer, commands):
    commands[0].kill()


def kill_the_source(transfer, commands):
    if transfer.kind == "send":
        commands[1].kill()
    else:
        transfer.restart(1)
    assert "is kept: run the same command" in commands[0].communicate()[0]
    transfer.publish()


def kill_the_receiving_host(transfer, commands):
    transfer.cluster.daemons[2].kill()
    commands[0].kill()
    transfer.restart(2)


def cut_the_network(transfer, commands):
    transfer.lab.netlab("cut", 2, 1)
    assert "is kept: run the same command" in commands[0].communicate()[0]
    for command in commands:
        command.wait()
    transfer.lab.netlab("heal", 2, 1)
    transfer.cluster.await_members()


@pytest.mark.parametrize("kind", ["send", "fetch"])
@pytest.mark.parametrize(
    "interrupt", [ctrl_c, kill_the_receiver, kill_the_source, kill_the_receiving_host, cut_the_network]
)
def test_the_same_command_moves_only_the_rest(binary, tmp_path, kind, interrupt):
    with Lab("open", binary) as lab:
        lab.limit("200mbit")
        transfer = Transfer(lab, tmp_path, kind, "--grace=3s")
        commands = transfer.start()
        transfer.await_crossed(SIZE // 2)
        interrupt(transfer, commands)
        assert all(command.wait() != 0 for command in commands)
        assert not transfer.copy.exists()

        first = lab.sent_bytes(1)
        printed = transfer.assert_whole(transfer.start())
        assert lab.sent_bytes(1) - first < SIZE // 2 + SLACK
        if kind == "fetch":
            assert json.loads(printed[0])["reused"] > SIZE // 2 - SLACK
        else:
            assert all("; reused " in text for text in printed)


@pytest.mark.parametrize("kind", ["send", "fetch"])
def test_a_daemons_restart_in_a_large_file_costs_only_what_was_under_way(binary, tmp_path, kind):
    size, under_way = 640 * MIB, {"send": 256 * MIB, "fetch": 64 * MIB}[kind]
    with Lab("open", binary) as lab:
        lab.limit("800mbit")
        transfer = Transfer(lab, tmp_path, kind, size=size)
        commands = transfer.start()
        transfer.await_crossed(size * 3 // 4)
        transfer.restart(2)
        transfer.assert_whole(commands)
        assert lab.sent_bytes(1) < size + under_way + SLACK


def test_a_disk_that_fills_up_between_two_runs_costs_nothing_that_was_kept(binary, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={2 * SIZE + SLACK}", "none", tmp_path], check=True)
    try:
        with Lab("open", binary) as lab:
            lab.limit("200mbit")
            transfer = Transfer(lab, tmp_path, "send")
            commands = transfer.start()
            transfer.await_crossed(SIZE // 2)
            ctrl_c(transfer, commands)
            commands[1].wait()

            (tmp_path / "other").write_bytes(bytes(2 * SLACK))
            receiver, sender = (command.communicate()[0] for command in transfer.start())
            assert "no space left on device" in sender
            assert "is kept: run the same command" in receiver

            (tmp_path / "other").unlink()
            first = lab.sent_bytes(1)
            transfer.assert_whole(transfer.start())
            assert lab.sent_bytes(1) - first < SIZE // 2 + SLACK
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
