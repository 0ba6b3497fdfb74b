"""Real weights: distilgpt2, as Hugging Face publishes it under Apache-2.0."""

import importlib
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch

NAME = "distilbert/distilgpt2"
# At this rate a step changes about 3% of the elements, once they are rounded to bf16.
LEARNING_RATE = 9e-6
BATCH, TOKENS = 2, 256

Weights = dict[str, torch.Tensor]


def _load(kind: str) -> Any:
    transformers = importlib.import_module("transformers")  # only these cases need it
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(NAME)


def _parameters(model: torch.nn.Module, dtype: torch.dtype) -> Weights:
    """Each once, and without the attention masks of the published file, which would flatter any codec."""
    return {name: parameter.detach().to(dtype, copy=True) for name, parameter in model.named_parameters()}


def weights(dtype: torch.dtype) -> Weights:
    return _parameters(_load("AutoModelForCausalLM"), dtype)


def training() -> Iterator[Weights]:
    """Yield the weights as bf16 after each step of AdamW on fp32, over Python's own help text."""
    model = _load("AutoModelForCausalLM")
    tokens = _load("AutoTokenizer")("".join(topics.values()), return_tensors="pt").input_ids[0]
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for batch in tokens.unfold(0, TOKENS, TOKENS).split(BATCH):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield _parameters(model, torch.bfloat16)


def size(tensors: Weights) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
