"""Sparse gradients, and the COO tensors that carry them. test_sparse_products.py has the other layouts."""

import copy
import io

import pytest
import torch
from torch import nn

import torch_pjrt

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

BATCHES = [[[1, 1], [7, 0]], [[7, 9], [2, 3]], [[4, 4], [4, 4]], [[1, 9], [9, 0]], [[5, 1], [1, 1]], [[0, 8], [8, 2]]]
OPTIMIZERS = {
    "SparseAdam": lambda p: torch.optim.SparseAdam(p, lr=0.1, maximize=True),
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1),
    "SGD with momentum": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, nesterov=True, foreach=False),
    "SGD with dampening": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, dampening=0.5),
    "Adagrad": lambda p: torch.optim.Adagrad(p, lr=0.1),
}


def train(table, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        for rows in batch:  # so that gradients accumulate
            rows = torch.tensor(rows).to(table.weight.device)
            (table(rows).square().sum() + table(rows.flip(0)).sum()).backward()
        assert table.weight.grad.is_sparse
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "padding"), [*((kind, None) for kind in OPTIMIZERS), ("SparseAdam", 4)])
def test_training_follows_the_cpu_with_steps_that_repeat(kind, padding):
    host = nn.Embedding(10, 3, padding_idx=padding, sparse=True)
    table = copy.deepcopy(host).to("xla")
    train(host, OPTIMIZERS[kind](host.parameters()), BATCHES)
    optimizer = OPTIMIZERS[kind](table.parameters())
    train(table, optimizer, BATCHES[:4])
    assert not torch_pjrt.metrics().fallbacks
    torch_pjrt.reset_metrics()
    train(table, optimizer, BATCHES[4:])
    if kind != "Adagrad" and padding is None:
        checks = len(BATCHES[4:]) * (kind == "SparseAdam")  # the outcome of each is read
        assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().downloads) == (0, checks)
    torch.testing.assert_close(table.weight.cpu(), host.weight)


def test_a_step_after_a_bad_index_is_not_made():
    table = nn.Embedding(10, 3, sparse=True).to("xla")
    optimizer = torch.optim.SparseAdam(table.parameters())
    train(table, optimizer, BATCHES[:1])
    before = table.weight.cpu()
    with pytest.raises(IndexError):
        train(table, optimizer, [[[1, 10], [2, 3]]])
        torch.xla.synchronize()
    assert torch.equal(table.weight.cpu(), before) and optimizer.state[table.weight]["step"] == 1


def reloaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def operations(s, d):
    yield from (s.coalesce().indices(), s.coalesce().values(), s.to_dense(), s.double(), s.clone().zero_(), reloaded(s))
    yield from (
        d + s,
        d.add(s, alpha=2),
        d.clone().sub_(s),
        s + s,
        s - 2 * s,
        s.clone().add_(s),
        d.sparse_mask(s.coalesce()),
    )
    yield from (-s, s / 4, s * d[0, 0, 0], s.clone().mul_(3).div_(2).neg_(), s.pow(2), s.abs().sqrt(), copy.deepcopy(s))
    yield from (s.sum(), s.norm(), s.isnan().any(), s.isinf().any(), torch.zeros_like(s) + s, s.detach())
    yield torch.zeros(2, 3, layout=torch.sparse_coo, device=s.device)
    yield torch.sparse_coo_tensor(s._indices(), s._values(), check_invariants=True)


@pytest.mark.slow
def test_operations_match_the_cpu():
    sparse, dense = torch.sparse_coo_tensor([[2, 0, 2], [1, 3, 1]], torch.randn(3, 2), (3, 4, 2)), torch.randn(3, 4, 2)
    for found, expected in zip(operations(sparse.to("xla"), dense.to("xla")), operations(sparse, dense), strict=True):
        assert found.is_xla and found.layout == expected.layout
        torch.testing.assert_close(found.cpu().to_dense(), expected.to_dense())
    assert "device='xla:0'" in repr(sparse.to("xla")) and not torch_pjrt.metrics().fallbacks


def test_bad_operands():
    sparse, dense = torch.eye(2).to_sparse().to("xla"), torch.eye(2).to("xla")
    for call, message in [
        (lambda: dense + sparse.cpu(), "same device|no sparse|CPU tensor"),
        (lambda: dense.cpu() + sparse, "same device"),
        (lambda: dense[0] + sparse, "another of its shape"),
        (lambda: sparse + 1, "a number"),
        (lambda: sparse.add_(dense), "cannot be written"),
        (lambda: dense.long().add_(sparse), "can't be cast"),
        (lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,), device="xla", check_invariants=True), "inconsistent"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    assert sparse.to_dense().tolist() == dense.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_bags_gradient_is_dense(mode):
    host, rows = nn.EmbeddingBag(10, 3, mode=mode, sparse=True), torch.tensor(BATCHES[0])
    table = copy.deepcopy(host).to("xla")
    host(rows).square().sum().backward()
    table(rows.to("xla")).square().sum().backward()
    torch.testing.assert_close(table.weight.grad.cpu(), host.weight.grad.to_dense())
    assert torch_pjrt.metrics().fallbacks == {}


@pytest.mark.parametrize("dims", [(0, 1), (-1, 0), (1, -2), (0, 0), (1, -1), (0, 2)])
@pytest.mark.parametrize("dense_dim", [0, 1])
def test_a_transpose_is_the_cpus(dims, dense_dim):
    def outcome(device):
        x = torch.tensor([[0.0, 2, 3], [4, 0, 0]]).to_sparse(2 - dense_dim).to(device)
        try:
            y = x.transpose(*dims)
        except (RuntimeError, IndexError) as error:
            return type(error)
        return y.shape, y.is_coalesced(), y._indices().tolist(), y._values().tolist()

    assert outcome("xla") == outcome("cpu")
