"""A script that asks for Gloo and knows nothing of p2pd. It prints the same losses with `p2pd run` as without.

p2pd run -- torchrun --standalone --nproc-per-node 2 examples/unchanged.py
"""

import charlm
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

args = charlm.arguments(__doc__)
dist.init_process_group("gloo")
charlm.train(DistributedDataParallel(charlm.new_model(args)), args)
dist.destroy_process_group()
