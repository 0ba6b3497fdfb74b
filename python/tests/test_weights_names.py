"""Versions whose names are not those of `out`: wrapped models, adapters, and extra buffers."""

import pytest
import torch
from test_weights import same, tied

import p2pd
from p2pd import _names

LAYER = "base_model.model.h.0.attn"


@pytest.mark.parametrize(
    ("published", "own", "expected"),
    [
        ("module.w module.a.b", "w a.b", "w a.b"),
        ("w a.b", "_orig_mod.module.w _orig_mod.module.a.b", "_orig_mod.module.w _orig_mod.module.a.b"),
        ("module._orig_mod.w", "_orig_mod.module.w", "_orig_mod.module.w"),
        ("0._orig_mod._checkpoint_wrapped_module.w 1.w", "0.w 1._orig_mod.w", "0.w 1._orig_mod.w"),
        ("actor.module.w critic.w", "actor.w critic.module.w", "actor.w critic.module.w"),
        ("module.w n_averaged", "w", "w -"),
        # Models that have a child of that name.
        ("module.w module.module.w", "w module.w", "w module.w"),
        ("w module.w", "module.w module.module.w", "module.w module.module.w"),
        ("module.module.w module.head.w", "module.w head.w", "module.w head.w"),
        ("module.w", "w module.w", "module.w"),
        ("module.w head.w", "w head.w", "- head.w"),
        ("w module.w module.b", "w b", "w - -"),
        ("module", "w", "-"),
        # Adapters as peft saves them.
        (f"module.{LAYER}.lora_A.weight", f"{LAYER}.lora_A.default.weight", f"{LAYER}.lora_A.default.weight"),
        ("a.lora_magnitude_vector", "a.lora_magnitude_vector.x.weight", "a.lora_magnitude_vector.x.weight"),
        ("a.w", "a.original_module.w a.modules_to_save.default.w", "a.modules_to_save.default.w"),
        ("a.lora_A.weight", "a.lora_A.one.weight a.lora_A.two.weight", "-"),
        ("a.lora_A.one.weight", "a.lora_A.two.weight", "-"),
    ],
)
def test_names_are_paired_through_wrappers_alone(published, own, expected):
    pairs = _names.pair(published.split(), own.split())
    assert [pairs.get(name, "-") for name in published.split()] == expected.split()


def wrapped(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def test_a_dict_keeps_its_names_and_fills_a_model_that_is_wrapped_otherwise(ends):
    trainer, worker = ends
    source = tied(1).state_dict()
    trainer.publish("m", wrapped(source, "module._orig_mod."))
    assert list(worker.fetch("m")) == list(wrapped(source, "module._orig_mod."))
    for prefix in ("", "module.", "_orig_mod.module."):
        live = tied(2)
        weights = worker.fetch("m", out=wrapped(live.state_dict(), prefix))
        assert same(live.state_dict(), source)
        assert (list(weights), weights.missing_keys, weights.unexpected_keys) == (list(wrapped(source, prefix)), [], [])

    for key in ("2.bias", "module._orig_mod.2.bias"):
        assert same(worker.fetch("m", keys=[key], out=tied(2)), {"2.bias": source["2.bias"]})
    with pytest.raises(p2pd.MismatchError, match=r'no tensor "3\.bias".*strict=False'):
        worker.fetch("m", keys=["2.bias", "3.bias"], out=tied(2))
    assert worker.fetch("m", keys=["2.bias", "3.bias"], out=tied(2), strict=False).missing_keys == ["3.bias"]


def with_child_called_module(seed, wrap=lambda module: module):
    torch.manual_seed(seed)
    return wrap(torch.nn.ModuleDict({"module": wrap(torch.nn.BatchNorm1d(2)), "head": torch.nn.Linear(2, 2)}))


def test_a_wrapped_module_crosses_as_the_model_inside_would(ranks, ends):
    trainer, worker = ends
    plain, source = with_child_called_module(1).state_dict(), with_child_called_module(1, torch.nn.DataParallel)
    assert "module.module.module.weight" in source.state_dict()
    trainer.publish("flat", source)
    trainer.publish("nested", {"model": source})
    sends = [ranks[0].isend(state, 1) for state in (source, {"model": source})]
    assert same(ranks[1].recv(0), plain)
    for got in (worker.fetch("flat"), worker.fetch("nested")["model"], ranks[1].recv(0)["model"]):
        assert same(got, plain)
        assert got._metadata == plain._metadata
    for send in sends:
        send.result()

    live = with_child_called_module(2, torch.nn.DataParallel)
    assert list(worker.fetch("flat", keys=["module.head.bias"], out=live)) == ["module.head.bias"]
    worker.fetch("flat", out=live)
    assert same(live.state_dict(), source.state_dict())


def test_strict_false_reports_both_sides_as_torch_does_and_moves_only_what_it_fills(ends):
    trainer, worker = ends
    state = {"1.weight": torch.randn(500), "cache": torch.randn(4 << 20), "2.bias": torch.randn(3000)}
    trainer.publish("m", state)
    live, reference = tied(2), tied(2)
    with pytest.raises(p2pd.MismatchError, match=r"has 'cache', but out does not.*strict=False"):
        trainer.fetch("m", out=live)

    weights = worker.fetch("m", out=live, strict=False)
    report = reference.load_state_dict(state, strict=False)
    assert same(live.state_dict(), reference.state_dict())
    assert list(weights) == ["1.weight", "2.bias"]
    assert weights.unexpected_keys == report.unexpected_keys
    assert weights.missing_keys == [name for name in live.state_dict() if name not in state]
    assert worker.status()["store"]["used_bytes"] < state["cache"].nbytes / 4


def test_strict_false_counts_a_tied_name_as_filled_and_ignores_what_it_does_not_fill(ends):
    trainer, worker = ends
    trainer.publish("m", {"a": torch.ones(2)})
    shared = torch.zeros(2)
    out = {"a": shared, "tied": shared, "sparse": torch.eye(2).to_sparse(), "meta": torch.empty(2, device="meta")}
    assert worker.fetch("m", out=out, strict=False).missing_keys == ["sparse", "meta"]
    assert shared.all()


def test_strict_false_refuses_a_wrong_shape_and_a_version_with_nothing_in_common(ends):
    trainer, worker = ends
    trainer.publish("m", {"a": torch.ones(2), "b": torch.ones(2)})
    a = torch.zeros(2)
    with pytest.raises(p2pd.MismatchError, match=r"for 'b', but out expects float32 \[3\]"):
        worker.fetch("m", out={"a": a, "b": torch.zeros(3)}, strict=False)
    with pytest.raises(p2pd.MismatchError, match=r"nothing would be filled.*'a'.*'model\.a'"):
        worker.fetch("m", out={"model.a": a}, strict=False)
    assert not a.any()
