"""Data-parallel training, written for torch_xla and run unchanged, with a process for each device.

JAX_NUM_CPU_DEVICES=2 python -m torch_pjrt run torch_xla_style.py --save classifier.pt
"""

import argparse

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.runtime as xr
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH = 64


def make_data():
    """Points, and the quadrant that each lies in."""
    points = torch.randn(4 * BATCH, 2, generator=torch.Generator().manual_seed(0))
    return TensorDataset(points, (points[:, 0] > 0) * 2 + (points[:, 1] > 0))


def make_model():
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4))


def report(step, loss):
    mean = xm.mesh_reduce("loss", loss.item(), lambda losses: sum(losses) / len(losses))
    xm.master_print(f"step {step} loss {mean:.6f} on {loss.device} of {xr.world_size()} replicas", flush=True)


def train(index, arguments):
    device = torch_xla.device()
    torch.manual_seed(index)
    model = make_model().to(device)
    xm.broadcast_master_param(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)

    data = make_data()
    sampler = DistributedSampler(data, xr.world_size(), xr.global_ordinal(), shuffle=False)
    loader = pl.MpDeviceLoader(DataLoader(data, BATCH // xr.world_size(), sampler=sampler), device)

    for epoch in range(arguments.epochs):
        for step, (points, quadrants) in enumerate(loader, start=epoch * len(loader) + 1):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(points), quadrants)
            loss.backward()
            xm.optimizer_step(optimizer)
            xm.add_step_closure(report, args=(step, loss))

    if arguments.save:
        xm.save(model.state_dict(), arguments.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save", help="a file for the trained weights")
    torch_xla.launch(train, args=(parser.parse_args(),))
