"""A server's spans: for whom each key has waited, and how long its update took.

The daemon turns them on and off, so `KVStore.profile` asks nothing of the servers, and works while one is stuck.
"""

import hashlib
import json
from typing import NamedTuple

from .. import _native
from .._spans import Spans, encode_args
from .protocol import DENSE, Key
from .shard import Request, Shard

# A longer key is cut in spans, so that their other details always fit.
_MAX_SHOWN_KEY = 100


def shared_name(store: str, token: str) -> str:
    """Return what a store's recordings are shared as. Only those who know its token can work that out."""
    return hashlib.sha256(json.dumps(["key-value store", store, token]).encode()).hexdigest()


class _KeyTexts(NamedTuple):
    """Encoding these anew for each round would take longer than the rest of a small key's spans."""

    update: bytes  # the name of its updates
    args: bytes  # a JSON object that lacks its closing brace


class ServerSpans:
    def __init__(self, spans: Spans, store: str, index: int, workers: int) -> None:
        self._spans = spans
        self._updates_row = _native.c_text(f"server {index}, updates of {store}")
        self._waits_row = _native.c_text(f"server {index}, waits of {store}")
        self._stuck_row = _native.c_text(f"server {index}, long waits of {store}")
        self._stuck_until = 0.0  # the end of the last span on that row
        self._wait_names = [b"wait for worker %d" % rank for rank in range(workers)]
        self._texts: dict[Key, _KeyTexts] = {}

    @property
    def wanted(self) -> bool:
        return self._spans.recording

    def add(self, shard: Shard, pushes: list[Request], began: float, ended: float) -> None:
        """Add the spans of one update. This comes before its replies, so a dump that follows a pull has them."""
        key = shard.spec.key
        texts = self._texts.get(key) or self._describe(key)
        first = last = pushes[0]
        for push in pushes:
            if push.arrival < first.arrival:
                first = push
            elif push.arrival >= last.arrival:
                last = push

        args = texts.args
        if last.rows != DENSE:
            args += b',"pushed_rows":%d' % sum(push.rows for push in pushes if push.rows != DENSE)
        elif last.stop - last.start < shard.spec.rows:
            args += b',"rows":[%d,%d]' % (shard.start + last.start, shard.start + last.stop)

        client = self._spans.client
        if len(pushes) == 1:  # It has waited for nobody, as in async mode.
            args += b',"worker":%d}' % last.rank
        else:
            args += b"}"
            _native.add_span(client, self._waits_row, self._wait_names[last.rank], first.arrival, last.arrival, args)
        _native.add_span(client, self._updates_row, texts.update, began, ended, args)

    def add_stuck(self, shards: list[Shard], now: float) -> None:
        """Show the oldest of the rounds that are still open, whose own span comes only if it ends.

        Each call draws from where the last one stopped. One span for each key would soon fill the buffer.
        """
        oldest = min(shards, key=Shard.round_began)
        awaited = oldest.awaited()
        texts = self._texts.get(oldest.spec.key) or self._describe(oldest.spec.key)
        name = b"still waiting for worker %d" % awaited[0]
        args = texts.args + b',"late_workers":%d,"waiting_keys":%d}' % (len(awaited), len(shards))
        began = max(oldest.round_began(), self._stuck_until)
        _native.add_span(self._spans.client, self._stuck_row, name, began, now, args)
        self._stuck_until = now

    def _describe(self, key: Key) -> _KeyTexts:
        shown = key[:_MAX_SHOWN_KEY] if isinstance(key, str) else key
        args = encode_args({"key": shown})
        assert args
        texts = self._texts[key] = _KeyTexts(_native.c_text(f"update {shown!r}"), args[:-1])
        return texts
