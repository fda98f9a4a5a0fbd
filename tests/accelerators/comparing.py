"""Compares the results of a whole program with the CPU's, by their distance."""

import torch

TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 5e-2, torch.float16: 1e-2}


def assert_near(found, expected, dtype=torch.float32):
    for ours, theirs in zip(found, expected, strict=True):
        distance, size = torch.dist(ours.cpu().float(), theirs.float()), theirs.float().norm()
        assert distance <= TOLERANCES[dtype] * size, f"off by {distance:.3g} in a norm of {size:.3g}"


def with_gradients(function, shapes, dtype):
    def results(device):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
        result = function(*inputs)
        return [result, *torch.autograd.grad(result, inputs, torch.randn(result.shape).to(result))]

    assert_near(results("xla"), results("cpu"), dtype)
