"""Train with FSDP2, and publish the weights as bf16 after each step. sync_worker.py fetches them, on any node.

p2pd serve &
python examples/sync_worker.py &
torchrun --standalone --nproc-per-node 2 examples/sync_trainer.py
"""

import charlm
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import p2pd.torch

args = charlm.arguments(__doc__)
dist.init_process_group(args.backend)
mesh = init_device_mesh(args.device, (dist.get_world_size(),))
model = charlm.new_model(args)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)


def publish(step: int) -> None:
    # Every rank calls this with its own shards. Nothing is gathered. The step keeps the ranks together.
    version = daemon.publish("charlm", model, dtype=torch.bfloat16, metadata={"step": step})

    shards = (tensor.to_local().bfloat16() for tensor in model.state_dict().values())
    checksum = torch.tensor(charlm.checksum(shards), device=args.device)
    dist.all_reduce(checksum)
    if dist.get_rank() == 0:
        print(f"published step {step} as version {version}, checksum {checksum}", flush=True)


with p2pd.connect() as daemon:
    charlm.train(model, args, after_step=publish)
dist.destroy_process_group()
