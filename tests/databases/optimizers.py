"""A job for each setting that torch's optim_db gives CUDA, in each implementation."""

import copy
import functools

import torch
from databases.comparison import Job
from torch.testing._internal.common_optimizers import optim_db

_STEPS = 6  # the first at which RAdam rectifies


def jobs():
    for entry in optim_db:
        forms = {"plain": {"foreach": False} if "foreach" in entry.supported_impls else {}}
        forms |= {form: {form: True} for form in ("foreach", "fused") if form in entry.supported_impls}
        for number, given in enumerate(entry.optim_inputs_func("cuda")):
            for form, switches in forms.items():
                name = f"{entry.name} {form} {number} {given.desc}"
                results = functools.partial(_results, entry.optim_cls, {**given.kwargs, **switches})
                yield Job(name, results, _tolerance(entry.name, given.kwargs))


def _tolerance(name, settings):
    if name == "Muon":  # it iterates in bfloat16
        return 5e-2
    # LBFGS divides by differences of gradients. A capturable RAdam takes one of numbers near 2000 in float32,
    # where the reference takes it in Python's floats.
    return 1e-3 if name == "LBFGS" or (name == "RAdam" and settings.get("capturable")) else 1e-4


def _results(kind, settings, device):
    settings = copy.deepcopy(settings)
    if settings.get("capturable"):  # the CPU refuses it, and without it takes no tensors as betas
        on_device = device != "cpu"
        settings["capturable"] = on_device
        if "betas" in settings and not on_device:
            settings["betas"] = tuple(map(float, settings["betas"]))
        if isinstance(settings.get("lr"), torch.Tensor) and not on_device:
            settings["lr"] = settings["lr"].item()
    # Small weights, so that rounding them does not hide an error in a step.
    starts = [torch.arange(rows * 4.0).square().sin().view(rows, 4) / 16 for rows in (3, 5)]
    weights = [start.to(device, copy=True).requires_grad_() for start in starts]
    optimizer = kind(weights, **settings)

    def closure():
        optimizer.zero_grad()
        loss = sum((weight * 4 - 0.5).cosh().mean() for weight in weights)
        loss.backward()
        for weight in weights if kind is torch.optim.SparseAdam else ():
            weight.grad = weight.grad.to_sparse()
        return loss

    for _ in range(_STEPS):
        optimizer.step(closure)
    moves = [weight.detach().cpu() - start for weight, start in zip(weights, starts)]
    assert all(move.any() for move in moves)
    state = {} if kind is torch.optim.LBFGS else optimizer.state_dict()["state"]  # its history's length may differ
    return {"moves": [move / _scale(move) for move in moves], "sizes": [_scale(m).log() for m in moves], "state": state}


def _scale(move):
    return move.abs().max()
