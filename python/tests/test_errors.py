"""Errors name the rank and the node at fault."""

import copy
import pickle

import pytest

import p2pd

KINDS = [p2pd.Error, *(kind for kind in p2pd.Error.__subclasses__() if kind.__module__ == "p2pd")]


@pytest.mark.parametrize("kind", KINDS)
def test_rank_and_node_survive_pickling_and_copying(kind):
    error = kind("it broke", rank=0, node="b")

    for twin in (error, pickle.loads(pickle.dumps(error)), copy.copy(error), copy.deepcopy(error)):
        assert (type(twin), str(twin), twin.rank, twin.node) == (kind, "it broke", 0, "b")
    assert (kind("it broke").rank, kind("it broke").node) == (None, None)
