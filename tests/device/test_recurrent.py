"""nn.LSTM, nn.GRU and nn.RNN."""

import copy
import functools

import pytest
import torch
from support import assert_matches_cpu
from torch import nn
from torch.func import functional_call
from torch.nn.utils import rnn

import torch_pjrt

ReluRNN = functools.partial(nn.RNN, nonlinearity="relu")


def assert_module_matches_cpu(module, run, *inputs, grad=True, **tolerances):
    def function(weights, *inputs):
        return run(lambda *arguments: functional_call(module, weights, arguments), *inputs)

    assert_matches_cpu(function, dict(module.named_parameters()), *inputs, grad=grad, **tolerances)


def call(module, *inputs):
    return module(*inputs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
        (nn.LSTM, {"bias": False, "batch_first": True, "dtype": torch.float64}),
        (nn.GRU, {"bidirectional": True, "batch_first": True}),
        (nn.RNN, {"num_layers": 2}),
        (ReluRNN, {"bias": False}),
    ],
)
def test_values_and_gradients(kind, options):
    module, x = kind(3, 4, **options), torch.randn(5, 2, 3, dtype=options.get("dtype"))
    assert_module_matches_cpu(module, call, x, module(x)[1])


def test_unbatched_inference():
    module, x = nn.GRU(3, 4), torch.randn(5, 3)
    with torch.inference_mode():
        assert_module_matches_cpu(module, call, x, grad=False)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    assert_module_matches_cpu(kind(3, 4), lambda cell, x: cell(x, cell(x)), torch.randn(2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [functools.partial(nn.LSTM, proj_size=2), nn.GRU])
def test_packed_sequences(kind):
    def run(module, x):
        outputs, state = module(rnn.pack_padded_sequence(x, [2, 5, 1, 5], enforce_sorted=False))
        return rnn.pad_packed_sequence(outputs)[0], state

    assert_module_matches_cpu(kind(3, 4, bidirectional=True), run, torch.randn(5, 4, 3))


def test_the_program_does_not_grow_with_the_sequence():
    module = nn.LSTM(3, 4).to("xla")

    def program(length):
        outputs, _ = module(torch.randn(length, 2, 3).to("xla"))
        return torch_pjrt.stablehlo(*torch.autograd.grad(outputs.sum(), list(module.parameters())))

    short, long = program(4), program(400)
    assert short.count("stablehlo.while") == 2
    assert len(long.splitlines()) == len(short.splitlines())


def test_dropout_acts_between_layers_in_training_only():
    module, x = nn.RNN(3, 4, num_layers=2, dropout=1.0), torch.randn(5, 2, 3)
    assert not torch.allclose(module.train()(x)[0], module.eval()(x)[0])
    assert_module_matches_cpu(module.train(), call, x)
    assert_module_matches_cpu(module.eval(), call, x)


def test_second_derivatives():
    def penalty(module, x):
        return torch.autograd.grad(module(x)[0].square().sum(), x, create_graph=True)

    assert_module_matches_cpu(nn.RNN(2, 2, bidirectional=True), penalty, torch.randn(2, 2, 2))


def test_function_transforms():
    def slope(module, x):
        return torch.func.grad(lambda x: module(x)[0].sum())(x)

    assert_module_matches_cpu(nn.RNN(2, 2), slope, torch.randn(2, 2, 2), grad=False)


def test_autocast():
    module, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    moved = copy.deepcopy(module).to("xla")
    with torch.autocast("xla", torch.bfloat16):
        outputs, _ = moved(x.to("xla"))
    outputs.sum().backward()
    module(x)[0].sum().backward()
    assert outputs.dtype == torch.bfloat16
    torch.testing.assert_close(moved.weight_hh_l0.grad.cpu(), module.weight_hh_l0.grad, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, ReluRNN])
def test_batch_sizes_on_the_device_are_refused(kind):
    module, state = kind(3, 4).to("xla"), torch.zeros(1, 2, 4, device="xla")
    data, batch_sizes = torch.zeros(3, 3, device="xla"), torch.tensor([2, 1], device="xla")
    function, hx = getattr(torch, module.mode.lower()), (state, state) if kind is nn.LSTM else state
    with pytest.raises(RuntimeError, match="batch_sizes should be a 1D CPU int64 tensor"):
        function(data, batch_sizes, hx, module._flat_weights, True, 1, 0.0, False, False)


def test_weights_on_another_device_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        nn.GRU(3, 4)(torch.zeros(5, 2, 3, device="xla"))
