"""A server's spans: for whom each key has waited, and how long its update took.

The daemon turns them on and off, so `KVStore.profile` asks nothing of the servers, and works while one is stuck.
"""

from typing import NamedTuple

from .. import _native
from .._spans import Spans, encode_args
from .protocol import DENSE, Key
from .shard import Request, Shard

# A longer key is cut in spans, so that their other details always fit.
_MAX_SHOWN_KEY = 100


class _KeyTexts(NamedTuple):
    """Encoding these anew for each round would take longer than the rest of a small key's spans."""

    update: bytes  # the name of its updates
    args: bytes  # a JSON object that lacks its closing brace


class ServerSpans:
    def __init__(self, spans: Spans, store: str, index: int, workers: int) -> None:
        self._spans = spans
        self._updates_row = _native.c_text(f"server {index}, updates of {store}")
        self._waits_row = _native.c_text(f"server {index}, waits of {store}")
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

    def _describe(self, key: Key) -> _KeyTexts:
        shown = key[:_MAX_SHOWN_KEY] if isinstance(key, str) else key
        args = encode_args({"key": shown})
        assert args
        texts = self._texts[key] = _KeyTexts(_native.c_text(f"update {shown!r}"), args[:-1])
        return texts
