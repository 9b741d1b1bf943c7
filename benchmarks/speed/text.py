"""Sentences a second in fine-tuning MiniLM on SST-2, with 32 in a step over two workers."""

from __future__ import annotations

import contextlib
import csv
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed import training
from benchmarks.speed.contest import Contest, in_gang, shared_table, spark
from benchmarks.speed.typical import Job

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def with_trainer(work: tuple[Job, str]) -> float:
    """The texts are tokenised beforehand, each batch is padded by itself, and nothing is saved or logged."""
    import transformers

    job, sampling = work
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    with open(job.data, newline="", encoding="utf-8") as file:
        texts, labels = zip(*((row["text"], row["label"]) for row in csv.DictReader(file)), strict=True)
    classes = sorted(set(labels))
    rows = [dict(tokenizer(text), labels=classes.index(label)) for text, label in zip(texts, labels, strict=True)]
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as out:
        settings = transformers.TrainingArguments(
            out,
            use_cpu=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            per_device_train_batch_size=job.batch_size // 2,
            max_steps=job.steps,
            optim="adamw_torch_fused",
            train_sampling_strategy=sampling,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        assert settings.world_size == 2
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
        transformers.Trainer(
            model, settings, train_dataset=rows, processing_class=tokenizer, callbacks=[Clock()]
        ).train()
    return job.batch_size * (job.steps - job.warm_up) / (ends[-1] - ends[job.warm_up - 1])


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    # Grouping by length goes from long texts to short ones in 50 steps, so that many are timed.
    job = Job(str(shared_table("sentiment-train.csv")), batch_size=32, warm_up=4, steps=54)
    peers = {
        "Trainer": lambda: in_gang(with_trainer, (job, "random")),
        "Trainer, grouped by length": lambda: in_gang(with_trainer, (job, "group_by_length")),
    }
    with spark() as session:
        few = session.read.csv(shared_table("sentiment-val.csv").as_uri(), header=True, escape='"').limit(16)
        sides = {"ours": lambda: training.ours("finetune-text", job.data, job, val_data=few)} | peers
        yield Contest("texts/s", sides, [("ours", "Trainer")], peers=list(peers))
