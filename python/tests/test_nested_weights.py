"""Nested state in publish and fetch, and what other code does with a fetched mapping."""

import collections
import copy
import io
import pickle
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import form_over, until
from states import Trainer, blank, portrait, random_state
from torch.distributed.fsdp import fully_shard
from torch_ranks import on, run

import p2pd
from p2pd._store import StoreTask


def test_any_state_comes_back_as_it_went(ends):
    trainer, worker = ends
    for seed in range(40):
        state = random_state(random.Random(seed))
        trainer.publish("m", state)
        assert portrait(dict(worker.fetch("m", lazy=seed % 2))) == portrait(state), seed
        assert portrait(dict(worker.fetch("m", keys=["more"]))) == portrait({"more": state["more"]}), seed
        out = blank(state)
        assert portrait(dict(worker.fetch("m", out=out))) == portrait(state), seed
        assert portrait(out, False) == portrait(state, False), seed
        assert portrait(dict(worker.fetch("m", out=blank(state), strict=False))) == portrait(state), seed


def test_states_with_no_tensor_a_long_skeleton_or_odd_names_are_versions_too(ends):
    trainer, worker = ends
    for state in ({"step": 3}, {"empty": {}}, {"text": "é" * (1 << 20)}, {"\ud800": b"1", "\\ud800": b"2"}):
        trainer.publish("m", state, metadata={"mine": 1})
        weights = worker.fetch("m")
        assert (portrait(dict(weights)), weights.metadata) == (portrait(state), {"mine": 1})
        assert worker.fetch("m", keys=list(state)) == state


def test_training_goes_on_alike_from_a_checkpoint_that_was_published(ends):
    trainer, worker = ends
    source, loaded, filled = Trainer(1, steps=3), Trainer(2), Trainer(3)
    trainer.publish("m", source.checkpoint())
    weights = worker.fetch("m")
    assert portrait(dict(weights)) == portrait(source.checkpoint())
    loaded.load(weights)

    weights = worker.ifetch("m", out=filled.parts() | {"rng": None}).result()
    assert weights["step"] == 3
    filled.data.set_state(weights["rng"]["torch"])
    assert source.train(3) == loaded.train(3) == filled.train(3)


def test_a_module_with_extra_state_and_an_optimizer_are_each_an_out(ends):
    trainer, worker = ends
    source, target = Trainer(1, steps=2), Trainer(2)
    address = target.model[0].weight.data_ptr()
    for part in ("model", "optimizer"):
        trainer.publish(part, source.parts()[part])
        worker.fetch(part, out=target.parts()[part])
        assert portrait(target.parts()[part].state_dict()) == portrait(source.parts()[part].state_dict())
    assert target.model[0].weight.data_ptr() == address

    wrapped = torch.nn.ModuleDict({"module": Trainer(3).model.bfloat16()})
    worker.fetch("model", out=wrapped, cast=True)
    assert torch.equal(wrapped.module[0].weight, source.model[0].weight.bfloat16())
    assert wrapped.module[0].history["calls"] == 2


def test_extra_state_that_is_a_tensor_may_change_its_size(ends):
    class Packed(torch.nn.Linear):
        packed = torch.zeros(0)

        def get_extra_state(self):
            return self.packed.clone()

        def set_extra_state(self, state):
            self.packed = state

    source, target = Packed(2, 2), Packed(2, 2)
    source.packed = torch.ones(5)
    ends[0].publish("m", source)
    ends[1].fetch("m", out=target)
    assert portrait(target.state_dict()) == portrait(source.state_dict())


def test_a_module_inside_out_may_be_from_inference_mode_or_give_copies(ends):
    source, copying = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    copying.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"].clone()))
    with torch.inference_mode():
        inferring = torch.nn.Linear(2, 2)
    ends[0].publish("m", {"model": source})
    for target in (inferring, copying):
        ends[1].fetch("m", out={"model": target})
        assert portrait(target.state_dict()) == portrait(source.state_dict())


def test_keys_name_branches_and_only_their_tensors_cross(ends):
    trainer, worker = ends
    state = {"model": {"w": np.ones(2), "b": np.ones(1)}, "models": [np.zeros(1 << 20), 5], "step": 3}
    trainer.publish("m", state)
    assert portrait(dict(worker.fetch("m", keys=["model"]))) == portrait({"model": state["model"]})
    assert worker.fetch("m", keys=["step", "models.1"], lazy=True) == {"step": 3, "models": {1: 5}}
    out = {"model": {"w": np.zeros(2), "b": np.zeros(1)}, "step": 0}
    assert list(worker.fetch("m", keys=["model.w"], out=out)["model"]) == ["w"]
    assert portrait(out) == portrait({"model": {"w": np.ones(2), "b": np.zeros(1)}, "step": 0})
    assert worker.versions("m")[0]["whole"] == ["a"]
    with pytest.raises(p2pd.MismatchError, match='has no tensor or value "mode"'):
        worker.fetch("m", keys=["mode"])


def test_strict_false_moves_only_the_branches_that_out_has(ends):
    trainer, worker = ends
    source, target, large = Trainer(1, steps=1), Trainer(2), torch.randn(1 << 20)
    model = source.model.state_dict() | {"cache": large}
    trainer.publish("m", {"model": model, "optimizer": source.optimizer, "ema": [large + 1], "rng": {"cpu": b"1"}})
    out = {"model": torch.nn.DataParallel(target.model), "optimizer": target.optimizer, "rng": {}}
    assert worker.fetch("m", out=out, strict=False).unexpected_keys == ["ema", "model.cache"]
    assert worker.status()["store"]["used_bytes"] < large.nbytes / 2
    assert out["rng"] == {"cpu": b"1"}
    for part in ("model", "optimizer"):
        assert portrait(target.parts()[part].state_dict()) == portrait(source.parts()[part].state_dict())


def test_a_nested_ifetch_outlasts_a_kill_of_its_daemon(site):
    a, b = site.pair()
    source, target = Trainer(1, steps=1), Trainer(2)
    future = b.connect().ifetch("m", out=target.parts(), strict=False)
    a.connect().publish("m", source.checkpoint())
    until(future.done, "the version")
    b.restart(signal.SIGKILL)
    target.data.set_state(source.data.get_state())
    assert future.result()["step"] == 3
    assert target.train(2) == source.train(2)


def test_values_need_no_place_in_out_but_tensors_do(ends):
    trainer, worker = ends
    trainer.publish("m", {"w": np.ones(2), "step": 3, "note": b"hi"})
    for options in ({}, {"strict": False}, {"keys": ["w", "step"]}):
        out = {"w": np.zeros(2)}
        assert worker.fetch("m", out=out, **options)["step"] == 3
        assert portrait(out) == portrait({"w": np.ones(2)})

    source, target = Trainer(1, steps=1), Trainer(2)
    before = target.train(0)
    trainer.publish("m", source.checkpoint())
    with pytest.raises(p2pd.MismatchError, match="has 'optimizer', but out does not"):
        worker.fetch("m", out={"model": target.model})
    with pytest.raises(p2pd.MismatchError, match="nothing would be filled"):
        worker.fetch("m", out={"net": target.model}, strict=False)
    assert target.train(0) == before
    weights = worker.fetch("m", out={"model": target.model, "epoch": 0}, strict=False)
    assert (weights.missing_keys, weights.unexpected_keys) == (["epoch"], ["optimizer", "rng"])
    assert target.train(0) == source.train(0)


def test_a_cast_checkpoints_optimizer_goes_on_counting_its_steps(ends):
    trainer, worker = ends
    source, target = Trainer(1, steps=1), Trainer(2, steps=1)
    for state in source.optimizer.state.values():
        state["step"].fill_(1001)
    trainer.publish("m", source.parts() | {"loss": torch.tensor(0.1)}, dtype=torch.bfloat16)
    weights = worker.fetch("m")
    assert weights["optimizer"]["state"][0]["exp_avg"].dtype == weights["loss"].dtype == torch.bfloat16

    moment = target.optimizer.state_dict()["state"][0]["exp_avg"]
    worker.ifetch("m", out=target.parts(), strict=False, cast=True).result()
    assert torch.equal(moment, weights["optimizer"]["state"][0]["exp_avg"].float())
    assert torch.equal(target.model[2].weight, source.model[2].weight.bfloat16().float())
    target.train(1)
    assert {state["step"].item() for state in target.optimizer.state.values()} == {1002}


def test_an_out_that_misses_its_place_in_a_checkpoint_is_told_what_to_do(ends):
    trainer, worker = ends
    trainer.publish("m", {"model": torch.nn.Linear(2, 2), "ema": torch.nn.Linear(2, 2), "step": 3})
    model, other = torch.nn.Linear(2, 2), torch.nn.Sequential(torch.nn.Linear(2, 2))
    for options, words in [
        ({"out": model}, "give keys=['model'] and out={'model': module}"),
        ({"out": model, "keys": ["ema"]}, "give keys=['ema'] and out={'ema': module}"),
        ({"out": model, "strict": False}, "no key in common; the version's are such as 'model'"),
        ({"out": {"model": model}}, "has 'ema', but out does not; to leave it out, name the others in keys="),
        ({"out": {"model": other, "step": 0}, "strict": False}, "nothing of 'model' would be filled"),
    ]:
        with pytest.raises(p2pd.MismatchError, match=re.escape(words)):
            worker.fetch("m", **options)

    for out, words in [({"w": object()}, "cannot move this object"), (model.bias, "out must be")]:
        with pytest.raises(p2pd.InvalidError, match=words):
            worker.fetch("never published", out=out, timeout=1)


def test_a_module_is_not_filled_if_only_one_side_has_extra_state(ends):
    trainer, worker = ends
    source, plain = Trainer(1, steps=1).model[0], torch.nn.Linear(4, 4)
    source.history = {"calls": 1}
    trainer.publish("extra", source)
    trainer.publish("plain", plain)
    with pytest.raises(p2pd.MismatchError, match="has '_extra_state', but out does not"):
        worker.fetch("extra", out=plain)
    with pytest.raises(p2pd.MismatchError, match="out expects '_extra_state'"):
        worker.fetch("plain", out=source)
    assert worker.fetch("plain", out=source, strict=False).missing_keys == ["_extra_state"]
    assert (source.history, source.weight.tolist()) == ({"calls": 1}, plain.weight.tolist())


def test_the_states_of_a_groups_ranks_are_merged(ends):
    groups = form_over("stages", ends)

    def publish(*states):
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(d.publish, "m", s, group=g) for d, s, g in zip(ends, states, groups, strict=True)]
        return {type(call.exception()) for call in calls} - {type(None)} or dict(ends[0].fetch("m"))

    first, second = ({"model": {f"w{r}": b"%d" % r}, "rng": {r: (r, b"seed")}, "step": r} for r in (0, 1))
    assert publish(first, second) == {
        "model": {"w0": b"0", "w1": b"1"},
        "rng": {0: (0, b"seed"), 1: (1, b"seed")},
        "step": 0,
    }
    assert publish({"w": b"1"}, {"step": 3}) == {"w": b"1", "step": 3}
    assert publish({}, {"step": 3}) == {"step": 3}
    assert publish({"a.b": b"1"}, {"a": {"b": b"2"}}) == {p2pd.MismatchError}
    assert publish({"a": [b"1"]}, {"a": [b"1", b"2"]}) == {p2pd.MismatchError}
    assert publish({"a": [1]}, {"a": [object()]}) == {p2pd.InvalidError}

    stages = [torch.nn.ModuleDict({name: torch.nn.BatchNorm1d(1)}) for name in "xy"]
    publish(*stages)
    assert ends[1].fetch("m")._metadata == {"": {"version": 1}, "x": {"version": 2}, "y": {"version": 2}}


def resume_sharded(rank):
    def new_job(seed):
        torch.manual_seed(seed)
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=seed / 10)}

    def train(job):
        job["optimizer"].zero_grad()
        job["model"](torch.arange(5.0) + rank).square().sum().backward()
        job["optimizer"].step()
        return [parameter.full_tensor().tolist() for parameter in job["model"].parameters()]

    source, fresh, used = new_job(1), new_job(2), new_job(3)
    train(source)
    train(used)
    with p2pd.connect() as daemon:
        daemon.publish("sharded", source | {"rng": {rank: rank}})
        for job in (fresh, used):
            assert daemon.fetch("sharded", out=job)["rng"] == {0: 0, 1: 1}
        assert daemon.fetch("sharded")["optimizer"]["state"][0]["exp_avg"].shape == (7, 5)
    return train(source) == train(fresh) == train(used)


@pytest.mark.slow
def test_an_fsdp2_job_resumes_from_its_ranks_checkpoint(nodes, ends):
    assert run(on(*nodes), resume_sharded) == [True, True]


def test_the_commands_write_a_file_of_the_tensors_that_publishes_as_the_same_state(nodes, ends, tmp_path):
    trainer, worker = ends
    for state in (Trainer(1, steps=1).checkpoint() | {"note": b"hi"}, {"step": 3}):
        trainer.publish("m", state)
        nodes[1].run("fetch", "m", tmp_path / "m.safetensors")
        names = safetensors.torch.load_file(tmp_path / "m.safetensors").keys()
        assert names >= {"model.0.weight", "optimizer.state.0.exp_avg", "note"} if "model" in state else not names
        nodes[0].run("publish", "again", tmp_path / "m.safetensors")
        assert portrait(dict(worker.fetch("again"))) == portrait(state)


def test_a_version_with_a_malformed_skeleton_is_an_error_and_fills_nothing(ends):
    trainer, worker = ends
    out = {"w": np.zeros(1), "step": 0}
    for skeleton in ("{", "[1]", '{"dict":[["w",{"tensor":"absent"}],["step",1]]}'):
        task = StoreTask(trainer._channel, "publish", "m", None, 10)
        task.ask("commit", drafts=[task.ask("draft", entries=[])[1]], skeleton=skeleton)
        for options in ({}, {"lazy": True}, {"out": out}):
            with pytest.raises(p2pd.Error, match="fetch 'm': the state's skeleton is malformed"):
                worker.fetch("m", **options)
    assert portrait(out) == portrait({"w": np.zeros(1), "step": 0})


def saved_and_loaded(weights):
    torch.save(weights, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_fetched_mapping_can_be_copied_changed_and_loaded(ends, lazy):
    trainer, worker = ends
    state = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).state_dict()
    version = trainer.publish("m", state, metadata={"step": 3})
    weights = worker.fetch("m", lazy=lazy)

    for copied in (weights.copy(), copy.copy(weights), copy.deepcopy(weights)):
        assert (copied.name, copied.version, copied.metadata) == ("m", version, {"step": 3})
        assert portrait(saved_and_loaded(copied)) == portrait(state)
        copied.clear()
    assert copy.deepcopy(weights)["0.bias"].data_ptr() != weights["0.bias"].data_ptr() or lazy
    assert portrait(pickle.loads(pickle.dumps(weights))) == portrait(saved_and_loaded(weights)) == portrait(state)
    for copied in (dict(weights), {**weights}, collections.OrderedDict(weights), type(weights)(weights.items())):
        assert portrait(dict(copied)) == portrait(dict(state))

    weights["bias"] = weights.pop("0.bias")
    weights["weight"] = weights.pop("0.weight")
    assert len(torch.nn.Linear(2, 2).load_state_dict(weights, strict=False).unexpected_keys) == 5
    if not lazy:
        assert safetensors.torch.load(safetensors.torch.save(weights)).keys() == (weights | {}).keys()

    source, target = Trainer(1, steps=1), Trainer(2)
    trainer.publish("optimizer", source.optimizer.state_dict())
    target.optimizer.load_state_dict(worker.fetch("optimizer", lazy=lazy))
    assert portrait(target.optimizer.state_dict()) == portrait(source.optimizer.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True])
def test_transformers_loads_and_saves_a_fetched_mapping(ends, lazy, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
    source = transformers.GPT2LMHeadModel(config)
    ends[0].publish("m", source)

    loaded = type(source).from_pretrained(None, config=config, state_dict=ends[1].fetch("m", lazy=lazy))
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path, state_dict=ends[1].fetch("m", lazy=lazy))
    for model in (loaded, type(source).from_pretrained(tmp_path)):
        assert portrait(model.state_dict()) == portrait(source.state_dict())
