"""examples/embedding.py learns, and goes on from a checkpoint as if it had not stopped."""

import contextlib
import io
import sys

import pytest
from harness import ROOT, learns
from torch_ranks import on, run

PROCESSES = [("worker", 0), ("worker", 1), ("server", 0), ("server", 1)]


def process(number, _init_method, options):
    sys.path.insert(0, str(ROOT / "examples"))
    import embedding  # noqa: PLC0415 - the examples are no package

    sys.argv = ["embedding.py", *map(str, PROCESSES[number]), *options]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        embedding.main()
    return printed.getvalue()


def train(nodes, *options):
    return run(on(*nodes, *nodes), process, options, backend=None)[0]


def test_the_loss_falls(nodes):
    assert learns(train(nodes, "--job=brief", "--rows=50000", "--steps=40"))


@pytest.mark.slow
def test_a_resumed_run_prints_the_same_losses(nodes, tmp_path):
    whole = train(nodes, "--job=whole", "--steps=60")
    first = train(nodes, "--job=first", "--steps=30", f"--checkpoints={tmp_path}")
    second = train(nodes, "--job=second", "--steps=60", f"--checkpoints={tmp_path}", "--resume=30")
    assert first + second == whole
    assert learns(whole)
