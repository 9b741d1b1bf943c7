"""A script for torchrun, which keeps a snapshot in its working folder and knows nothing of sparkdl-sync."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from parts.model import make_model

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--pause-at", type=int, default=-1)
parser.add_argument("--fail-at", type=int, default=-1)
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
model = make_model()
first = 0
if os.path.exists("snapshot.pt"):
    snapshot = torch.load("snapshot.pt")
    model.load_state_dict(snapshot["model"])
    first = snapshot["step"]
print("from step", first)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(first, options.steps):
    if step == options.pause_at and not first:
        time.sleep(600)
    if step == options.fail_at and dist.get_rank() == 1:
        raise ValueError("a bug of the script's own")
    rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
    optimizer.zero_grad()
    (wrapped(rows) - rows.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "step": step + 1}, "snapshot.new")
        os.replace("snapshot.new", "snapshot.pt")
if dist.get_rank() == 0:
    report = open("weights.txt", "w")  # noqa: SIM115
    report.write(str(model.weight.tolist()))
dist.destroy_process_group()
