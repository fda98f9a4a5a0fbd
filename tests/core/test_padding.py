"""Programs whose sizes change run on a few padded programs, and nobody can tell."""

import copy
import random
import sys

import forced_padding
import jax
import pytest
import torch
import torch.nn.functional as F
from support import late
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

import torch_pjrt
from torch_pjrt import spmd
from torch_pjrt._execute import values
from torch_pjrt._runtime import memory, settings
from torch_pjrt._schedule.policy import Policy
from torch_pjrt._shapes.rules import arrays
from torch_pjrt._shim import native

LENGTHS = [9, 12, 7, 11, 5, 10, 8, 6]


@pytest.fixture(autouse=True)
def poisoned_padding(state, monkeypatch):
    monkeypatch.setattr(values, "blank", forced_padding.poisoned)
    monkeypatch.setattr(arrays, "unused", forced_padding.poison)


def check(step, sizes=LENGTHS, settled_after=4, **tolerances):
    """`step(device, size)` gives the CPU's results, and the later sizes are padded and compile nothing."""
    for number, size in enumerate(sizes):
        if number == settled_after:
            torch_pjrt.reset_metrics()
        results = []
        for device in ("xla", "cpu"):
            torch.manual_seed(number)
            results.append(step(device, size))
        assert_close(*results, check_device=False, check_stride=True, **tolerances)
    counts = torch_pjrt.metrics()
    assert (counts.compiles, counts.fallbacks) == (0, {})
    assert counts.padded_runs >= len(sizes) - settled_after


def training(model, loss_of, wrap=lambda model: model):
    models = {"cpu": model, "xla": copy.deepcopy(model).to("xla")}
    optimizers = {device: torch.optim.SGD(each.parameters(), 0.01, momentum=0.5) for device, each in models.items()}
    runners = {"cpu": model, "xla": wrap(models["xla"])}

    def step(device, size):
        loss = loss_of(runners[device], device, size)
        loss.backward()
        nn.utils.clip_grad_norm_(models[device].parameters(), 1.0)
        optimizers[device].step()
        optimizers[device].zero_grad()
        return [loss.item(), *(weight.detach().cpu() for weight in models[device].parameters())]

    return step


def text_loss(model, device, length):
    tokens = torch.randint(9, (4, length)).to(device)
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def text_model():
    return nn.Sequential(nn.Embedding(9, 16), nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True))


CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def test_training_on_many_lengths():
    check(training(text_model(), text_loss), **CLOSE)


@pytest.mark.slow
def test_height_and_width_vary_apart():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    step = training(model, lambda model, device, size: model(torch.randn(2, 2, *size).to(device)).square().sum())
    check(step, [(30, 22), (21, 41), (38, 17), (25, 29), (17, 18), (33, 40), (26, 26)], **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_only_the_true_steps(layer):
    def loss_of(model, device, length):
        outputs, last = model(torch.randn(length, 3, 4).to(device))
        return outputs.square().mean() + last[0].sum()

    check(training(layer(4, 5, bidirectional=True), loss_of), **CLOSE)


def test_sizes_that_depend_on_values():
    def step(device, count):
        x = torch.randn(40).to(device)
        chosen = x[(torch.randperm(40) < count).to(device)]
        return [each.cpu() for each in (chosen.sort().values.cumsum(0), chosen.std(), chosen.softmax(0).flip(0))]

    check(step)


@pytest.mark.slow
def test_ops_that_run_by_their_decompositions():
    model = nn.Sequential(nn.Linear(3, 3), nn.Hardswish(inplace=True), nn.PReLU(), nn.Mish())
    step = training(model, lambda model, device, length: model(torch.randn(length, 3).to(device)).nansum())
    check(step, [*LENGTHS, 4, 13, 3], settled_after=7, **CLOSE)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.group_norm(x, 2),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: x[:, :, :1].repeat(1, 1, x.shape[2], 1) * x,
        lambda x: torch.eye(x.shape[2], device=x.device) @ x * torch.linspace(0, 1, x.shape[3], device=x.device),
    ],
    ids=["group_norm", "pixel_shuffle", "repeat", "eye and linspace"],
)
def test_sizes_that_are_also_arguments(function):
    def step(device, length):
        x = torch.randn(2, 4, length, 2 * length + 5).to(device).requires_grad_()
        y = function(x)
        return y.detach(), *torch.autograd.grad(y.sin().sum(), x)

    check(step, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "target", "dtype"),
    [
        ("nearest", "factor", torch.float32),
        ("nearest", "size", torch.float64),
        ("nearest-exact", "size", torch.float32),
        ("bilinear", "size", torch.float32),
        ("bilinear", "same", torch.float32),
        ("bicubic", "factor", torch.float64),
    ],
)
def test_pictures_are_resized(mode, target, dtype):
    def step(device, length):
        x = torch.randn(2, 3, length, 2 * length + 5, dtype=dtype).to(device).requires_grad_()
        how = {"factor": {"scale_factor": 2.3}, "size": {"size": (7, 3 * length)}, "same": {"size": (length, 25)}}
        resized = F.interpolate(x, mode=mode, **how[target])
        return resized.detach(), *torch.autograd.grad(resized.square().sum(), x)

    check(step, **CLOSE)


@pytest.mark.slow
def test_experts_take_groups_of_any_size():
    def step(device, rows):
        a, b = (torch.randn(shape).to(device).requires_grad_() for shape in [(4 * rows, 8), (3, 8, 4)])
        ends = torch.tensor([rows // 2, 3 * rows, 4 * rows], dtype=torch.int32).to(device)
        y = torch._grouped_mm(a, b, ends)
        y.backward(torch.randn(y.shape).to(device))
        return [each.cpu() for each in (y.detach(), a.grad, b.grad)]

    check(step, **CLOSE)


@pytest.mark.slow
def test_a_region():
    check(training(text_model(), text_loss, torch_pjrt.compile), **CLOSE)


@pytest.mark.slow
def test_torch_compile_with_dynamic_shapes():
    torch._dynamo.reset()
    model = nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16), nn.Linear(16, 9))
    check(training(model, text_loss, lambda model: torch.compile(model, backend="pjrt", dynamic=True)), **CLOSE)


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_a_sharded_step_whose_varying_axis_is_not_split():
    mesh = spmd.Mesh((2, 2), ("data", "model"))

    def loss_of(model, device, length):
        x = torch.randn(4, length, 6).to(device)
        if x.is_xla:
            spmd.mark_sharding(x, mesh, ("data", None, None))
        hidden = model[0](x).relu()
        if x.is_xla:
            spmd.mark_sharding(hidden, mesh, ("data", None, "model"))
            kept.append(hidden.detach())
        return model[1](hidden).square().mean()

    def shard(model):
        spmd.mark_sharding(model[0].weight, mesh, ("model", None))
        weights.append(model[0].weight)
        return model

    kept, weights = [], []
    check(training(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2)), loss_of, shard), **CLOSE)
    assert spmd.layout(weights[0]).spec == ("model", None)
    assert spmd.layout(kept[-1]).shard_shape == (2, LENGTHS[-1], 4)


@pytest.mark.slow
@pytest.mark.cpu_platform
@pytest.mark.parametrize("is_marked_apart", [False, True])
def test_an_axis_that_is_split_stays_split(is_marked_apart):
    mesh = spmd.Mesh((2, 2), ("data", "model"))
    for spec in [(None, "model"), ("data", "model")]:  # the first leaves a bucket, which the second must not take
        torch_pjrt.reset_metrics()
        for rows in (8, 12, 6, 10, 4):
            x = spmd.mark_sharding(torch.ones(rows, 4, device="xla") * 2, mesh, spec)
            if is_marked_apart:
                torch_pjrt.sync()
            assert (spmd.layout(x.add_(1)).spec, x.tolist()) == (spec, [[3] * 4] * rows)
        assert bool(torch_pjrt.metrics().padded_runs) == (spec[0] is None)


def test_a_tensor_that_grows_is_padded_on_the_host_once_and_then_changes_buckets_on_the_device(monkeypatch):
    padded, blank = [], values.blank
    monkeypatch.setattr(values, "blank", lambda shape, dtype: padded.append(shape) or blank(shape, dtype))
    cache = torch.ones(14, 1 << 13).to("xla")
    for length in range(15, 70):
        cache = torch.cat([cache, cache[:1]])
        assert cache[:, 0].sum().item() == length
    # Two sizes are exact. Each of four buckets has a program, and each but the first has one that moves it there.
    assert (len(padded), torch_pjrt.metrics().compiles) == (1, 2 + 4 + 3)


def test_shapes_that_each_last_are_never_padded():
    for length in (9, 12, 7, 11):
        for _ in range(Policy.runs_until_steady):
            torch.ones(length).to("xla").sum().item()
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().padded_runs) == (4, 0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=str)
def test_generating(options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 50}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, eos_token_id=None, **sizes)).eval()
    models = {"cpu": model, "xla": copy.deepcopy(model).to("xla")}

    def step(device, length):
        return models[device].generate(torch.randint(50, (1, length)).to(device), max_new_tokens=6, **options).tolist()

    check(step, [9, 12, 7, 11, 8, 10], settled_after=4)


@pytest.mark.slow
def test_random_numbers_are_those_of_the_exact_program(monkeypatch):
    def draws():
        torch.manual_seed(3)
        return [(F.dropout(torch.rand(3, n, 2, device="xla")) + torch.randn(n, 1, device="xla")).cpu() for n in LENGTHS]

    padded = draws()
    assert torch_pjrt.metrics().padded_runs >= 5
    monkeypatch.setattr(settings, "pads", False)
    assert_close(padded, draws())


def test_an_index_into_the_padding_is_an_error_that_names_the_true_size():
    def look_up(length, index):
        return torch.arange(float(length)).to("xla").neg()[late([0, index])].tolist()

    assert [look_up(length, -1) for length in LENGTHS] == [[0, 1 - length] for length in LENGTHS]
    torch_pjrt.reset_metrics()
    with pytest.raises(IndexError, match="index 4 is out of bounds for size 4"):
        look_up(4, 4)
    assert torch_pjrt.metrics().padded_runs == 1
    assert look_up(4, 3) == [0, -3]


def total(length):
    assert torch.ones(length, 3).to("xla").cumsum(0)[-1].tolist() == [length] * 3


def test_steady_shapes_are_never_padded():
    for length in [5, 9] * 20:
        total(length)
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().padded_runs) == (2, 0)


def test_a_size_that_keeps_coming_back_earns_its_exact_program():
    for length in [*range(5, 20), *[13] * Policy.runs_of_a_favourite]:
        total(length)
    torch_pjrt.reset_metrics()
    total(13)
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().padded_runs) == (0, 0)
    total(14)
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().padded_runs) == (0, 1)


@pytest.mark.slow
def test_the_default_mode_pads_a_training_step_too(auto_mode):
    check(training(text_model(), text_loss), **CLOSE)
    assert torch_pjrt.metrics().replays == 0


def test_sizes_that_change_leave_other_work_as_it_was(state):
    for length in LENGTHS:
        total(length)
    assert torch_pjrt.metrics().padded_runs
    torch_pjrt.reset_metrics()
    for length in (5, 9):
        torch.ones(length).to("xla").exp().cpu()
    large, frames = torch.ones(1 << 20).to("xla"), []
    assert not torch_pjrt.metrics().padded_runs
    assert isinstance(native.stored(native.locate(large)[0]).array, jax.Array)
    F.hardswish(large)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    torch.ops.aten.hardswish.default._op(large)
    sys.setprofile(None)
    assert frames == []


def test_a_padded_program_that_does_not_fit_gives_way_to_the_exact_one(monkeypatch):
    def require_fit(needs):
        if needs.allocated > 4 * 1200 * 100:
            raise torch.OutOfMemoryError("the test has no more")

    monkeypatch.setattr(memory, "require_fit", require_fit)
    with torch_pjrt.explain() as report:
        for length in range(1000, 1004):
            assert torch.ones(length, 1).to("xla").repeat(1, 100).cpu().eq(1).all()
    assert torch_pjrt.metrics().padded_runs == 1  # the last, with a smaller bound
    assert any(event.kind == "unpadded" and "the test has no more" in event.cause for event in report)


def test_explain_names_the_sizes_and_their_bounds():
    with torch_pjrt.explain() as report:
        for length in LENGTHS:
            total(length)
    (event,) = [event for event in report if event.kind == "pad"]
    assert "n0 (7, 9, 12) to " in event.cause
    assert "test_padding.py" in event.where


def test_explain_says_why_a_graph_is_not_padded():
    with torch_pjrt.explain() as report:
        for length in LENGTHS[:4]:
            x = torch.randn(length)
            assert_close(torch.fft.fft(x.to("xla")).cpu(), torch.fft.fft(x))
    assert any(event.kind == "unpadded" and "fft" in event.cause for event in report)


def test_a_jax_function_is_traced_for_each_size():
    for length in LENGTHS[:5]:
        assert torch_pjrt.call_jax(lambda x: x * len(x), torch.ones(length).to("xla")).tolist() == [length] * length


def test_the_switch_turns_it_off(monkeypatch):
    monkeypatch.setattr(settings, "pads", False)
    for length in LENGTHS[:5]:
        total(length)
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().padded_runs) == (5, 0)
    with pytest.raises(RuntimeError, match="TORCH_PJRT_PADDING"):
        torch_pjrt.prepare(total, length=range(2, 9))


@pytest.mark.parametrize("mode", ["compile", "auto"])
def test_nothing_compiles_in_a_prepared_range(mode, monkeypatch):
    monkeypatch.setattr(settings, "mode", mode)
    model = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 64)).requires_grad_(False)
    on_device = copy.deepcopy(model).to("xla")

    def serve(rows, length):
        tokens = torch.randint(9, (rows, length))
        assert_close(on_device(tokens.to("xla")).mean(1).cpu(), model(tokens).mean(1), **CLOSE)

    torch_pjrt.prepare(serve, rows=range(1, 9), length=range(2, 300))
    assert torch_pjrt.metrics().compiles <= 8
    torch_pjrt.reset_metrics()
    r = random.Random(0)
    drawn = [(r.randint(1, 8), r.randint(2, 299)) for _ in range(30)]
    for sizes in [(1, 2), (8, 299), (2, 2), *[(5, 77)] * 40, *drawn]:
        serve(*sizes)
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().replays) == (0, 0)
    assert torch_pjrt.metrics().padded_runs >= len(drawn)


@pytest.mark.parametrize(
    ("ranges", "error"), [({}, TypeError), ({"length": 8}, TypeError), ({"length": range(4, 4)}, ValueError)]
)
def test_prepare_refuses_what_is_no_range_of_sizes(ranges, error):
    with pytest.raises(error, match="prepare: expected"):
        torch_pjrt.prepare(total, **ranges)
