"""Rows a second in one epoch of fine-tuning SmolLM2-135M on instructions, with 16 in a step over two workers.

The time runs from when the workers have met to the end of their last step. `details` has each side's loss on held-out
rows, by one plain computation, and the peak memory of its largest worker.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers

import sparkdl_sync as sds
from benchmarks.speed.contest import Contest, peak_mb, spark
from deploy.environments import other_python
from sparkdl_sync.cluster.launch.supervisor import KEEP_MEMORY
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.storage import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 16
ROWS = 128
# With one row in a pass, TRL pads nothing. Its own defaults for a GPU, bfloat16 and recomputing, are slower here.
PEERS: dict[str, dict[str, Any]] = {
    "TRL, one row in a pass": {"per_device_train_batch_size": 1},
    "TRL, four rows without padding": {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
}


def _rows() -> tuple[pd.DataFrame, pd.DataFrame]:
    if "SEED_TASKS" not in os.environ:
        raise SystemExit("Set SEED_TASKS to the file data/seed_tasks.jsonl of github.com/yizhongw/self-instruct.")
    tasks = pd.read_json(os.environ["SEED_TASKS"], lines=True).sample(frac=1, random_state=0)
    examples = tasks.instances.str[0]
    prompts = (tasks.instruction + "\n\n" + examples.str["input"]).str.strip()
    table = pd.DataFrame({"prompt": prompts, "response": examples.str["output"]})
    table = table[(table.prompt + table.response).str.len() < 1500]  # Neither side then cuts a row.
    return table[:ROWS], table[ROWS:]


def _turns(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [
        {"prompt": [{"role": "user", "content": prompt}], "completion": [{"role": "assistant", "content": response}]}
        for prompt, response in zip(table.prompt, table.response, strict=True)
    ]


@torch.no_grad()
def _held_out_loss(model: Any) -> float:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    losses = []
    for row in _turns(_rows()[1]):
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids)
        ids = torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row["completion"]).input_ids[:-1])
        logits = model(input_ids=ids[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return float(torch.cat(losses).mean())


def ours(details: dict[str, Any]) -> float:
    train, val = _rows()
    peaks = {}
    with tempfile.TemporaryDirectory() as run, ThreadPoolExecutor(1) as pool:
        options: dict[str, Any] = {"label": "response", "val_data": val, "workers": 2, "epochs": 1, "device": "cpu"}
        fitting = pool.submit(sds.fit, "finetune-chat", data=train, run=run, **options)
        while not wait([fitting], 0.5).done:
            with contextlib.suppress(OSError, IndexError, ValueError, sds.UsageError):
                status = sds.load(run).status
                peak = max(peak_mb(worker["pid"]) for worker in status["workers"])
                peaks["MB in training" if status["step"] < ROWS // BATCH else "MB"] = peak
        details["ours"] = peaks | {"loss": _held_out_loss(fitting.result().model)}
        times = {event["kind"]: event["time"] for event in read_events(locate(run) / "events.jsonl")}
        return float(ROWS / (times["step"] - times["worker"]))


def trl(name: str, details: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as out:
        launch = [str(other_python("trl")), "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        variables = os.environ | KEEP_MEMORY | {"OMP_NUM_THREADS": "1"}
        subprocess.run([*launch, "-m", __name__, name, out], env=variables, stdout=sys.stderr, check=True)
        first, second = (json.loads(Path(out, f"{rank}.json").read_text()) for rank in range(2))
        loss = _held_out_loss(transformers.AutoModelForCausalLM.from_pretrained(out))
        details[name] = {"MB": max(first["MB"], second["MB"]), "loss": loss}
        return float(ROWS / first["seconds"])


def _train_with_trl(name: str, out: str) -> None:
    """It has the rates of our recipe, and neither validates nor checkpoints."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    torch.set_flush_denormal(True)
    options = PEERS[name]
    settings = SFTConfig(
        out,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        gradient_accumulation_steps=BATCH // 2 // options["per_device_train_batch_size"],
        num_train_epochs=1,
        learning_rate=1e-4,
        warmup_steps=1,
        optim="adamw_torch_fused",
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    assert settings.world_size == 2
    started = time.perf_counter()
    trainer = SFTTrainer(MODEL, settings, train_dataset=Dataset.from_list(_turns(_rows()[0])))
    trainer.train()
    facts = {"seconds": time.perf_counter() - started, "MB": peak_mb(os.getpid())}
    trainer.save_model()
    Path(out, f"{settings.process_index}.json").write_text(json.dumps(facts))


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    untrained = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    details: dict[str, Any] = {"untrained": {"loss": _held_out_loss(untrained)}}
    sides = {"ours": functools.partial(ours, details)} | {name: functools.partial(trl, name, details) for name in PEERS}
    with spark():
        yield Contest("rows/s", sides, rounds=2, peers=list(PEERS), details=details)


if __name__ == "__main__":
    _train_with_trl(*sys.argv[1:])
