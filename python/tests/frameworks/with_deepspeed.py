"""DeepSpeed trains with each stage of ZeRO in turn, and saves a checkpoint."""

import deepspeed
import tiny
import torch

# DeepSpeed would otherwise spend minutes compiling an all-reduce of its own, which only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()

for stage in range(4):
    model = tiny.model()
    config = {
        "train_micro_batch_size_per_gpu": tiny.BATCH,
        "gradient_clipping": 1.0,
        # The default buckets are of gigabytes.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    samples = tiny.samples()
    sampler = torch.utils.data.DistributedSampler(samples)
    for batch in torch.utils.data.DataLoader(samples, tiny.BATCH, sampler=sampler):
        loss = tiny.loss_of(engine, batch)
        engine.backward(loss)
        engine.step()
        tiny.report(loss.detach())
    engine.save_checkpoint(f"stage-{stage}")
