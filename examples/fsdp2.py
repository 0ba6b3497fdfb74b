"""Train with the parameters sharded over all ranks. With --backend gloo, two ranks print the same losses.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
"""

import charlm
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import p2pd.torch  # noqa: F401

args = charlm.arguments(__doc__)
dist.init_process_group(args.backend)
mesh = init_device_mesh(args.device, (dist.get_world_size(),))
model = charlm.new_model(args)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
charlm.train(model, args)
dist.destroy_process_group()
