"""Trains a small Llama with torch's DistributedDataParallel, one process for each device.

torchrun --nproc-per-node 2 train_ddp.py
"""

import argparse

import torch.distributed as dist
from small_llama import make_batch, make_model, make_optimizer
from torch.nn.parallel import DistributedDataParallel

import torch_pjrt

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20)
arguments = parser.parse_args()

dist.init_process_group("xla")
model = DistributedDataParallel(make_model().to("xla"))
optimizer = make_optimizer(model)

for step in range(arguments.steps):
    tokens = make_batch(step, dist.get_rank(), dist.get_world_size()).to("xla")
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean_loss = loss.detach()
    dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"step {step + 1} loss {mean_loss.item():.6f} compiles {torch_pjrt.metrics().compiles}", flush=True)

dist.destroy_process_group()
