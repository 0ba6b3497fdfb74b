"""torch.optim optimizers on the servers give the values that they give in one process."""

import copy

import numpy as np
import pytest
import torch
from kvstores import Cluster
from torch import optim

import p2pd
from p2pd._kv import layout

ROWS = 48
ELEMENTWISE = [
    (optim.SGD, {"lr": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}),
    (optim.Adam, {"lr": 0.1, "amsgrad": True}),
    (optim.AdamW, {"lr": 0.1, "fused": True}),
    (optim.Adagrad, {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    *((kind, {}) for kind in (optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop)),
]


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    """A key of ROWS by 4 floats then has a shard on each server, and each shard has three slices."""
    monkeypatch.setattr(layout, "LARGE_KEY", 512)
    monkeypatch.setattr(layout, "SLICE", 128)
    torch.manual_seed(0)


class Local:
    """A key's value under an ordinary optimizer."""

    def __init__(self, value, kind, **options):
        self.value = value.clone()
        self.optimizer = kind([self.value], **options)

    def step(self, gradient):
        self.value.grad = gradient
        self.optimizer.step()


def each_server(optimizer):
    return lambda: copy.deepcopy(optimizer)


def push_dense(workers, key, like):
    gradients = [torch.randn_like(like) for _ in workers]
    for worker, gradient in zip(workers, gradients, strict=True):
        worker.push(key, gradient)
    return sum(gradients)


def push_rows(workers, key, like, below=ROWS):
    total = torch.zeros_like(like)
    for worker in workers:
        rows = torch.randint(below, [5])
        gradient = torch.randn_like(like[rows])
        worker.push(key, gradient, rows=rows)
        total.index_add_(0, rows, gradient)
    return total


def test_every_elementwise_optimizer_gives_its_local_values_to_a_key_in_shards_and_slices(nodes):
    optimizer, start = p2pd.KVOptimizer(optim.SGD), torch.randn(ROWS, 4)
    for key, (kind, options) in enumerate(ELEMENTWISE):
        optimizer.override(key, kind, **options)

    with Cluster(nodes, make_update=each_server(optimizer)) as cluster:
        workers = cluster.workers(range(len(ELEMENTWISE)), [start] * len(ELEMENTWISE))
        for key, (kind, options) in enumerate(ELEMENTWISE):
            local = Local(start, kind, **options)
            # In the rounds with `below`, one server gets no rows, but must count the step.
            first, second = (push_rows, push_dense) if key % 2 else (push_dense, push_rows)
            for push in (first, second, lambda *given: push_rows(*given, below=4), push_rows, push_dense):
                local.step(push(workers, key, start))
            torch.testing.assert_close(workers[1].pull(key), local.value, msg=f"{kind.__name__} {options}")


def test_sparse_adam_takes_rows_as_it_does_locally(nodes):
    start = torch.randn(ROWS, 4)
    local = Local(start, optim.SparseAdam, lr=0.1)
    with Cluster(nodes, make_update=lambda: p2pd.KVOptimizer(optim.SparseAdam, lr=0.1)) as cluster:
        workers = cluster.workers(["table"], [start])
        for below in (4, ROWS, 4, ROWS, ROWS):
            local.step(push_rows(workers, "table", start, below).to_sparse(1))
        local.step(push_dense(workers, "table", start).to_sparse(1))
        torch.testing.assert_close(workers[0].pull("table"), local.value)


def test_a_lazy_optimizer_moves_only_the_pushed_rows_and_their_momentum(nodes):
    expected, momentum = torch.randn(ROWS, 4), torch.zeros(ROWS, 4)
    optimizer = p2pd.KVOptimizer(optim.SGD, lazy=True, lr=0.1, momentum=0.9, weight_decay=0.1)
    with Cluster(nodes, make_update=each_server(optimizer)) as cluster:
        workers = cluster.workers(["table"], [expected])
        for _ in range(6):
            total = push_rows(workers, "table", expected)
            rows = total.any(1)
            momentum[rows] = 0.9 * momentum[rows] + total[rows] + 0.1 * expected[rows]
            expected[rows] -= 0.1 * momentum[rows]
        torch.testing.assert_close(workers[0].pull("table"), expected)


@pytest.mark.parametrize(
    ("kind", "options", "skips"),
    [
        (optim.SGD, {}, True),
        (optim.Adagrad, {}, True),
        (optim.SparseAdam, {}, True),
        (optim.SGD, {"momentum": 0.01}, False),
        (optim.SGD, {"weight_decay": 1e-9}, False),
        (optim.Adam, {}, False),
    ],
)
def test_a_push_of_rows_costs_only_those_rows_where_that_changes_nothing(kind, options, skips):
    assert p2pd.KVOptimizer(kind, **options)._default.traits(2).skips_rows == skips


def test_scalars_bfloat16_and_numpy_arrays_are_updated_too(nodes):
    starts = [torch.tensor(2.0), torch.randn(3, 2).bfloat16(), torch.randn(ROWS * 4).double()]
    locals_ = [Local(start, optim.Adam, lr=0.1) for start in starts]
    with Cluster(nodes, make_update=lambda: p2pd.KVOptimizer(optim.Adam, lr=0.1), workers=1) as cluster:
        (kv,) = cluster.workers(range(3), [*starts[:2], starts[2].numpy()])
        for key, local in [*enumerate(locals_)] * 3:
            local.step(push_dense([kv], key, local.value))
            torch.testing.assert_close(torch.as_tensor(kv.pull(key)), local.value)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_an_optimizer_that_is_not_elementwise_takes_small_keys_and_refuses_a_key_in_parts(nodes, name):
    kind, small = getattr(optim, name), torch.randn(6, 4)
    local = Local(small, kind, lr=0.1)
    with Cluster(nodes, make_update=lambda: p2pd.KVOptimizer(kind, lr=0.1), workers=1) as cluster:
        (kv,) = cluster.workers(["small", "large"], [small, torch.zeros(ROWS, 4)])
        for _ in range(2):
            local.step(push_dense([kv], "small", small))
            local.step(push_rows([kv], "small", small, below=6))
        torch.testing.assert_close(kv.pull("small"), local.value)

        with pytest.raises(p2pd.Error, match=f"{name} needs all of key 'large' at once"):
            kv.pushpull("large", torch.ones(ROWS, 4))
        assert any(isinstance(error, p2pd.InvalidError) for error in cluster.finish())


def test_a_new_optimizer_object_stands_for_its_class_and_options(nodes):
    start = torch.randn(ROWS, 4)
    local = Local(start, optim.AdamW, lr=0.1, betas=(0.5, 0.6))
    with Cluster(nodes, optim.AdamW([torch.zeros(1)], lr=0.1, betas=(0.5, 0.6))) as cluster:
        workers = cluster.workers(["w"], [start])
        for _ in range(3):
            local.step(push_dense(workers, "w", start))
        torch.testing.assert_close(workers[0].pull("w"), local.value)


def test_a_learning_rate_changes_after_the_callers_pushes_and_a_schedule_multiplies_it(nodes):
    optimizer = p2pd.KVOptimizer(optim.SGD, lr=1, schedule=lambda steps: 0.5**steps)
    ones = [np.ones((ROWS, 4), np.float32)] * 2
    with Cluster(nodes, make_update=each_server(optimizer)) as cluster:
        early, late = cluster.workers("ab", [0 * ones[0]] * 2)
        early.push(["a", "b"], ones)
        # The first round is not complete, so the new rate must wait for it.
        with pytest.raises(p2pd.TimeoutError):
            early.set_learning_rate(100, timeout=0.05)
        late.push(["a", "b"], ones)

        for rate, keys in ((10, "a"), (1000, None)):
            early.set_learning_rate(rate, keys)
            for worker in (early, late):
                worker.push(["a", "b"], ones)
        a, b = late.pull(["a", "b"])
        assert set(a.flat) == {-2 * (1 + 10 / 2 + 1000 / 4)}
        assert set(b.flat) == {-2 * (1 + 1 / 2 + 1000 / 4)}

        with pytest.raises(p2pd.InvalidError, match="no such key"):
            early.set_learning_rate(1, "c")
        with pytest.raises(p2pd.InvalidError, match="not negative"):
            early.set_learning_rate(float("nan"))


def test_a_server_with_a_plain_update_has_no_learning_rate(nodes):
    with Cluster(nodes, workers=1) as cluster, pytest.raises(p2pd.InvalidError, match="has no set_learning_rate"):
        cluster.worker(0).set_learning_rate(1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.LBFGS, {}, "has gradients but no model"),
        (optim.SGD, {"rate": 1}, "does not take these options"),
        (optim.SGD, {"lr": -1}, "does not take these options"),
        ("adam", {}, "give an optimizer's class"),
    ],
)
def test_what_cannot_work_is_refused_before_serving(kind, options, message):
    with pytest.raises(p2pd.InvalidError, match=message):
        p2pd.KVOptimizer(kind, **options)


def test_servers_cannot_share_an_optimizer(nodes):
    with Cluster(nodes, p2pd.KVOptimizer(optim.Adam), workers=1) as cluster:
        (kv,) = cluster.workers(["w"], [torch.zeros(ROWS, 4)])
        with pytest.raises(p2pd.Error, match="make one for each"):
            kv.pushpull("w", torch.ones(ROWS, 4))
        cluster.finish()


class Renaming(optim.SGD):
    def __init__(self, params, inertia=0):
        super().__init__(params, momentum=inertia)


def test_an_optimizer_object_that_cannot_be_copied_is_refused(nodes):
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (1, 2)]
    server = nodes[0].connect().kvserver("groups", 0, workers=1, servers=1)
    with pytest.raises(p2pd.InvalidError, match="parameter groups"):
        server.serve(optim.SGD(groups))
    with pytest.raises(p2pd.InvalidError, match="cannot copy this optimizer's momentum"):
        server.serve(Renaming([torch.zeros(1)], inertia=0.5))
