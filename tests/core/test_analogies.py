"""A call that is planned by one with other sizes gets the CPU's layouts and the CPU's errors."""

import random
from operator import attrgetter

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from torch_pjrt._ir.plans import OpPlan
from torch_pjrt._record import analogies

aten = torch.ops.aten
# `n` draws a size, and `t` makes a tensor. Sizes are few, so that they are often equal by chance.
CALLS = {
    "add": lambda t, n, a, b, c: t(a, b, c) + t(n(b), n(c)),
    "add_": lambda t, n, a, b, c: t(a, b).add_(t(n(a), n(b))),
    "where": lambda t, n, a, b, c: torch.where(t(a, 1, dtype=torch.bool), t(n(a), b), t(n(b))),
    "mm": lambda t, n, a, b, c: torch.addmm(t(n(c)), t(a, b), t(n(b), c)),
    "bmm": lambda t, n, a, b, c: t(a, b, c).bmm(t(n(a), n(c), n())),
    "sum": lambda t, n, a, b, c: t(a, b, c).sum(2, keepdim=True),
    "max": lambda t, n, a, b, c: t(a, b, c).max(1),
    "softmax": lambda t, n, a, b, c: t(a, b, c).softmax(2),
    "copy": lambda t, n, a, b, c: t(a, b).copy_(t(n(a), n(b))).double(),
    "flip": lambda t, n, a, b, c: t(a, b, c).flip(0, 2),
    "rows": lambda t, n, a, b, c: t(a, b).index_select(0, t(2, c, dtype=torch.long)[1]) * t(n(c), 2 * n(b))[:, ::2],
    "cat": lambda t, n, a, b, c: torch.cat([t(a, b), t(n(a), c)], 1),
    "index": lambda t, n, a, b, c: t(a, b)[t(c, dtype=torch.long), t(n(c), dtype=torch.long)],
    "index_add": lambda t, n, a, b, c: t(a, b).index_add(0, t(c, dtype=torch.long), t(n(c), n(b))),
    "gather": lambda t, n, a, b, c: t(a, b).gather(1, t(n(), c, dtype=torch.long)),
    "scatter": lambda t, n, a, b, c: t(a, b).scatter_add(1, t(n(a), c, dtype=torch.long), t(n(a), n(c))),
    "topk": lambda t, n, a, b, c: t(a, b).topk(c),
    "embedding": lambda t, n, a, b, c: aten.embedding_dense_backward(t(a, b), t(a, dtype=torch.long), 3, -1, False),
    "layer_norm": lambda t, n, a, b, c: aten.native_layer_norm(t(a, b, c), [n(c)], t(n(c)), None, 1e-5),
    "nll_loss": lambda t, n, a, b, c: F.nll_loss(t(a, b), t(n(a), dtype=torch.long), reduction="none"),
    "convolution": lambda t, n, a, b, c: F.conv2d(t(a, n(2), b + 1, c + 1), t(3, 2, 3, 2), stride=(2, 1)),
    "pooling": lambda t, n, a, b, c: F.max_pool2d(t(2, a, 2 * b, c + 1), 3, 2, return_indices=True),
}


def outcome(call, seed, device):
    r = random.Random(seed)

    def size(likely=None):
        return likely if likely and r.random() < 0.85 else r.choice([1, 2, 3, 3, 4, 4, 5, 6])

    def tensor(*shape, dtype=torch.float32):
        order = sorted(range(len(shape)), reverse=r.random() < 0.2)
        return torch.empty_permuted(shape, order, dtype=dtype).zero_().to(device)

    try:
        results = tree_leaves(call(tensor, size, size(), size(), size()))
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error)
    return [(y.dtype, y.shape, [step for step, count in zip(y.stride(), y.shape) if count > 1]) for y in results]


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_layouts_and_errors_are_the_cpus(name, own_plans, monkeypatch):
    found, by_analogy = [], analogies.by_analogy

    def checked(likeness):
        found.append(plan := by_analogy(likeness))
        if plan is not None:  # what it makes late agrees with what it said at once
            remade, facts = (
                OpPlan.of(plan.signature, plan.identity),
                attrgetter("sized", "views", "output_bytes", "work"),
            )
            assert facts(plan) == facts(remade)
        return plan

    monkeypatch.setattr(analogies, "by_analogy", checked)
    monkeypatch.setattr("torch_pjrt._programs.tracing.try_out", lambda plan, numbers: False)  # nothing is run
    for seed in range(400 if name == "convolution" else 150):
        assert outcome(CALLS[name], seed, "xla") == outcome(CALLS[name], seed, "cpu"), seed
    assert any(found)
