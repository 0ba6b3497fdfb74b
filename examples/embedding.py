"""Train word vectors whose table lives on the servers of a key-value store. No worker ever holds the whole of it.

p2pd serve &
python examples/embedding.py server 0 &
python examples/embedding.py server 1 &
python examples/embedding.py worker 1 &
python examples/embedding.py worker 0

With --checkpoints FOLDER for all four, the servers save after the last step. Add --resume STEP to go on from there.
"""

import argparse
import re
import sys
import zlib
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import p2pd

CONTEXT, WIDTH, VOCABULARY = 3, 32, 500


def arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["server", "worker"])
    parser.add_argument("number", type=int, help="the server's index, or the worker's rank")
    parser.add_argument("--job", default="embedding")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the size of the table")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER")
    parser.add_argument("--resume", type=int, default=0, metavar="STEP")
    args = parser.parse_args(argv)
    if args.resume and not args.checkpoints:
        parser.error("--resume needs --checkpoints")
    return args


def serve(daemon: p2pd.Daemon, args: argparse.Namespace) -> None:
    optimizer = p2pd.KVOptimizer(torch.optim.Adam, lr=0.01)
    optimizer.override("table", torch.optim.SparseAdam, lr=0.05)
    server = daemon.kvserver(args.job, args.number, workers=args.workers, servers=args.servers)
    if args.resume:
        server.load(args.checkpoints / f"step-{args.resume}")
    server.serve(optimizer, checkpoints=args.checkpoints)


def dataset(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the table's rows for the last one, two and three words before each common word, and that word."""
    words = re.findall(r"\w+", " ".join(topics.values()).lower())
    common = {word: label for label, (word, _) in enumerate(Counter(words).most_common(VOCABULARY))}
    places = [place for place in range(CONTEXT, len(words)) if words[place] in common]

    def row(phrase: list[str]) -> int:
        return zlib.crc32(" ".join(phrase).encode()) % rows

    features = [[row(words[place - length : place]) for length in range(1, CONTEXT + 1)] for place in places]
    return torch.tensor(features), torch.tensor([common[words[place]] for place in places])


def train(kv: p2pd.KVStore, args: argparse.Namespace) -> None:
    features, labels = dataset(args.rows)
    head = nn.Linear(CONTEXT * WIDTH, VOCABULARY)
    names, parameters = map(list, zip(*head.named_parameters(), strict=True))

    # The table begins as zeros. An expanded tensor has its shape, but takes the memory of one number.
    kv.init("table", torch.zeros(()).expand(args.rows, WIDTH))
    kv.broadcast(names, parameters)

    for step in range(args.resume + 1, args.steps + 1):
        sampler = torch.Generator().manual_seed(step * args.workers + args.number)
        batch = torch.randint(len(labels), [args.batch], generator=sampler)

        rows = features[batch].flatten()
        vectors = kv.pull("table", rows=rows).requires_grad_()
        loss = nn.functional.cross_entropy(head(vectors.view(args.batch, -1)), labels[batch])
        head.zero_grad()
        (loss / args.workers).backward()

        # The servers add up the workers' gradients, and a row's repeats too.
        kv.push("table", vectors.grad, rows=rows)
        kv.pushpull(names, [parameter.grad for parameter in parameters], out=parameters)
        if args.number == 0 and (step % 10 == 0 or step in (1, args.steps)):
            print(f"step {step}: loss {loss.item()}", flush=True)

    if args.checkpoints and args.number == 0:
        kv.save(f"step-{args.steps}")


def main() -> None:
    args = arguments(sys.argv[1:])
    torch.manual_seed(0)
    with p2pd.connect() as daemon:
        if args.role == "server":
            serve(daemon, args)
            return
        with daemon.kvstore(args.job, args.number, workers=args.workers, servers=args.servers) as kv:
            train(kv, args)


if __name__ == "__main__":
    main()
