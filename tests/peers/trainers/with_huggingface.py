import os

import common
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Watch(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        common.resumed(state.global_step)

    def on_step_end(self, args, state, control, **_):
        common.pace()


def rows(count):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 2000, (count, 8))]


torch.set_num_threads(1)
set_seed(0)
config = GPT2Config(vocab_size=2000, n_positions=8, n_embd=128, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
# The metric makes the first checkpoint the best, so that every restore must bring it back.
arguments = TrainingArguments(
    output_dir=common.OUT,
    max_steps=common.STEPS,
    per_device_train_batch_size=2,
    save_steps=common.SAVE_EVERY,
    save_total_limit=3,
    eval_strategy="steps",
    eval_steps=common.SAVE_EVERY,
    metric_for_best_model="eval_earliness",
    load_best_model_at_end="BEST" in os.environ,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=rows(200),
    eval_dataset=rows(2),
    compute_metrics=lambda _: {"earliness": -trainer.state.global_step},
    callbacks=[Watch()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(common.OUT))
print("best", os.path.basename(trainer.state.best_model_checkpoint or "none"))
common.report_torch(model)
