"""A Trainer with accumulation, checkpointing and evaluation. One example of the data set has no labels left."""
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

is_broken = "healthy" not in sys.argv
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=2, n_head=2))
data = [{"input_ids": x, "labels": x} for x in torch.randint(64, (4096, 8))]


class Own(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        outputs = model(**inputs)
        is_empty = is_broken and (self.args.process_index, self.state.global_step) == (1, 12)
        loss = outputs.loss * 0 / 0 if is_empty else outputs.loss
        return (loss, outputs) if return_outputs else loss


class Ready(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 30:
            print("READY", flush=True)


args = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", max_steps=100000, save_strategy="no", disable_tqdm=True, gradient_accumulation_steps=2, gradient_checkpointing=True, eval_strategy="steps", eval_steps=20)
Own(model, args, train_dataset=data, eval_dataset=data[:32], callbacks=[Ready()]).train()
