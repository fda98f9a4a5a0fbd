"""Trains a small Llama with torch's fully_shard and tensor parallelism, one process for each device.

torchrun --nproc-per-node 4 train_sharded.py --steps 10 --checkpoint /tmp/llama
torchrun --nproc-per-node 2 train_sharded.py --steps 20 --checkpoint /tmp/llama
"""

import argparse
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from small_llama import make_batch, make_model, make_optimizer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_pjrt

# Each block splits its outputs, then sums over its inputs.
TENSOR_PARALLEL = {
    "self_attn.[qkv]_proj": ColwiseParallel(),
    "self_attn.o_proj": RowwiseParallel(),
    "mlp.gate_proj": ColwiseParallel(),
    "mlp.up_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}


def make_mesh(device, tensor_parallel):
    shape = (dist.get_world_size() // tensor_parallel, tensor_parallel)
    return init_device_mesh(device, shape, mesh_dim_names=("data", "model"))


def shard(model, mesh):
    for layer in model.model.layers:
        if mesh["model"].size() > 1:
            parallelize_module(layer, mesh["model"], TENSOR_PARALLEL)
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def state_of(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def train(steps, tensor_parallel, checkpoint=None):
    mesh = make_mesh("xla", tensor_parallel)
    data = mesh["data"]
    model = shard(make_model().to("xla"), mesh)
    optimizer = make_optimizer(model)

    step = 0
    if checkpoint and (checkpoint / ".metadata").exists():
        state = state_of(model, optimizer, step)
        dcp.load(state, checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        step = state["step"]

    while step < steps:
        tokens = make_batch(step, data.get_local_rank(), data.size()).to("xla")
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        mean_loss = loss.detach()
        dist.all_reduce(mean_loss, dist.ReduceOp.AVG, data.get_group())
        if dist.get_rank() == 0:
            print(f"step {step} loss {mean_loss.item():.6f} compiles {torch_pjrt.metrics().compiles}", flush=True)

    if checkpoint:
        dcp.save(state_of(model, optimizer, step), checkpoint_id=checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tensor-parallel", type=int, default=2, help="how many processes share each layer's work")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to at the end, and to resume from")
    arguments = parser.parse_args()
    dist.init_process_group("xla")
    train(arguments.steps, arguments.tensor_parallel, arguments.checkpoint)
    dist.destroy_process_group()
