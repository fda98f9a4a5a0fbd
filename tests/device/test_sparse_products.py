"""Sparse matrices as graph networks use them: conversions, products and their gradients, and what falls back."""

import io

import forced_padding
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_matches_cpu

import torch_pjrt

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (invariant checks|... tensor support)")

COO, CSR, CSC = LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def matrix(*shape, density=0.4):
    return torch.randn(shape) * (torch.rand(shape) < density)


def with_layout(layout, edges, weights, shape):
    """The entries are in order, so that gradients reach the weights through each layout's own constructor."""
    if layout == COO:
        return torch.sparse_coo_tensor(edges, weights, shape)
    offsets = torch._convert_indices_from_coo_to_csr(edges[0], shape[0])
    return torch.sparse_csr_tensor(offsets, edges[1], weights, shape)


def products(a, x, y):
    """Of a 5 by 4 matrix, one that is 4 by 3, and one that is 5 by 3."""
    yield from (a @ x, torch.sparse.mm(a, x), y.T @ a, a.t() @ y, a @ x[:, 0])
    yield torch.addmm(y, a, x, beta=0.5, alpha=2)
    yield torch.addmm(y * torch.nan, a, x, beta=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_and_the_gradients_of_the_dense_operands(layout):
    a = matrix(5, 4).to_sparse(layout=layout)
    assert_matches_cpu(lambda x, y: list(products(a.to(x.device), x, y)), matrix(4, 3), matrix(5, 3), grad=True)


@pytest.mark.parametrize("layout", [COO, CSR])
def test_gradients_reach_the_weights_of_edges(layout):
    edges = matrix(5, 5).nonzero().T.contiguous()

    def two_layers(edges, weights, x):
        a = with_layout(layout, edges, weights, (5, 5))
        return torch.sparse.mm(a, torch.sparse.mm(a, x).tanh())

    assert_matches_cpu(two_layers, edges, torch.randn(edges.shape[1]), torch.randn(5, 3), grad=True)


def test_duplicate_edges_add_up():
    def product(edges, weights, x):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights, (3, 4)), x)

    assert_matches_cpu(product, torch.tensor([[2, 0, 2], [1, 3, 1]]), torch.randn(3), torch.randn(4, 2), grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["sum", "mean", "amax", "amin"])
def test_a_product_that_reduces(reduction):
    def reduced(edges, weights, x):
        return torch.sparse.mm(with_layout(CSR, edges, weights, (4, 3)), x, reduction)

    edges, ties = torch.tensor([[0, 0, 0, 2, 3, 3], [0, 1, 2, 1, 0, 2]]), torch.tensor([[1.0, 2], [1, -3], [0.5, 2]])
    assert_matches_cpu(reduced, edges, torch.tensor([1.0, 1, 1, -2, 3, 4]), ties, grad=True)


def test_batches_of_matrices():
    a = matrix(2, 5, 4).to_sparse()
    assert_matches_cpu(lambda x: torch.bmm(a.to(x.device), x), torch.randn(2, 4, 3), grad=True)


def test_half_precision_is_summed_in_single_and_autocast_has_gradients():
    a, x = torch.ones(2, 600).to_sparse().to("xla"), torch.ones(600, 2).to("xla").requires_grad_()
    with torch.autocast("xla", torch.bfloat16):
        y = torch.sparse.mm(a, x)
    y.sum().backward()
    assert (y.dtype, y.tolist(), x.grad.unique().tolist()) == (torch.bfloat16, [[600] * 2] * 2, [2])


def assert_same(found, expected):
    assert found.is_xla
    torch.testing.assert_close(found.cpu(), expected)  # which compares layouts and indices too


@pytest.mark.slow
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    st.tuples(st.integers(0, 5), st.integers(0, 5)),
    st.sampled_from([0, 0.3, 1]),
    st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=3),
)
def test_any_chain_of_conversions_keeps_the_matrix(shape, density, layouts):
    torch.manual_seed(0)
    dense, x = matrix(*shape, density=density), torch.randn(shape[1], 2)
    found = dense.to("xla")
    for layout in layouts:
        found = found.to_sparse(layout=layout)
    assert_same(found.coalesce() if found.is_sparse else found, dense.to_sparse(layout=layouts[-1]))
    assert_same(found.to_dense(), dense)
    assert_same(found @ x.to("xla"), dense @ x)
    assert not torch_pjrt.metrics().fallbacks


def test_a_compressed_tensor_is_a_tensor():
    host = matrix(4, 5).to_sparse_csr()
    host = torch.sparse_csr_tensor(host.crow_indices().int(), host.col_indices().int(), host.values(), host.shape)
    a = host.to("xla")
    torch.save(a, file := io.BytesIO())
    for each in (a.detach(), a.clone(), torch.nn.Parameter(a).data, torch.load(io.BytesIO(file.getvalue()))):
        assert_same(each, host)
    for change in (torch.Tensor.double, torch.zeros_like, torch.Tensor.to_sparse_csc, lambda x: x + x * 2):
        assert_same(change(a), change(host))
    a.detach().values().mul_(2)
    assert_same(a, host * 2)
    assert "device='xla:0'" in repr(a)


@pytest.mark.cpu_platform
@pytest.mark.parametrize("layout", [COO, CSR])
def test_a_sparse_parameter_trains_on_another_device_than_the_current(layout):
    def trained(device):
        module = torch.nn.ParameterList([weight.to_sparse(layout=layout)]).to(device)
        torch.sparse.mm(module[0], x.to(device)).square().sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
        return module[0].detach()

    weight, x = matrix(4, 3), torch.randn(3, 2)
    found = trained("xla:1")
    assert found.device.index == 1
    torch.testing.assert_close(found.cpu().to_dense(), trained("cpu").to_dense())


@pytest.mark.parametrize(
    ("layout", "call", "name"),
    [
        (COO, lambda a: torch.sparse.softmax(a, 1), "_sparse_softmax"),
        (COO, lambda a: a.clone().mul_(a.t()), "mul_.Tensor"),
        (CSR, lambda a: a @ a, "mm"),
        (CSR, lambda a: a.to_sparse_bsr((2, 2)), "_to_sparse_bsr"),
        (CSR, lambda a: torch.add(a, a, out=torch.zeros_like(a)), "add.out"),
    ],
)
def test_any_other_op_falls_back_and_is_counted(layout, call, name):
    host = matrix(4, 4).to_sparse(layout=layout)
    assert_same(call(host.to("xla")), call(host))
    assert torch_pjrt.metrics().fallbacks == {f"aten::{name}": 1}


@pytest.mark.parametrize("layout", [COO, CSR])
def test_bad_operands_of_a_product(layout):
    a, x = torch.eye(2).to_sparse(layout=layout).to("xla"), torch.ones(2, 2).to("xla")
    edges = torch.tensor([[0, 1], [0, 2]]).to("xla")
    for call, error, message in [
        (lambda: a @ x[:1], RuntimeError, "size|shapes"),
        (lambda: a @ x.double(), RuntimeError, "type"),
        (lambda: a @ x.cpu(), RuntimeError, "same device"),
        (lambda: a.cpu() @ x, RuntimeError, "same device"),
        (lambda: (with_layout(layout, edges, x[0], (2, 2)) @ x).cpu(), IndexError, "index 2 is out of bounds"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (a @ x).tolist() == [[1, 1], [1, 1]]


def test_bad_offsets_are_refused_when_invariants_are_checked():
    with pytest.raises(RuntimeError, match="crow_indices"):
        torch.sparse_csr_tensor([0, 3], [0], [1.0], (1, 2), device="xla", check_invariants=True)


def graph_step(a, x, weight):
    weight.grad = None
    (a @ (a @ x @ weight).relu()).square().mean().backward()
    return weight.grad.cpu()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [COO, CSR])
def test_changing_counts_of_nodes_and_entries_are_padded(layout):
    host = torch.randn(3, 3, requires_grad=True)
    weight = host.detach().to("xla").requires_grad_()
    for step, nodes in enumerate([40, 33, 37, 29, 38, 31, 36, 34, 30, 39, 35, 32]):
        a, x = matrix(nodes, nodes).to_sparse(layout=layout), torch.randn(nodes, 3)
        if step == 6:
            torch_pjrt.reset_metrics()
        found = graph_step(a.to("xla"), x.to("xla"), weight)
        torch.testing.assert_close(found, graph_step(a, x, host), rtol=1e-4, atol=1e-4)
    counts = torch_pjrt.metrics()
    assert (counts.compiles, counts.padded_runs, counts.downloads, counts.fallbacks) == (0, 6, 6, {})


@pytest.mark.slow
@pytest.mark.parametrize("layout", [COO, CSR])
def test_what_the_padding_holds_does_not_matter(layout, monkeypatch):
    forced_padding.install(monkeypatch.setattr)
    a = matrix(5, 4).to_sparse(layout=layout)
    assert_matches_cpu(lambda x, y: list(products(a.to(x.device), x, y)), matrix(4, 3), matrix(5, 3), grad=True)
    assert torch_pjrt.metrics().padded_runs
