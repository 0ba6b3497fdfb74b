"""The verdict of the runner of PyTorch's own tests."""

import pytest
from pytorch_suite import complaints


@pytest.mark.parametrize(
    ("name", "ours", "gloo", "accepted"),
    [
        ("test_barrier", "passed", "passed", True),
        ("test_barrier", "skipped", "skipped", True),
        ("test_barrier", "skipped", "passed", False),
        ("test_barrier", "failed", "passed", False),
        ("test_barrier", "failed", "skipped", False),
        ("test_batch_isend_irecv_gloo", "skipped", "passed", True),
        ("test_batch_isend_irecv_gloo", "failed", "passed", False),
    ],
)
def test_only_a_listed_test_may_skip_where_gloo_passes(name, ours, gloo, accepted):
    found = list(complaints({"other": "passed", name: ours}, {"other": "passed", name: gloo}))
    assert found == ([] if accepted else [f"{name}: {ours} on p2pd, {gloo} on Gloo"])


def test_a_run_in_which_nothing_passes_fails():
    assert list(complaints({"test_barrier": "skipped"}, {"test_barrier": "skipped"})) == ["no test passed on p2pd"]
