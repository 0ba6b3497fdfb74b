"""Hugging Face's Trainer trains, evaluates and saves a GPT-2 with random weights."""

import tiny
import torch
import transformers

transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=128, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
tokens = torch.randint(config.vocab_size, (2 * tiny.BATCH * tiny.STEPS, config.n_positions))
samples = [{"input_ids": row, "labels": row} for row in tokens]

arguments = transformers.TrainingArguments(
    "output",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=tiny.BATCH,
    max_steps=tiny.STEPS,
    learning_rate=0.01,
    logging_steps=1,
    save_steps=tiny.STEPS,
    disable_tqdm=True,
    report_to="none",
)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=samples)
trainer.train()

for entry in trainer.state.log_history:
    if "loss" in entry:
        tiny.report(entry["loss"])
tiny.report(trainer.evaluate(samples[:11])["eval_loss"])
