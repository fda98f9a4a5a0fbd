import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu, late
from torch import nn

import torch_pjrt
from torch_pjrt._record import recorder


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled_on_device(function, **options):
    compiled = torch.compile(function, backend="pjrt", **options)
    return lambda x, *rest: (compiled if x.is_xla else function)(x, *rest)


def test_training_follows_the_cpu_in_one_program_a_step():
    start = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))

    def train(x):
        model = copy.deepcopy(start).to(x.device)
        forward, optimizer = compiled_on_device(model, fullgraph=True), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            optimizer.step()
        assert torch_pjrt.metrics().executions == 3
        return model.state_dict()

    assert_matches_cpu(train, torch.randn(4, 2, 4, 4))


def test_a_graph_is_recorded_as_one_node():
    function, x = torch.compile(lambda x: x.sin().cos().exp() + x, backend="pjrt"), torch.ones(3).to("xla")
    function(x).cpu()
    function(x)
    assert len(recorder.tape_for(0)) == 1


def test_a_loop_over_a_large_function_runs_one_program_for_each_turn(change_policy):
    change_policy(smallest_compiled_alone=4)
    step, cache = torch.compile(lambda x, cache: cache.add_(x.sin()).cos(), backend="pjrt"), torch.zeros(3).to("xla")
    expected, total = torch.ones(3), torch.zeros(3)
    x = expected.to("xla")
    for turns in (2, 5, 9):
        torch_pjrt.reset_metrics()
        for _ in range(turns):
            x, expected = step(x, cache), total.add_(expected.sin()).cos()
        assert torch_pjrt.metrics().executions == turns
    assert torch_pjrt.metrics().compiles == 0
    torch.testing.assert_close(x.cpu(), expected)


def test_a_training_loop_that_never_reads_is_not_unrolled(change_policy):
    change_policy(smallest_compiled_alone=4)
    loss, weight = torch.compile(lambda w: w.sin().square().sum(), backend="pjrt"), torch.ones(3).to("xla")
    weight.requires_grad_()
    for _ in range(9):
        (gradient,) = torch.autograd.grad(loss(weight), weight)
        weight.detach().sub_(gradient, alpha=0.1)
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().executions) == (1, 8)


def test_input_mutation_and_aliased_results():
    def mutate(x):
        x[0].mul_(2)
        y = x + 1
        return x.t(), y, y[1]

    def run(x):
        transposed, y, row = compiled_on_device(mutate)(x)
        transposed.add_(1), row.zero_()
        return x, y

    assert_matches_cpu(run, torch.randn(2, 3))


@pytest.mark.slow
def test_graph_breaks_and_changing_shapes():
    def branching(x, scale):
        y = x.softmax(0) * scale
        return y.t().flatten() if y.sum() > 6 else -y * x.shape[0]

    function = compiled_on_device(branching)
    for length in (2, 3, 5, 3):
        assert_matches_cpu(function, torch.randn(length, 2), length + 0.5, grad=True)


def test_random_numbers_are_fresh_and_the_same_as_without_compiling():
    def noisy(x):
        return F.dropout(x) + torch.rand_like(x)

    def two_calls(function):
        torch.manual_seed(0)
        return [function(torch.ones(50).to("xla")).tolist() for _ in range(2)]

    first, second = two_calls(torch.compile(noisy, backend="pjrt"))
    assert first != second
    assert [first, second] == two_calls(noisy)


def test_a_bad_index_raises():
    with pytest.raises(IndexError, match="index 4"):
        torch.compile(lambda x, i: x[i], backend="pjrt")(torch.ones(2).to("xla"), late([4])).cpu()


def test_options_reach_xla(tmp_path):
    torch.compile(torch.sin, backend="pjrt", options={"xla_dump_to": str(tmp_path)})(torch.ones(2).to("xla")).cpu()
    assert list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_compiled_optimizer_step():
    def train(x):
        weight = nn.Parameter(x.clone())
        optimizer = torch.optim.Adam([weight], 0.1)
        step = compiled_on_device(lambda _: optimizer.step())
        for _ in range(3):
            weight.grad = weight.detach().sin()
            step(x)
        return weight

    assert_matches_cpu(train, torch.randn(3))


def test_bare_compile_serves_the_device_and_leaves_the_cpu_to_inductor(monkeypatch):
    from torch._inductor import compile_fx

    seen = []
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda graph, inputs, **_: seen.append(inputs[0].device.type) or graph
    )
    assert_matches_cpu(torch.compile(lambda x: x.sin() + torch.ones(3, device=x.device.type)), torch.randn(3))
    assert seen == ["cpu"]


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_is_updated_in_place_and_not_after_a_bad_index(compiles, dtype, state):
    def step(table, token, cache, place):
        cache.index_copy_(1, place, F.embedding(token, table).expand(2, 1, 8))
        place += 1
        return cache[:, :4].sum()

    run, table = torch.compile(step) if compiles else step, torch.arange(24.0).view(3, 8).to("xla", dtype)
    cache, place = torch.zeros(2, 4096, 8, dtype=dtype).to("xla"), late([0])
    with torch.no_grad():
        for token in (1, 2):
            state.programs.clear()
            total = run(table, late([token]), cache, place).item()
        assert total == 2 * sum(range(8, 24))
        assert max(program.needs.allocated for program in state.programs.values()) < cache.nbytes / 2
        for token, at in [(3, place), (0, late([4096]))]:
            with pytest.raises(IndexError):
                run(table, late([token]), cache, at).item()
        assert cache.float().sum().item() == total
        assert place.item() == 2 or not compiles


def test_a_compiled_write_leaves_what_was_read_before_it():
    def step(cache, index, new):
        before = cache * 1
        cache[index] = new
        return before, cache.clone(), cache[0]

    def run(cache, index, new):
        return *(torch.compile(step) if cache.is_xla else step)(cache, index, new), cache

    assert_matches_cpu(run, torch.randn(4, 3), torch.tensor([0, 2]), torch.randn(2, 3))


def test_a_compiled_function_can_give_its_input_another_storage():
    def swap(x, other):
        x.set_(other + 1)
        return x * 2

    def run(x, other):
        return (torch.compile(swap) if x.is_xla else swap)(x, other), x

    assert_matches_cpu(run, torch.zeros(3), torch.ones(3))
