"""A script for Hugging Face's Trainer under torchrun, which knows nothing of sparkdl-sync."""

import os
import sys
import time

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

last = get_last_checkpoint("out") if os.path.isdir("out") else None


class Pause(TrainerCallback):
    def on_step_begin(self, arguments, state, control, **_):
        if state.global_step == int(sys.argv[1]) and not last:
            time.sleep(600)


torch.manual_seed(0)
sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
model = BertForSequenceClassification(
    BertConfig(vocab_size=20, **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
)
rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(20, (64, 5))]
arguments = TrainingArguments(
    "out", max_steps=8, save_steps=2, save_total_limit=1, use_cpu=True, ddp_backend="gloo", report_to="none"
)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Pause()])
print("resuming from", last)
trainer.train(resume_from_checkpoint=last)
trainer.save_model("final")
