"""Saving and loading the servers of a key-value store."""

import os
import shutil
import threading

import numpy as np
import pytest
import torch
from harness import TIMEOUT
from kvstores import Cluster, add, in_thread

import p2pd
from p2pd._kv import layout
from p2pd._kv.checkpoint_file import Draft

ROWS = 48
ONES = np.ones((ROWS, 4), np.float32)


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    """A key like ONES then has a shard on each server, and each shard has three slices."""
    monkeypatch.setattr(layout, "LARGE_KEY", 512)
    monkeypatch.setattr(layout, "SLICE", 128)


def adam():
    optimizer = p2pd.KVOptimizer(torch.optim.NAdam, lr=0.1, schedule=lambda steps: 1 / (1 + steps))
    return optimizer.override("table", torch.optim.SparseAdam, lr=0.1)


def begin(cluster, value):
    values = [torch.full((ROWS, 4), value), torch.full((ROWS, 4), value).bfloat16(), np.array(value), value * ONES[0]]
    return cluster.workers(["table", 7, "7", "rare"], values)


def train(workers, steps):
    for step in steps:
        for kv in workers:
            torch.manual_seed(2 * step + kv.rank)
            rows = torch.randint(ROWS, [5])
            kv.push("table", torch.randn(5, 4), rows=rows)
            kv.push([7, "7"], [torch.randn(ROWS, 4).bfloat16(), torch.randn((), dtype=torch.float64)])
            if step % 4 == 0:
                kv.push("rare", torch.randn(4))
        if step == 1:
            workers[0].set_learning_rate(0.3, 7)
    return workers[0].pull(["table", 7, "7", "rare"])


def test_a_run_that_is_resumed_twice_has_the_bits_of_one_that_was_not(nodes, tmp_path):
    with Cluster(nodes, make_update=adam, checkpoints=tmp_path) as cluster:
        workers = begin(cluster, 1.0)
        train(workers, range(3))
        workers[1].push("table", torch.ones(ROWS, 4))  # it belongs to a later round, so it must not be saved
        workers[0].save("by-worker")
    with Cluster(nodes, make_update=adam, load=tmp_path / "by-worker") as cluster:
        train(begin(cluster, 0.0), [3])
    for server in cluster.servers:
        server.save(tmp_path / "by-servers")
    with Cluster(nodes, make_update=adam, load=tmp_path / "by-servers") as cluster:
        resumed = train(begin(cluster, 0.0), range(4, 6))

    with Cluster(nodes, make_update=adam) as cluster:
        torch.testing.assert_close(resumed, train(begin(cluster, 1.0), range(6)), rtol=0, atol=0)


class Counting:
    """An update with state of its own."""

    def __init__(self):
        self.state = {"calls": 0}

    def __call__(self, _key, pushed, weight):
        self.state["calls"] += 1
        weight += self.state["calls"] * pushed

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture
def saved(nodes, tmp_path):
    """A checkpoint after one round, in which "w" is all ones."""
    with Cluster(nodes, make_update=Counting, workers=1, checkpoints=tmp_path) as cluster:
        (kv,) = cluster.workers(["w"], [0 * ONES])
        kv.push("w", ONES)
        kv.save("first")
    return tmp_path / "first"


def new_server(nodes, index=0, servers=2):
    return nodes[0].connect().kvserver("loading", index, workers=1, servers=servers)


def test_a_loaded_key_needs_no_init_and_the_workers_and_the_mode_may_differ(nodes, saved):
    with Cluster(nodes, make_update=Counting, workers=2, mode="async", load=saved) as cluster:
        first, second = cluster.workers()
        np.testing.assert_array_equal(second.pushpull("w", ONES.copy()), 3 * ONES)
        with pytest.raises(p2pd.MismatchError, match="in the store"):
            first.init("w", ONES[:2])


def test_an_optimizers_state_is_not_dropped_unless_that_is_asked(nodes, saved):
    for update, message in ((add, "update_state=False"), (adam(), "not saved by a KVOptimizer")):
        server = new_server(nodes)
        server.load(saved)
        with pytest.raises(p2pd.MismatchError, match=message):
            server.serve(update)

    update, server = Counting(), new_server(nodes)
    server.load(saved, update_state=False)
    with pytest.raises(p2pd.TimeoutError):
        server.serve(update, timeout=0)
    assert update.state == {"calls": 0}


def test_the_state_of_another_optimizer_is_refused():
    state = {"rates": [], "keys": {"table": {"optimizer": "SGD"}}}
    with pytest.raises(p2pd.MismatchError, match="state of SGD, but now has SparseAdam"):
        adam().load_state_dict(state)


def test_a_file_with_any_byte_changed_or_cut_at_any_length_is_refused_and_nothing_is_loaded(nodes, saved):
    path, server = saved / "server-0.kv", new_server(nodes)
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.unlink()
            path.write_bytes(damaged)
            with pytest.raises(p2pd.InvalidError, match=r"server-0\.kv (is damaged|has format)"):
                server.load(saved)
    assert not server._shards

    path.write_bytes(whole)
    server.load(saved)
    with pytest.raises(p2pd.InvalidError, match="only once"):
        server.load(saved)


@pytest.mark.parametrize(("index", "servers"), [(0, 1), (2, 3)])
def test_another_number_of_servers_is_refused(nodes, saved, index, servers):
    with pytest.raises(p2pd.MismatchError, match=f"saved with servers=2, but this store has servers={servers}"):
        new_server(nodes, index, servers).load(saved)


def test_a_missing_or_renamed_file_is_refused(nodes, saved):
    (saved / "server-1.kv").replace(saved / "server-0.kv")
    with pytest.raises(p2pd.MismatchError, match="saved by server 1"):
        new_server(nodes, 0).load(saved)
    with pytest.raises(FileNotFoundError, match=r"server-1\.kv"):
        new_server(nodes, 1).load(saved)


def test_files_that_were_not_saved_together_are_refused(nodes, saved, tmp_path):
    shutil.copy(saved / "server-1.kv", tmp_path)
    with Cluster(nodes, make_update=Counting, workers=1, load=saved, checkpoints=tmp_path) as cluster:
        kv = cluster.worker(0)
        kv.push("w", ONES)
        kv.save(saved.name)
    shutil.copy(tmp_path / "server-1.kv", saved)

    with Cluster(nodes, workers=1, load=saved) as cluster:
        with pytest.raises(p2pd.MismatchError, match="saved together"):
            cluster.worker(0)
        cluster.finish()


def test_files_of_two_runs_are_refused_even_after_the_same_round(nodes, saved):
    with Cluster(nodes, make_update=Counting, workers=1, checkpoints=saved.parent / "other") as cluster:
        (kv,) = cluster.workers(["w"], [ONES])
        kv.push("w", ONES)
        kv.save(saved.name)
    shutil.copy(saved.parent / "other" / saved.name / "server-1.kv", saved)
    assert resumed_value(nodes, saved) is None


def resumed_value(nodes, folder):
    """Return the one number that fills key "w" in a checkpoint, or None if its files do not belong together."""
    with Cluster(nodes, workers=1, load=folder) as cluster:
        try:
            return np.unique(cluster.worker(0).pull("w")).item()
        except p2pd.MismatchError:
            cluster.finish()
            return None


SERVER_THAT_IS_KILLED = """
import os, signal
from p2pd._kv import layout

layout.LARGE_KEY, layout.SLICE = 512, 128

def add(key, pushed, weight):
    weight += pushed
    if weight.max() == 2:
        os.{call} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

p2pd.connect().kvserver({name!r}, 1, workers=1, servers=2).serve(add, checkpoints={folder!r})
"""


@pytest.mark.parametrize(("mode", "call", "resumed"), [("sync", "fsync", 1), ("async", "replace", None)])
def test_a_server_that_is_killed_in_a_save_leaves_the_earlier_checkpoint_or_one_that_is_refused(
    nodes, tmp_path, mode, call, resumed
):
    """Server 1 dies in the second save: while it writes, or when server 0 renames its file."""
    name, daemon = f"killed-{mode}", nodes[0].connect()
    nodes[1].trainer(SERVER_THAT_IS_KILLED.format(call=call, name=name, folder=str(tmp_path)))
    server = nodes[0].connect().kvserver(name, 0, workers=1, servers=2)
    serving = in_thread(server.serve, add, checkpoints=tmp_path, grace=0)
    with daemon.kvstore(name, 0, workers=1, servers=2, mode=mode) as kv:
        kv.init("w", 0 * ONES)
        kv.push("w", ONES)
        kv.save("latest")
        kv.push("w", ONES)
        with pytest.raises(p2pd.PeerLostError, match="server 1"):
            kv.save("latest")
    serving.exception(TIMEOUT)

    assert resumed_value(nodes, tmp_path / "latest") == resumed
    if call == "fsync" and has_nameless_files(tmp_path):
        assert not list((tmp_path / "latest").glob(".*"))


def has_nameless_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        return False
    return True


def test_where_drafts_need_names_a_save_deletes_those_of_a_killed_server_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # all that a kernel without it sees
    for index in range(2):
        (tmp_path / f".server-{index}.kv.0123abcd.tmp").touch()
    drafts = [Draft(tmp_path / "server-0.kv", number, []) for number in range(2)]
    assert len(list(tmp_path.glob(".server-0.*"))) == 2
    for draft in drafts:
        draft.commit()
    assert sorted(os.listdir(tmp_path)) == [".server-1.kv.0123abcd.tmp", "server-0.kv"]


def test_in_async_mode_a_save_that_is_overtaken_leaves_the_later_one_in_place(nodes, tmp_path):
    with Cluster(nodes, add, mode="async", checkpoints=tmp_path) as cluster:
        slow, quick = cluster.workers(["w"], [0 * ONES])
        ask = slow._ask_servers

        def ask_late(command, arguments, timeout):
            if arguments["stage"] == "commit":
                quick.ipush("w", ONES)
                quick.save("latest")
            return ask(command, arguments, timeout)

        slow._ask_servers = ask_late
        slow.push("w", ONES)
        slow.save("latest")
        assert not list((tmp_path / "latest").glob(".*"))
    assert resumed_value(nodes, tmp_path / "latest") == 2


def test_every_worker_may_ask_for_the_same_checkpoint(nodes, tmp_path):
    with Cluster(nodes, add, checkpoints=tmp_path) as cluster:
        workers = cluster.workers(["w"], [ONES])
        for worker in workers:
            worker.push("w", ONES)
        for saving in [in_thread(worker.save, "both") for worker in workers]:
            saving.result(TIMEOUT)
    with Cluster(nodes, workers=1, load=tmp_path / "both") as cluster:
        np.testing.assert_array_equal(cluster.worker(0).pull("w"), 3 * ONES)


def test_a_save_that_fails_on_one_server_leaves_the_earlier_checkpoint_whole(nodes, saved):
    before = {path.name: path.read_bytes() for path in saved.iterdir()}
    with Cluster(nodes, make_update=Counting, workers=1, load=saved, checkpoints=saved.parent) as cluster:
        kv = cluster.worker(0)
        kv.pushpull("w", ONES.copy())
        cluster.servers[1]._update.state["lock"] = threading.Lock()
        with pytest.raises(p2pd.InvalidError, match="cannot save 'lock'"):
            kv.save(saved.name)
        assert {path.name: path.read_bytes() for path in saved.iterdir()} == before
        np.testing.assert_array_equal(kv.pushpull("w", ONES.copy()), 6 * ONES)


def test_a_worker_can_save_only_in_a_folder_that_the_server_chose(nodes, tmp_path):
    with Cluster(nodes, workers=1) as cluster, pytest.raises(p2pd.InvalidError, match="checkpoints="):
        cluster.worker(0).save("name")
    with Cluster(nodes, workers=1, checkpoints=tmp_path / "inner") as cluster:
        kv = cluster.worker(0)
        for name in ("..", "../outer", str(tmp_path / "outer"), "", 3):
            with pytest.raises(p2pd.InvalidError, match="not a path"):
                kv.save(name)
            with pytest.raises(p2pd.InvalidError, match="not a path"):
                kv._ask_servers("save", {"rank": 0, "name": name, "stage": "write"}, TIMEOUT)
    assert not list(tmp_path.iterdir())


def test_another_thread_saves_between_rounds_while_the_server_serves(nodes, tmp_path):
    savings = []

    def update(_key, pushed, weight, part):
        weight += pushed
        if part.index.start == 0:
            with pytest.raises(p2pd.InvalidError, match="another thread"):
                cluster.servers[0].save(tmp_path)
            savings.append(in_thread(cluster.servers[0].save, tmp_path))

    with Cluster(nodes, update, workers=1, servers=1) as cluster:
        (kv,) = cluster.workers(["w"], [ONES])
        kv.pushpull("w", ONES.copy())
        savings[0].result(TIMEOUT)
    with Cluster(nodes, workers=1, servers=1, load=tmp_path) as cluster:
        np.testing.assert_array_equal(cluster.worker(0).pull("w"), 2 * ONES)


def test_a_server_whose_update_failed_half_way_does_not_save(nodes, tmp_path):
    def update(_key, pushed, weight):
        weight[0] += pushed[0]
        raise ZeroDivisionError

    with Cluster(nodes, update, workers=1, servers=1) as cluster:
        (kv,) = cluster.workers(["w"], [ONES])
        with pytest.raises(p2pd.Error, match="ZeroDivisionError"):
            kv.pushpull("w", ONES.copy())
        cluster.finish()
    with pytest.raises(p2pd.Error, match="only partly applied"):
        cluster.servers[0].save(tmp_path)
