"""Run PyTorch's own distributed_test.py, from the installed package, on p2pd and on Gloo, with three ranks.

It fails unless each test that passes on Gloo passes on p2pd, or is listed here as asking for other backends by name.
"""

import argparse
import collections
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

RANKS = 3
FOR_OTHER_BACKENDS = {
    "test_accumulate_gradients_no_sync",
    "test_accumulate_gradients_no_sync_allreduce_hook",
    "test_accumulate_gradients_no_sync_allreduce_with_then_hook",
    "test_accumulate_gradients_no_sync_grad_is_view",
    "test_all_reduce_coalesced_full_group_max",
    "test_all_reduce_coalesced_full_group_min",
    "test_all_reduce_coalesced_full_group_product",
    "test_all_reduce_coalesced_full_group_sum",
    "test_all_reduce_coalesced_max",
    "test_all_reduce_coalesced_min",
    "test_all_reduce_coalesced_product",
    "test_all_reduce_coalesced_sum",
    "test_barrier_timeout_full_group",
    "test_batch_isend_irecv_gloo",
    "test_batch_isend_irecv_gloo_tags",
    "test_get_future",
    "test_grads_same_across_ranks_with_no_sync",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
    "test_scatter_object_list",
    "test_sparse_all_reduce_sum",
}


def suite_for(backend):
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")
    from torch.testing._internal.common_distributed import DistTestCases  # noqa: PLC0415

    import p2pd.torch  # noqa: F401, PLC0415

    for feature in ("ddp", "subgroup", "plugin", "gpu", "cuda"):
        DistTestCases.backend_feature[feature].add("p2pd")
    # It reads the variables and the features when it is imported.
    from torch.testing._internal.distributed import distributed_test  # noqa: PLC0415

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)  # importing PyTorch takes seconds

    return Suite


def run(backend, pattern, report):
    suite, outcomes = suite_for(backend), {}
    import torch._dynamo  # noqa: F401, PLC0415 - or each rank of each DDP test would

    for name in filter(re.compile(pattern).search, unittest.defaultTestLoader.getTestCaseNames(suite)):
        result = unittest.TestResult()
        unittest.TestSuite([suite(name)]).run(result)
        outcomes[name] = "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"
        print(backend, name, outcomes[name], *(text for _, text in result.errors + result.failures), flush=True)
    Path(report).write_text(json.dumps(outcomes))


def outcomes_of(backend, pattern):
    with tempfile.NamedTemporaryFile("r") as report:
        subprocess.run([sys.executable, __file__, pattern, "--only", backend, report.name], check=True)
        return json.load(report)


def complaints(ours, gloo):
    if "passed" not in ours.values():
        yield "no test passed on p2pd"
    for name, theirs in gloo.items():
        outcome = ours.get(name, "missing")
        excused = outcome == "skipped" and name in FOR_OTHER_BACKENDS
        if outcome not in ("passed", theirs) and not excused:
            yield f"{name}: {outcome} on p2pd, {theirs} on Gloo"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    parser.add_argument("--only", nargs=2, metavar=("BACKEND", "REPORT"), help="run one, and write JSON")
    args = parser.parse_args()
    if args.only:
        return run(args.only[0], args.pattern, args.only[1])
    ours, gloo = outcomes_of("p2pd", args.pattern), outcomes_of("gloo", args.pattern)
    for backend, outcomes in (("p2pd", ours), ("Gloo", gloo)):
        print(backend, dict(sorted(collections.Counter(outcomes.values()).items())))
    return "\n".join(complaints(ours, gloo)) or None


if __name__ == "__main__":
    sys.exit(main())
