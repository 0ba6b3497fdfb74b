"""Collectives against plain references, on daemons that hold one rank or several."""

import itertools
import os
import random
import signal

import numpy as np
import pytest
import torch
from harness import Node, form, form_over, freeze, until

import p2pd

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
REFERENCES = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
PAIRS = [
    *itertools.product(FLOATS, ["sum", "avg", "prod", "min", "max"]),
    *itertools.product(INTEGERS, [*REFERENCES, "avg"]),
    *itertools.product([torch.bool], REFERENCES),
    *itertools.product([torch.complex64, torch.complex128], ["sum", "avg"]),
]


@pytest.fixture(scope="module")
def three(nodes):
    site = nodes[0].site
    all_three = [*nodes, Node(site, "c", f"--join={nodes[0].gossip}")]
    until(lambda: all(len(node.status()["members"]) == 3 for node in all_three), "the three to meet")
    return all_three


@pytest.fixture
def place(three, request):
    """Form a group from letters, one for each rank's node."""
    numbers = itertools.count()
    yield lambda letters: form(f"{request.node.name} {next(numbers)}", *(three["abc".index(c)] for c in letters))
    while clients := three[0].site.clients:
        clients.pop().close()


def results(futures):
    return [future.result(60) for future in list(futures)]


def values(dtype, count, seed):
    generator = torch.Generator().manual_seed(seed)
    if dtype in INTEGERS or dtype == torch.bool:
        return (
            torch.randint(-(2**40), 2**40, (count,), generator=generator)
            .remainder(2 if dtype == torch.bool else 2**41)
            .to(dtype)
        )
    x = torch.randn(count, dtype=dtype, generator=generator)
    if not dtype.is_complex:
        for special in ("nan", "inf", "-inf"):
            x[torch.rand(count, generator=generator) < 0.03] = float(special)
    return x


def reference(op, inputs):
    """Fold in rank order: halves in float32, and the average of integers in int64."""
    dtype = inputs[0].dtype
    wide = torch.float32 if dtype in FLOATS[2:] else torch.int64 if op == "avg" and dtype in INTEGERS else dtype
    total, *rest = (x.to(wide) for x in inputs)
    for x in rest:
        total = REFERENCES.get(op, torch.add)(total, x)
    if op == "avg":
        parts = torch.view_as_real(total) if dtype.is_complex else total
        parts.copy_(parts.div(len(inputs), rounding_mode="trunc" if dtype in INTEGERS else None))
    return total.to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("count", [7, 70_001])
def test_every_dtype_and_reduction_gives_pytorchs_bits(place, count):
    ranks = place("aabc")  # these orders make the fold run in rank order
    for dtype, op in PAIRS:
        inputs = [values(dtype, count, seed) for seed in range(4)]
        for result in results(g.iall_reduce(x.clone(), op) for g, x in zip(ranks, inputs, strict=True)):
            same(result, reference(op, inputs))


def test_the_clients_refuse_exactly_the_pairs_that_the_daemon_would(place):
    (alone,) = place("a")
    for dtype, op in itertools.product(
        [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.float8_e5m2], [*REFERENCES, "avg"]
    ):
        x = torch.ones(2).to(dtype)
        if (dtype, op) in PAIRS:
            assert alone.all_reduce(x, op) is x
        else:
            with pytest.raises(p2pd.InvalidError, match=r"makes no sense|cannot be reduced"):
                alone.all_reduce(x, op)


def carve(rng, data, out_count):
    """Return an input that holds data, and an output: apart or overlapping, plain, strided or shared."""
    step, longer = rng.choice([1, 1, 1, 2, -1]), max(len(data), out_count)
    size = (len(data) + out_count) * abs(step)
    memory = (p2pd.empty(size, "int32") if rng.random() < 0.4 else np.empty(size, "int32"))[::step]
    slack = longer - min(len(data), out_count)
    shift = rng.choice([longer, longer, 0, slack, slack // 2, rng.randint(0, longer)])
    starts = (0, shift) if len(data) >= out_count else (shift, 0)
    source, target = memory[starts[0] :][: len(data)], memory[starts[1] :][:out_count]
    source[:] = data
    return source, target


def scenario(rng, size):
    """Return a collective's name, and by rank its input, its expected output and its options."""
    scale, root = rng.choice([2, 40, 9000, 150_000]), rng.randrange(size)
    name = rng.choice(["all_reduce", "reduce", "reduce_scatter", "all_gather", "gather", "scatter", "all_to_all"])
    equal, data = rng.random() < 0.4, np.random.default_rng(rng.getrandbits(32))
    matrix = data.integers(0, scale, (size, size)) * (data.random((size, size)) < 0.8)
    matrix = np.full_like(matrix, matrix[0, 0]) if equal else matrix
    counts, options = matrix[0], [{} for _ in range(size)]
    lengths = {"all_gather": counts, "gather": counts, "all_to_all": matrix.sum(1)}.get(name, [counts.sum()] * size)
    inputs = [data.integers(-(2**31), 2**31, n, dtype="int32") for n in lengths]
    if name == "all_to_all":
        blocks = [np.split(x, row.cumsum()[:-1]) for x, row in zip(inputs, matrix, strict=True)]
        expected = [np.concatenate([row[rank] for row in blocks]) for rank in range(size)]
        options = [{} if equal else {"send_counts": matrix[r], "recv_counts": matrix[:, r]} for r in range(size)]
        return name, inputs, expected, options
    whole = np.concatenate(inputs) if "gather" in name else inputs[root] if name == "scatter" else sum(inputs)
    expected = np.split(whole, counts.cumsum()[:-1]) if "scatter" in name else [whole] * size
    for option in options:
        option.update({"root": root} if name in ("reduce", "gather", "scatter") else {})
        option.update({} if equal or name.endswith("reduce") else {"counts": counts})
    return (
        name,
        inputs,
        [None if name in ("reduce", "gather") and r != root else e for r, e in enumerate(expected)],
        options,
    )


@pytest.mark.parametrize("letters", ["a", "aaa", "ab", "abc", "abacb", "cabbbac"])
def test_any_collectives_in_flight_at_once_with_any_counts_and_overlap(place, letters):
    ranks, rng, checks = place(letters), random.Random(letters), []
    for _ in range(50):
        name, inputs, expected, options = scenario(rng, len(ranks))
        for g in rng.sample(ranks, len(ranks)):
            want = expected[g.rank]
            source, target = carve(rng, inputs[g.rank], 0 if want is None else len(want))
            checks.append((name, want, getattr(g, f"i{name}")(out=target, tensor=source, **options[g.rank])))
    for name, want, future in checks:
        assert np.array_equal(future.result(60), want), name


@pytest.mark.parametrize("count", [1, 200_000])
@pytest.mark.parametrize("new", [np.empty, p2pd.empty])
def test_the_usual_forms_in_place(place, count, new):
    ranks, index = place("abb"), np.arange(3 * count)
    xs = [new(3 * count, "int64") for _ in ranks]

    def each(start):
        for g in ranks:
            xs[g.rank][:] = index * 10**g.rank
        return enumerate(results(start(g, xs[g.rank], xs[g.rank].reshape(3, -1)[g.rank]) for g in ranks))

    for _, x in each(lambda g, x, _: g.iall_reduce(x)):
        assert np.array_equal(x, index * 111)
    for _, x in each(lambda g, x, _: g.ibroadcast(x, 1)):
        assert np.array_equal(x, index * 10)
    for r, x in each(lambda g, x, _: g.ireduce_scatter(x, x)):
        assert np.array_equal(x, np.r_[index.reshape(3, -1)[r] * 111, index[count:] * 10**r])
    for r, own in each(lambda g, x, own: g.ireduce_scatter(own, x)):
        assert np.array_equal(own, index.reshape(3, -1)[r] * 111)
    for _, x in each(lambda g, x, own: g.iall_gather(x, own)):
        assert np.array_equal(x, index * 10 ** (index // count))


def test_a_strided_tensor_is_reduced_in_place_and_only_it_is_touched(place):
    ranks = place("ab")
    xs = [torch.arange(300_000.0).reshape(500, 600) for _ in ranks]
    results(g.iall_reduce(x.T[::2]) for g, x in zip(ranks, xs, strict=True))
    same(xs[1], torch.arange(300_000.0).reshape(500, 600) * torch.tensor([2, 1] * 300))


def test_every_rank_gets_the_same_bits_on_every_run(place):
    for count in (1000, 1_000_000):
        inputs, seen = [torch.randn(count) * 10**rank for rank in range(5)], set()
        for attempt in range(3):
            order = random.Random(attempt).sample(place("cabca"), 5)
            seen |= {x.numpy().tobytes() for x in results(g.iall_reduce(inputs[g.rank].clone()) for g in order)}
        assert len(seen) == 1


def test_network_bytes_do_not_grow_with_ranks_per_node(three, place):
    def total(field):
        return sum(link[field] for link in three[0].status()["links"] if link["role"] == "out")

    def sent_for_one(ranks):
        before = total("sent_bytes")
        results(g.iall_reduce(torch.ones(1 << 20)) for g in ranks)
        return total("sent_bytes") - before

    for letters in ("ab", "aaabbb"):
        ranks = place(letters)
        # Copies of pieces only add to it: of those that are overdue on a busy machine, or that measure an idle link.
        sent = [sent_for_one(ranks) for _ in range(8)]
        assert min(sent) < 6 << 20
        assert max(sent) >= 4 << 20  # a round's last piece may be counted with the next


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (lambda g: g.iall_reduce(torch.ones(6), "max"), r"all_reduce\(max\) of 6 float32"),
        (lambda g: g.iall_reduce(torch.ones(6, dtype=torch.int32)), r"all_reduce\(sum\) of 6 int32"),
        (lambda g: g.iall_reduce(torch.ones(600_000)), r"all_reduce\(sum\) of 600000 float32"),
        (lambda g: g.ibroadcast(torch.ones(6), 1), "broadcast of 6 float32 with root 1"),
        (lambda g: g.ireduce_scatter(torch.ones(1), torch.ones(6), counts=[5, 0, 1]), r"with counts \[5, 0, 1\]"),
        (lambda g: g.ibarrier(), "barrier"),
    ],
)
@pytest.mark.parametrize("letters", ["abc", "abb"])
def test_ranks_that_disagree_all_see_both_sides_and_the_group_goes_on(place, letters, odd, cause):
    ranks, xs = place(letters), [torch.ones(6), torch.ones(6)]
    for future in [ranks[0].iall_reduce(xs[0]), ranks[1].iall_reduce(xs[1]), odd(ranks[2])]:
        with pytest.raises(p2pd.MismatchError, match=rf"calls all_reduce\(sum\) of 6 float32, but rank . on .*{cause}"):
            future.result(60)
    assert [x.item() for x in results(g.iall_reduce(xs[0][:1].clone()) for g in ranks)] == [3, 3, 3]


def test_a_rank_that_is_no_party_to_wrong_all_to_all_counts_is_told_too(place):
    ranks = place("abc")
    futures = [g.iall_to_all(torch.ones(3), torch.ones(3)) for g in ranks[:2]]
    futures.append(ranks[2].iall_to_all(torch.ones(4), torch.ones(3), recv_counts=[1, 2, 1]))
    for future in futures:
        with pytest.raises(p2pd.MismatchError, match='"b" sends 1 float32 to rank 2 on node "c", which expects 2'):
            future.result(60)
    assert results(g.ibarrier() for g in ranks) == [None] * 3


def test_a_rank_that_never_arrives_is_named_in_status_and_in_every_timeout(three, place):
    ranks, missing = place("abb"), 'rank 2 on node "b" has not called it'
    futures = [ranks[0].ibarrier(timeout=2), ranks[1].ibarrier()]
    until(lambda: f"s: {missing}" in three[0].cli("status").communicate()[0], "status to name it")
    for future in futures:
        with pytest.raises(p2pd.TimeoutError, match=f"barrier in group .*timed out[^:]*: {missing}"):
            future.result(60)
    with pytest.raises(p2pd.AbortedError, match="came too late"):
        ranks[2].barrier()
    assert results(g.ibarrier() for g in ranks) == [None] * 3


def test_a_failure_midway_is_named_and_fails_the_group(three):
    trainer = three[1].trainer("""
        import os, signal, numpy
        group = p2pd.connect().group("midway", 1, 2)
        future = group.iall_reduce(numpy.ones(1 << 24))
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            future.wait()
        except p2pd.AbortedError as error:
            print(error)
    """)
    group = three[0].connect().group("midway", 0, 2)
    os.waitpid(trainer.pid, os.WUNTRACED)
    future = group.iall_reduce(np.ones(1 << 24))
    until(lambda: 'waiting for rank 1 on node "b"' in three[1].cli("status").communicate()[0], "status to name it")
    assert future.cancel()
    trainer.send_signal(signal.SIGCONT)
    assert 'rank 0 on node "a" cancelled it' in trainer.communicate()[0]
    with pytest.raises(p2pd.AbortedError, match="must be joined again"):
        group.barrier()


def test_a_rank_may_leave_as_soon_as_it_is_done_and_is_named_afterwards(three):
    daemons = [node.connect() for node in three]
    for attempt in range(20):
        ranks = form_over(f"leaving {attempt}", daemons)
        futures = [g.ibroadcast(np.full(1 << attempt, g.rank), 0) for g in ranks]
        futures[0].wait()
        ranks[0].close()
        assert not any(x.any() for x in results(futures))
        with pytest.raises(p2pd.PeerLostError, match='rank 0 on node "a" has left'):
            ranks[1].barrier()


def test_groups_that_run_in_opposite_orders_and_stalled_messages_hold_nothing_up(three):
    daemons = [node.connect() for node in three[:2]]
    first, second = form_over("first", daemons), form_over("second", daemons)
    first[0].isend(bytes(100 << 20), 1)
    futures = [g.iall_reduce(np.ones(10 << 20, "float32")) for g in (first[0], second[0], second[1], first[1])]
    assert all((x == 2).all() for x in results(futures))


def test_a_burst_of_small_collectives_at_a_frozen_node_ends_with_the_usual_bits(three):
    daemons = [three[node].connect() for node in (0, 1, 1)]
    groups, inputs = [form_over(f"burst {i}", daemons) for i in range(7)], [torch.randn(8192) for _ in daemons]
    usual = results(g.iall_reduce(inputs[g.rank].clone()) for g in groups[0])[0]
    freeze(three[1].process)
    try:
        futures = [ranks[0].iall_reduce(inputs[0].clone()) for ranks in groups for _ in range(250)]
    finally:
        three[1].process.send_signal(signal.SIGCONT)
    futures += [g.iall_reduce(inputs[g.rank].clone()) for ranks in groups for g in ranks[1:] for _ in range(250)]
    assert all(torch.equal(x, usual) for x in results(futures))


def test_many_groups_are_busy_at_once_whatever_order_each_rank_starts_them_in(three):
    daemons = [node.connect() for node in three[:2]]
    groups = [form_over(f"areas {i}", daemons) for i in range(20)]
    futures = [ranks[0].iall_reduce(torch.ones(300_000)) for ranks in groups]
    for ranks in reversed(groups):
        assert (ranks[1].all_reduce(torch.ones(300_000)) == 2).all()
    assert all((x == 2).all() for x in results(futures))


def test_a_late_rank_learns_of_a_disagreement_even_after_another_has_left(place):
    ranks = place("abc")
    for future in (ranks[0].ibarrier(), ranks[1].iall_reduce(torch.ones(1))):
        with pytest.raises(p2pd.MismatchError):
            future.result(60)
    ranks[0].close()
    with pytest.raises(p2pd.PeerLostError):
        ranks[2].recv(0)
    with pytest.raises(p2pd.MismatchError, match="calls barrier"):
        ranks[2].barrier()


def test_bad_arguments_are_refused_and_fail_the_call_on_the_other_ranks(place):
    ranks, x = place("ab"), torch.ones(3)
    for call, cause in [
        (lambda g: g.all_reduce(x, "mean"), "op must be one of sum, avg"),
        (lambda g: g.all_reduce(x, out=x.int()), "is float32, but out is int32"),
        (lambda g: g.all_reduce({"x": x}), "one tensor or array, not this dict"),
        (lambda g: g.all_reduce(b"abc"), "read-only"),
        (lambda g: g.broadcast(x, 2), "root must be an integer from 0 to 1"),
        (lambda g: g.reduce_scatter(x[:1], x), "3 elements do not divide among 2 ranks: give counts"),
        (lambda g: g.reduce_scatter(x[:1], x, counts=[1, 1]), "the input has 3 elements, not 2"),
        (lambda g: g.reduce_scatter(x[:1], x, counts=[3]), "for each of the 2 ranks"),
        (lambda g: g.reduce_scatter(x[:1], x, counts=[4, -1]), "each of counts must be"),
        (lambda g: g.all_gather(x, x), "out has 3 elements, not 6"),
        (lambda g: g.gather(None, x, 0), "not this NoneType"),
    ]:
        with pytest.raises(p2pd.InvalidError, match=cause):
            call(ranks[0])
        with pytest.raises(p2pd.AbortedError, match=f'rank 0 on node "a" could not start it: .*{cause}'):
            ranks[1].barrier()
    assert results(g.ibarrier() for g in ranks) == [None] * 2


def test_rooted_collectives_may_be_in_flight_together(ranks):
    inputs = [np.arange(3), np.arange(3) * 10]
    total, gathered, blocks = np.zeros(3, int), np.zeros(6, int), [np.zeros(2, int), np.zeros(1, int)]
    futures = []
    for g, x, block in zip(ranks, inputs, blocks, strict=True):
        root = g.rank == 1
        futures += [
            g.ireduce(x, 1, "sum", out=total if root else None),
            g.igather(gathered if root else None, x, 1),
            g.iscatter(block, x if root else None, 1, counts=[2, 1]),
        ]
    results(futures)
    assert [x.tolist() for x in (total, gathered, *blocks)] == [[0, 11, 22], [0, 1, 2, 0, 10, 20], [0, 10], [20]]
