"""Train with DistributedDataParallel while rank 0 profiles every daemon. The last rank is made slow, to be found out.

torchrun --standalone --nproc-per-node 2 examples/profile_ddp.py
"""

import time

import charlm
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import p2pd.torch

args = charlm.arguments(__doc__)
dist.init_process_group("p2pd")
model = DistributedDataParallel(charlm.new_model(args))
if dist.get_rank() == dist.get_world_size() - 1:
    model.register_forward_pre_hook(lambda *_: time.sleep(0.05))

if dist.get_rank() == 0:
    with p2pd.torch.daemon().profile(all_nodes=True, dump_to="traces") as profile:
        charlm.train(model, args)
    summary = profile.summary()
    for row in summary["operations"]:
        if row["count"]:  # the other ranks' last barrier has begun, but not ended
            print(f"{row['operation']}: {row['count']} times, median {row['p50']:.4f} s, longest {row['max']:.4f} s")
    if slowest := summary["straggler"]:
        print(f"the others waited {slowest['seconds']:.1f} s for rank {slowest['rank']} on node {slowest['node']}")
    print(f"open {profile.files[0]} in Perfetto")
else:
    charlm.train(model, args)

dist.barrier()  # a job's own daemons end with their ranks
dist.destroy_process_group()
