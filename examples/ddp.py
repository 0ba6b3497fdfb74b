"""Train with DistributedDataParallel. With --backend gloo, two ranks print the same losses.

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import charlm
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import p2pd.torch  # noqa: F401

args = charlm.arguments(__doc__)
dist.init_process_group(args.backend)
charlm.train(DistributedDataParallel(charlm.new_model(args)), args)
dist.destroy_process_group()
