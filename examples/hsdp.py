"""Shard within each node over NCCL (Gloo on the CPU), and replicate between nodes over p2pd. On each node:

torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint FIRST_NODE examples/hsdp.py
"""

import os

import charlm
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import p2pd.torch  # noqa: F401

args = charlm.arguments(__doc__)
dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
per_node = int(os.environ["LOCAL_WORLD_SIZE"])
mesh = init_device_mesh(
    args.device,
    (dist.get_world_size() // per_node, per_node),
    mesh_dim_names=("replicate", "shard"),
    backend_override={"replicate": args.backend},
)
model = charlm.new_model(args)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
charlm.train(model, args)
dist.destroy_process_group()
