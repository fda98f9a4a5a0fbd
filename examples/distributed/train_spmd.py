"""Trains a small Llama on a mesh of all devices, in one process or several.

JAX_NUM_CPU_DEVICES=4 python train_spmd.py --strategy tensor
JAX_NUM_CPU_DEVICES=2 torchrun --nproc-per-node 2 train_spmd.py --strategy fsdp --checkpoint /tmp/llama
"""

import argparse
import contextlib

import torch.distributed as dist
from small_llama import make_batch, make_model, make_optimizer

import torch_pjrt
from torch_pjrt import spmd

# A linear layer's weight is [outputs, inputs]. Each block splits its outputs, then sums over its inputs.
TENSOR_PARALLEL = {
    "*.[qkv]_proj.weight": ("model", None),
    "*.o_proj.weight": (None, "model"),
    "*.gate_proj.weight": ("model", None),
    "*.up_proj.weight": ("model", None),
    "*.down_proj.weight": (None, "model"),
    "lm_head.weight": ("model", None),
}


def train(strategy, steps, checkpoint=None):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    devices = spmd.device_count()
    mesh = spmd.Mesh((ranks, devices // ranks) if strategy == "tensor" else (devices, 1), ("data", "model"))

    model = make_model().to("xla")
    rules = TENSOR_PARALLEL if strategy == "tensor" else None
    spmd.shard_module(model, mesh, rules, fsdp="data" if strategy == "fsdp" else None)
    optimizer = make_optimizer(model)

    state = {"model": model, "optimizer": optimizer, "step": 0}
    if checkpoint:
        with contextlib.suppress(FileNotFoundError):
            spmd.load(state, checkpoint)

    while state["step"] < steps:
        tokens = spmd.from_local(make_batch(state["step"], rank, ranks), mesh, ("data", None))
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        report = f"step {state['step']} loss {loss.item():.6f} compiles {torch_pjrt.metrics().compiles}"
        if rank == 0:
            print(report, flush=True)
        if checkpoint and state["step"] % 2 == 0:
            spmd.save(state, checkpoint)

    layout = spmd.layout(model.lm_head.weight)
    if rank == 0:
        print("lm_head.weight:", layout)
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--strategy", choices=["data", "fsdp", "tensor"], default="fsdp")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", help="a folder to save to, and to resume from")
    arguments = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("xla")
    train(arguments.strategy, arguments.steps, arguments.checkpoint)
