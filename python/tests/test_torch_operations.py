"""The surface of torch.distributed, on three ranks and two daemons."""

import gc
import json
import random
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch_ranks import RELEASE, on, run

import p2pd

RANKS = range(3)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def three(nodes):
    return on(nodes[0], nodes[1], nodes[1])


def of(rank, *shape, part=0):
    """Whole numbers, so that sums are exact."""
    return torch.randint(1, 50, shape, generator=torch.Generator().manual_seed(10 * rank + part)).float()


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=False)


def every_collective(rank, n, async_op):
    def call(collective, *args, **options):
        work = collective(*args, **options, async_op=async_op)
        assert work.wait() is not False if async_op else work is None

    everyone = torch.stack([of(r, 3, n) for r in RANKS])
    mine, total = everyone[rank], everyone.sum(0)
    for op, expected in [
        (ReduceOp.SUM, total),
        (ReduceOp.AVG, total / 3),
        (ReduceOp.PRODUCT, everyone.prod(0)),
        (ReduceOp.MIN, everyone.amin(0)),
        (ReduceOp.MAX, everyone.amax(0)),
        (dist._make_nccl_premul_sum(0.5), total / 2),
    ]:
        call(dist.all_reduce, x := mine.clone(), op)
        same(x, expected)
        call(dist.reduce, x := mine.clone(), 1, op)
        same(x, expected if rank == 1 else mine)
        call(dist.reduce_scatter_tensor, out := torch.empty(n), x := mine.clone(), op)
        same((out, x), (expected[rank], mine))
        call(dist.reduce_scatter, out := torch.empty(n), [row.clone() for row in mine], op)
        same(out, expected[rank])
    bits = everyone.long()
    for op, fold in ((ReduceOp.BAND, torch.bitwise_and), (ReduceOp.BOR, torch.bitwise_or)):
        call(dist.all_reduce, x := bits[rank].clone(), op)
        same(x, fold(fold(bits[0], bits[1]), bits[2]))

    call(dist.broadcast, (x := mine.clone()).T, 2)
    same(x, everyone[2])
    call(dist.all_gather, outs := [torch.empty(3, n) for _ in RANKS], mine)
    same(outs, list(everyone))
    call(dist.all_gather, outs := [torch.empty(r * n) for r in RANKS], mine[:rank].flatten())
    same(outs, [everyone[r, :r].flatten() for r in RANKS])
    outs = [mine.clone() for _ in RANKS]
    call(dist.all_gather, outs, outs[rank])
    same(outs, list(everyone))
    out = mine.repeat(3, 1)
    call(dist.all_gather_into_tensor, out, out.chunk(3)[rank])
    same(out, everyone.flatten(0, 1))
    call(dist.gather, mine, outs := [torch.empty(3, n) for _ in RANKS] if rank == 1 else None, 1)
    same(outs, list(everyone) if rank == 1 else None)
    call(dist.scatter, out := torch.empty(n), list(mine) if rank == 2 else None, 2)
    same(out, everyone[2, rank])
    call(dist.all_to_all_single, out := torch.empty(3, n), mine)
    same(out, everyone[:, rank])
    call(dist.all_to_all_single, out := torch.empty(3 * rank, n), mine, [rank] * 3, [0, 1, 2])
    same(out, everyone[:, [[], [0], [1, 2]][rank]].flatten(0, 1))
    call(dist.all_to_all, outs := [torch.empty(n) for _ in RANKS], [row.clone() for row in mine])
    same(outs, list(everyone[:, rank]))
    call(dist.all_reduce_coalesced, several := [mine.clone(), mine[0].clone()])
    same(several, [total, total[0]])
    call(dist.all_gather_coalesced, lists := [[torch.empty(3, n), torch.empty(n)] for _ in RANKS], [mine, mine[1]])
    same(lists, [[everyone[r], everyone[r, 1]] for r in RANKS])
    call(dist.barrier)

    for device in (None, torch.device("cpu")):
        with dist._coalescing_manager(device=device, async_ops=async_op) as manager:
            for out in (outs := [torch.empty(n), torch.empty(n)]):
                dist.reduce_scatter_tensor(out, mine)
        manager.wait()
        same(outs, [total[rank]] * 2)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("n", [2, 150_001])
def test_every_collective_in_every_form(three, n, async_op):
    run(three, every_collective, n, async_op)


def functional_collectives(rank):
    everyone, world = torch.stack([of(r, 3, 9000) for r in RANKS]), dist.group.WORLD
    mine, total = everyone[rank], everyone.sum(0)
    same(functional.all_reduce(mine, "avg", world) + 0, total / 3)
    same(functional.all_gather_tensor(mine, 0, world) + 0, everyone.flatten(0, 1))
    same(functional.reduce_scatter_tensor(mine, "sum", 0, world) + 0, total[rank : rank + 1])
    same(functional.all_to_all_single(mine, None, None, world) + 0, everyone[:, rank])
    same(functional.broadcast(mine, 1, world) + 0, everyone[1])
    same([x + 0 for x in functional.all_reduce_coalesced([mine, mine[0]], "sum", world)], [total, total[0]])
    dist.all_reduce(unawaited := functional.all_reduce(mine, "sum", world))
    same(unawaited + 0, 3 * total)


def test_functional_collectives(three):
    run(three, functional_collectives)


def objects_and_sparse(rank):
    dist.all_gather_object(gathered := [None] * 3, {"rank": "é" * rank})
    assert gathered == [{"rank": "é" * r} for r in RANKS]
    dist.broadcast_object_list(told := [rank, "x" * 100_000 * rank], 1)
    assert told == [1, "x" * 100_000]
    dist.scatter_object_list(mine := [None], ["a", "bb", ()] if rank == 0 else None)
    assert mine == [["a", "bb", ()][rank]]
    dist.gather_object(rank, ranks := [None] * 3 if rank == 2 else None, 2)
    assert ranks == ([0, 1, 2] if rank == 2 else None)

    dense = [of(r, 5, 4) * (of(r, 5, 1, part=1) < 25 * r) for r in RANKS]  # rank 0 has no entries
    dist.all_reduce(sparse := dense[rank].to_sparse(1))
    same(sparse.to_dense(), sum(dense))


def test_objects_and_sparse_tensors(three):
    run(three, objects_and_sparse)


def sends_and_receives(rank):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    ring = [
        dist.P2POp(dist.isend, of(rank, 1 << 20), after),
        dist.P2POp(dist.irecv, out := torch.empty(1 << 20), before),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(out, of(before, 1 << 20))
    if rank:
        dist.send(torch.tensor([rank]), 0, tag=7)
    else:
        got = [(dist.recv(out := torch.tensor([0]), tag=7), out.item()) for _ in range(2)]
        assert sorted(got) == [(1, 1), (2, 2)]
    works = [dist.isend(torch.tensor([tag]), after, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        source = dist.recv(out := torch.tensor([0]), before, tag=tag)
        assert (source, out.item()) == (before, tag)
    assert all(work.wait() for work in works)


def test_sends_and_receives(three):
    run(three, sends_and_receives)


def sparse_before_its_peers(rank):
    sparse, dense = of(rank, 5, 4).to_sparse(1), torch.ones(1)
    if rank:
        dist.recv(torch.zeros(1), 0)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in (sparse, dense, sparse)]
    future = works[-1].get_future()
    if rank == 0:
        assert not any(work.is_completed() for work in works)
        for peer in (1, 2):
            dist.send(torch.zeros(1), peer)
    same(future.wait()[0].to_dense(), 3 * sum(of(r, 5, 4) for r in RANKS))
    assert all(work.wait() for work in works)
    return dense.item()


def test_a_sparse_all_reduce_returns_before_the_others_have_called_it(three):
    assert run(three, sparse_before_its_peers) == [3] * 3


def hooked(rank):
    seen = []
    dist.group.WORLD.register_pre_hook(0, lambda call: seen.append(call.name.name))
    if rank < 2:
        (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank)
    dist.group.WORLD.unregister_pre_hook(0)
    return seen


@pytest.mark.skipif(RELEASE < (2, 16), reason="a ProcessGroup in Python bypasses the dispatcher")
def test_a_groups_hooks_see_sends_and_receives(three):
    assert run(three, hooked) == [["SEND"], ["RECV"], []]


def recorded(rank):
    dist.all_reduce(torch.ones(1))
    (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank)
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="p2pd"))["entries"]
    return [entry["profiling_name"].split(":")[1].split()[0] for entry in entries]


@pytest.mark.skipif(RELEASE < (2, 16), reason="a ProcessGroup in Python bypasses the dispatcher")
def test_the_flight_recorder_has_every_call_if_it_is_asked_for(three):
    variables = [rank | {"TORCH_FR_BUFFER_SIZE": "10"} for rank in three[:2]]
    assert run(variables, recorded) == [["all_reduce", "send"], ["all_reduce", "recv"]]


def sends_a_nan(rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match="NaN"):
            dist.send(torch.tensor([torch.nan]), 1)


@pytest.mark.skipif(RELEASE < (2, 16), reason="a ProcessGroup in Python bypasses the dispatcher")
def test_pytorchs_nan_check_sees_a_blocking_send(three):
    run([rank | {"TORCH_DIST_NAN_CHECK": "1"} for rank in three[:2]], sends_a_nan)


def handles(rank):
    signal, x = torch.zeros(1), torch.ones(100_000)
    if rank:
        dist.recv(signal, 0)
    work = dist.all_reduce(x, async_op=True)
    # The callback waits for another collective, as PowerSGD's do.
    future = work.get_future().then(lambda f: dist.all_reduce(f.value()[0], async_op=True).get_future().wait()[0])
    if not rank:
        with pytest.raises(p2pd.TimeoutError, match="still in flight"):
            work.wait(timedelta(milliseconds=50))
        assert not work.is_completed()
        assert not future.done()
        dist.send(signal, 1)
        dist.send(signal, 2)
    same(future.wait(), torch.full_like(x, 9))
    assert work.is_completed()
    assert work.wait()
    assert work.result()[0].data_ptr() == x.data_ptr()
    (work := dist.all_reduce(x, async_op=True)).wait()
    assert work.get_future().done()


def test_handles_and_futures(three):
    run(three, handles)


def chained(rank):
    x = of(rank, 4, 200_000)
    for _ in range(3):
        dist.all_reduce(x, async_op=True)
        dist.broadcast(x[1, :5], 0, async_op=True)
        dist.all_reduce(x[1:3], ReduceOp.MAX, async_op=True)
    dist.barrier()
    same(x, 9 * sum(of(r, 4, 200_000) for r in RANKS))


def test_collectives_on_the_same_memory_keep_their_order_and_a_barrier_follows_them(three):
    run(three, chained)


def overtaking(rank):
    x = torch.ones(1)
    if rank == 1:
        dist.recv(note := torch.zeros(1), 0)
    works = [dist.all_reduce(x, async_op=True), dist.barrier(async_op=True)]
    if rank == 0:
        dist.send(note := torch.ones(1), 1)
    assert all(work.wait() for work in works)
    return x.item(), rank == 2 or note.item()


def test_a_send_does_not_wait_for_a_collective(three):
    assert run(three, overtaking) == [(3, 1)] * 3


def with_callbacks(rank):
    delays, tensors = random.Random(rank), [torch.full([9], float(i)) for i in range(12)]

    def following(tensor, then=None):
        def callback(_):
            time.sleep(delays.random() / 100)
            future = dist.all_reduce(tensor, async_op=True).get_future()
            return future.then(then) if then else future.wait()

        return callback

    for first, second, third, fourth in zip(*[iter(tensors)] * 4, strict=True):
        future = dist.all_reduce(first, async_op=True).get_future()
        future.then(following(second, following(third))).then(following(fourth))
    dist.barrier()
    return [tensor.unique().item() for tensor in tensors]


def test_collectives_that_callbacks_start_have_one_order_on_every_rank(three):
    assert run(three, with_callbacks) == [[3 * i for i in range(12)]] * 3


def overlapping(rank):
    if rank:
        dist.recv(torch.zeros(1), 0)
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
    for peer in () if rank else (1, 2):
        dist.send(torch.zeros(1), peer)
    assert all(work.wait() for work in works)


def test_starting_a_collective_does_not_wait_for_the_last(three):
    run(three, overlapping)


def compiled(rank):
    @torch.compile(backend="eager")
    def step(x):
        dist.all_reduce(x := x + 1, async_op=True).wait()
        if rank < 2:
            (dist.send, dist.recv)[rank](x := x * (2 - rank), 1 - rank)
        return x + 1

    return step(torch.ones(1)).item()


def test_compiled_functions_may_communicate(three):
    assert run(three, compiled) == [13, 13, 7]


def unwatched(rank):
    gc.disable()
    weight = torch.ones(100_000, requires_grad=True)
    saved = weight.exp()
    dist.all_reduce(saved)
    saved.sum().backward()
    same(weight.grad, saved.detach())

    storage = weakref.ref((x := torch.ones(100_000)).untyped_storage())
    dist.all_reduce(x, async_op=True).get_future().wait()
    del x
    for _ in range(500):
        time.sleep(0.01 if storage() else 0)
    assert storage() is None


def test_autograd_sees_no_write_and_no_tensor_is_kept(three):
    run(three, unwatched)


def subgroups(rank):
    pairs = [dist.new_group(pair) for pair in ([0, 1], [1, 2], [0, 2])]
    for pair, members in zip(pairs, ([0, 1], [1, 2], [0, 2]), strict=True):
        if rank in members:
            dist.broadcast(x := torch.tensor([rank]), members[1], pair)
            assert (x.item(), dist.get_backend(pair), pair.name()) == (members[1], "p2pd", "p2pd")
            dist.destroy_process_group(pair)
    if RELEASE >= (2, 15):
        dist.all_reduce(x := torch.tensor([rank]), group=dist.split_group(split_ranks=[[0, 2], [1]]))
        assert x.item() == [2, 1, 2][rank]
    store = dist.PrefixStore("merged", dist.group.WORLD.get_group_store())
    dist.group.WORLD.split_group([rank]).merge_remote_group(store, 3).allreduce(x := torch.ones(1)).wait()
    dist.group.WORLD.broadcast(y := torch.tensor([rank]), 2).wait()
    assert (x.item(), y.item()) == (3, 2)


def test_subgroups_and_the_short_forms(three):
    run(three, subgroups)


def beside_gloo(rank, init_method):
    def init():
        dist.init_process_group("cpu:p2pd,cuda:gloo", init_method, world_size=3, rank=rank)

    if RELEASE < (2, 14):
        with pytest.raises(p2pd.InvalidError, match=r"needs PyTorch 2\.14"):
            init()
        return
    init()
    dist.all_reduce(x := torch.ones(1), async_op=True).wait()
    backends = [type(dist.group.WORLD._get_backend(torch.device(device))).__name__ for device in ("cpu", "cuda")]
    assert (x.item(), backends) == (3, ["Backend", "ProcessGroupGloo"])


def test_one_group_may_have_another_backend_for_cuda(three):
    run(three, beside_gloo, backend=None)
