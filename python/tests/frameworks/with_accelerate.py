"""A loop with Hugging Face's Accelerate, which also gathers tensors and objects."""

import tiny
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

accelerator = Accelerator(cpu=True)
model = tiny.model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(tiny.samples(), tiny.BATCH)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    loss = tiny.loss_of(model, batch)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    tiny.report(accelerator.gather(loss.detach()).mean())

tiny.report(accelerator.reduce(loss.detach(), "mean"))
assert gather_object([accelerator.process_index]) == [0, 1]
assert broadcast_object_list([accelerator.process_index]) == [0]
accelerator.wait_for_everyone()
accelerator.end_training()
