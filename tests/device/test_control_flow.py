"""cond, while_loop, scan, map and associative_scan inside programs."""

import jax
import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu, late
from torch import cond, while_loop
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows

import torch_pjrt
from torch_pjrt._device.control import calls, ops

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    calls._variants.clear()


def counter(like):
    return torch.zeros((), dtype=torch.long, device=like.device)


def branch(x, w):
    return cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.cos() * w[0], (x,))


def other_branch(x, w):
    return branch(-x, w)


def loop(x, w):
    return while_loop(lambda i, x: i < 5, lambda i, x: (i + 1, (x @ w).tanh()), (counter(x), x))


def indexed_loop(x, w):
    def turn(i, total):
        return i + 1, total * x[i.item()] + w.select(1, -1 - i.item())

    return while_loop(lambda i, total: i < 3, turn, (counter(x), x[0].clone()))


def recurrence(x, w):
    def cell(state, row):
        state = (state @ w + row).tanh()
        return state, state * 2

    return scan(cell, x[0].clone(), x, reverse=True)


def rows(x, w):
    return map_rows(lambda row, w: (row @ w).sin(), x, w)


def nested(x, w):
    def cell(state, row):
        state = cond(row[0] > 0, lambda: (state @ w).sin(), lambda: state + row)
        return state, state.sum()

    return scan(cell, x[0].clone(), x)


PROGRAMS = {
    branch: "case",
    other_branch: "case",
    loop: "while",
    indexed_loop: "while",
    recurrence: "while",
    rows: "while",
    nested: "case",
}


SLOW_OR_LONG = [
    pytest.param(each, marks=pytest.mark.slow if each in (branch, indexed_loop, recurrence) else pytest.mark.long)
    for each in PROGRAMS
]


def inputs(device="cpu"):
    return torch.randn(6, 3).to(device), torch.randn(3, 3).to(device)


def unrolled(function, *arguments):
    """Why Python ran its control flow, if it did."""
    with torch_pjrt.explain() as events:
        assert_matches_cpu(function, *arguments, native=False)
    return " ".join(event.cause for event in events if event.kind == "unrolled")


@pytest.mark.parametrize("function", PROGRAMS)
def test_it_is_a_part_of_one_program(function):
    x, w = inputs()
    results = torch.utils._pytree.tree_leaves(function(x.to("xla"), w.to("xla")))
    assert (torch_pjrt.metrics().executions, torch_pjrt.metrics().downloads) == (0, 0)
    assert f"stablehlo.{PROGRAMS[function]}" in torch_pjrt.stablehlo(*results)
    torch.testing.assert_close(results, torch.utils._pytree.tree_leaves(function(x, w)), check_device=False)
    assert torch_pjrt.metrics().executions == 1


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("function", SLOW_OR_LONG)
def test_gradients_match_and_compile_once(function, is_compiled):
    on_device = torch.compile(function, fullgraph=True) if is_compiled else function
    arguments = inputs()
    with torch_pjrt.explain() as events:
        for _ in range(2):
            torch_pjrt.reset_metrics()
            assert_matches_cpu(lambda x, w: (on_device if x.is_xla else function)(x, w), *arguments, grad=True)
    assert torch_pjrt.metrics().compiles == 0 and "unrolled" not in {event.kind for event in events}


@pytest.mark.parametrize("function", SLOW_OR_LONG)
def test_it_is_exported(function):
    class Model(torch.nn.Module):
        forward = staticmethod(function)

    exported = torch_pjrt.export(Model(), inputs())
    x, w = inputs()
    with jax.enable_x64(True):
        found = jax.export.deserialize(exported.serialize()).call(x.numpy(), w.numpy())
    assert f"stablehlo.{PROGRAMS[function]}" in exported.mlir_module()
    expected = torch.utils._pytree.tree_leaves(function(x, w))
    torch.testing.assert_close(list(map(torch.from_dlpack, jax.tree.leaves(found))), expected)


@pytest.mark.slow
@pytest.mark.parametrize("turns", [0, 4, 9])
def test_the_gradient_of_a_loop_of_several_stretches(turns, monkeypatch):
    monkeypatch.setattr(ops, "MOST_LOGGED_TURNS", 4)

    def run(x, limit):
        return while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, (y * x).sin()), (counter(x), x + 1))

    assert_matches_cpu(run, torch.randn(3), torch.tensor(turns), grad=True)


def test_a_capture_adds_nothing_to_the_peak_of_memory():
    large = torch.empty(1 << 24, device="xla")
    torch.xla.reset_peak_memory_stats()
    kept = cond(large[0] > 0, lambda: large[:4] + 1, lambda: large[:4] - 1)
    assert torch.xla.max_memory_allocated() - torch.xla.memory_allocated() < 100 and kept.shape == (4,)


def test_a_counter_on_the_host_comes_back_there():
    count, x = while_loop(lambda i, x: i < 40, lambda i, x: (i + 1, x + i), (torch.tensor(0), torch.zeros(2).to("xla")))
    assert (count.device.type, count.item(), x.tolist()) == ("cpu", 40, [780] * 2)
    assert torch_pjrt.metrics().executions == 1


def test_only_the_branch_that_is_taken_raises():
    def run(takes_it):
        table, index = torch.arange(4.0).to("xla"), late([9])
        return cond(late(takes_it) > 0, lambda: table[index], lambda: table[index - 8]).tolist()

    assert run(0) == [1]
    with pytest.raises(IndexError, match=r"cond: aten::index.*index 9 is out of bounds for size 4, at .*control_flow"):
        run(1)
    assert run(0) == [1]


def test_a_bad_index_ends_a_loop_that_would_never_end():
    table = torch.ones(4).to("xla")
    total = while_loop(lambda i, x: x >= 0, lambda i, x: (i + 1, x + table[i.item()]), (counter(table), table.sum()))[1]
    with pytest.raises(IndexError, match="index 4 is out of bounds for size 4"):
        total.item()


@pytest.mark.parametrize("in_region", [False, True])
def test_a_loop_does_not_begin_after_a_bad_index(in_region):
    def run():
        step = torch.arange(3.0).to("xla")[late([7])].sum()  # the program takes element 0 in its place
        return while_loop(lambda x: x < 1, lambda x: (x + step,), (torch.zeros((), device="xla"),))[0]

    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        (torch_pjrt.compile(run, full_graph=True) if in_region else run)().item()


def test_a_scan_raises_for_its_first_bad_index():
    table = torch.ones(4).to("xla")
    result = scan(lambda x, i: (x + table[i], x.clone()), table[:1].clone(), late([[1], [5], [8]]))[0]
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        result.item()


def test_each_turn_and_call_draws_anew_and_follows_the_seed():
    start, x = torch.zeros(40).to("xla"), torch.zeros(50, 2, 40).to("xla")

    def draw():
        return scan(lambda c, row: (c + 1, torch.stack([torch.rand_like(row[0]) for _ in "ab"])), start, x)[1]

    torch.manual_seed(1)
    first, second = draw().cpu(), draw().cpu()
    assert len(torch.cat([first, second]).view(200, 40).unique(dim=0)) == 200
    assert first.mean() == pytest.approx(0.5, abs=0.02) and first.std() == pytest.approx(12**-0.5, abs=0.02)
    torch.manual_seed(1)
    assert torch.equal(draw().cpu(), first) and torch_pjrt.metrics().compiles == 1


@pytest.mark.slow
def test_the_gradient_of_a_scan_has_its_dropout_masks():
    x = torch.ones(8, 16, device="xla", requires_grad=True)
    y = scan(lambda c, row: (c + 1, F.dropout(row)), torch.zeros((), device="xla"), x)[1]
    y.sum().backward()
    assert torch.equal(x.grad, y) and y.unique().tolist() == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_a_gradient_that_would_draw_again_is_refused(wrap):
    x = torch.ones(8, device="xla", requires_grad=True)
    with pytest.raises(RuntimeError, match="other random numbers"):
        wrap(lambda x: cond(x.sum() > 0, lambda: F.dropout(x), lambda: x * 2))(x).sum().backward()
    wrap(lambda x: cond(x.sum() > 0, lambda: x * 3 + torch.randn_like(x), lambda: x * 2))(x).sum().backward()
    assert x.grad.tolist() == [3] * 8


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch refuses it")
@torch.no_grad()
def test_a_body_writes_to_a_tensor_from_outside():
    def fill(x):
        def turn(i, y):
            cache.index_copy_(0, i[None], y[None])
            return i + 1, y + cache.sum(0)

        cache = torch.zeros_like(x)
        return while_loop(lambda i, y: i < 4, turn, (counter(x), x[0].clone())), cache

    assert not unrolled(fill, torch.randn(6, 3))


def test_constants_numbers_and_autocast_tell_bodies_apart():
    def run(x, table, factor, is_mixed):
        with torch.autocast(x.device.type, torch.bfloat16, is_mixed):
            return cond(x.sum() > 0, lambda: x @ (x * factor + torch.tensor(table, device=x.device)), lambda: x @ x)

    for options in [([1.0, 2.0], 2, False), ([1.0, 3.0], 2, False), ([1.0, 3.0], 4, False), ([1.0, 3.0], 4, True)]:
        assert not unrolled(run, torch.ones(2, 2), *options)


def test_numbers_that_change_stop_compiling():
    def run(x, turns, factor):
        return while_loop(lambda i, x: i < turns, lambda i, x: (i + 1, x * factor), (counter(x), x))

    x = torch.randn(3)
    for turns in range(2, 9):
        torch_pjrt.reset_metrics()
        assert not unrolled(run, x, turns, 1 / turns)
        assert turns < 6 or torch_pjrt.metrics().compiles == 0


def test_python_runs_what_a_program_cannot_hold():
    x = torch.tensor([1.0, 0.0, 2.0])
    assert "different shapes" in unrolled(lambda x: cond(x[0] > 0, lambda: x[:2] + 1, lambda: x + 1), x)
    assert "needs the host" in unrolled(lambda x: cond(x[0] > 0, lambda: x.nonzero().sum(), lambda: x.argmax()), x)
    assert "on the host" in unrolled(lambda x: while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), (0, x)), x)

    def writes_through_a_view(x):
        def turn(i, x):
            x = x.clone()
            x.select(0, i.item()).add_(5)
            return i + 1, x

        return while_loop(lambda i, x: i < 2, turn, (counter(x), x))

    assert "needs the host" in unrolled(writes_through_a_view, x)

    def draws_on_the_cpu(x):
        torch.manual_seed(0)
        return scan(lambda c, item: (c + torch.rand(()), c + item), x[0].clone(), x)

    assert "on the CPU" in unrolled(draws_on_the_cpu, x)


def test_sizes_that_keep_changing_stop_compiling_bodies(monkeypatch):
    monkeypatch.setattr(calls, "MOST_VARIANTS", 2)
    causes = [unrolled(branch, torch.randn(size, 5), torch.randn(5, 5)) for size in (7, 8, 9, 7)]
    assert ["different sizes" in cause for cause in causes] == [False, False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "wrap"), [("pointwise", lambda f: f), ("pointwise", torch.compile), ("generic", lambda f: f)]
)
def test_an_associative_scan_follows_the_recurrence(mode, wrap):
    def run(a, b):
        if a.is_xla:
            combine = lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1])  # noqa: E731
            return wrap(lambda a, b: associative_scan(combine, (a, b), 1, combine_mode=mode)[1])(a, b)
        states = [b[:, 0]]
        for step in range(1, a.shape[1]):
            states.append(a[:, step] * states[-1] + b[:, step])
        return torch.stack(states, 1)

    assert_matches_cpu(run, torch.rand(2, 7), torch.randn(2, 7), grad=True)
