"""What a program on the CPU platform copies and transposes around its library calls."""

import copy
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_pjrt
from torch_pjrt._platforms.cpu import choices
from torch_pjrt._runtime import executables

pytestmark = [
    pytest.mark.cpu_platform,
    pytest.mark.skipif(not choices.onednn_takes(np.dtype(np.float32)), reason="it needs oneDNN"),
]


@pytest.fixture
def programs(monkeypatch):
    """The optimized text of each new program."""
    texts, compile_program = [], executables._compile

    def noting(*arguments):
        texts.append((compiled := compile_program(*arguments)).as_text())
        return compiled

    monkeypatch.setattr(executables, "_compile", noting)
    return texts


def body_of(text):
    """Of the call that holds all of a program's kernels."""
    name = re.search(r"to_apply=(%\S+?),", text.partition("ENTRY")[2])[1]
    return text.partition(f"\n{name} (")[2].partition("\n}")[0]


def shapes_of(op, text):
    """Of the large results of an HLO op. One whose operand is a broadcast moves nothing."""
    for name in re.findall(r"(%\S+) = \S+ broadcast\(", text):
        text = text.replace(f" transpose({name})", " broadcast()")
    shapes = [tuple(map(int, each.split(","))) for each in re.findall(rf"= f32\[([\d,]+)\]\S* {op}\(", text)]
    return [shape for shape in shapes if math.prod(shape) > 8000]


def train(model, x, device):
    model, x = copy.deepcopy(model).to(device), x.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        (model(x).square().sum() / 1e4).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_pjrt.sync()
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def test_a_linear_layers_weights_are_neither_transposed_nor_copied(programs):
    model, x = nn.Sequential(nn.Linear(130, 150), nn.Tanh(), nn.Linear(150, 140)), torch.randn(3, 30, 130)
    torch.testing.assert_close(train(model, x, "xla"), train(model, x, "cpu"))
    assert not shapes_of("(?:transpose|copy)", programs[-1])


def test_images_keep_their_channels_last_and_filters_are_updated_flat(programs):
    layers = [nn.Conv2d(3, 48, 3), nn.BatchNorm2d(48), nn.AvgPool2d(2, 1), Residual(nn.Conv2d(48, 48, 3, padding=1))]
    model, x = nn.Sequential(*layers, nn.Conv2d(48, 32, 1)), torch.randn(2, 3, 15, 14)
    torch.testing.assert_close(train(model, x, "xla"), train(model, x, "cpu"))
    entry = body_of(programs[-1])
    assert (48 * 48 * 3 * 3,) in shapes_of("fusion", entry) and (48, 48, 3, 3) not in shapes_of("fusion", entry)
    assert not shapes_of("copy", entry) and not shapes_of("transpose", programs[-1])


@torch.no_grad()
def test_a_residual_block_does_not_add_up_the_blocks_before_it(programs):
    model, x = nn.Sequential(*(Residual(nn.Conv2d(32, 32, 1)) for _ in range(4))), torch.randn(2, 32, 13, 12)
    expected = model(x)
    torch.testing.assert_close(model.to("xla")(x.to("xla")).cpu(), expected)
    assert len(shapes_of("maximum", programs[-1])) == 4


def test_cross_entropy_writes_no_one_hot_rows(programs):
    def gradient(scores, target, weight):
        return torch.autograd.grad(F.cross_entropy(scores, target, weight, ignore_index=3), scores)[0]

    operands = [torch.randn(90, 200).requires_grad_(), torch.arange(90) % 7, torch.rand(200)]
    torch.testing.assert_close(gradient(*(each.to("xla") for each in operands)).cpu(), gradient(*operands))
    assert len(shapes_of("fusion", body_of(programs[-1]))) in (1, 2)  # the gradient, and the shifted scores


def test_each_rule_with_the_channels_last(programs):
    def results(x, weight, other):
        y = F.conv2d(x, weight)
        moved = [y.mT * 2, y.permute(3, 0, 1, 2).contiguous(), F.pad(y, (1, 2, 0, 3))[:, 2:, ::2], y.flatten(1)]
        reduced = [y.sum(2), y.amax((0, 3)), y.amin(1), y.var(0), y.softmax(1), F.max_pool2d(y, (3, 2), (1, 2))]
        mixed = [y / other, y * other[0, :, :1], torch.cat([y, other], 1), torch.cat([other, y], 3), y.cumsum(1)]
        return [*moved, *reduced, *mixed, *torch.autograd.grad(sum(each.sum() for each in reduced), y)]

    operands = [torch.randn(2, 5, 11, 9), torch.randn(20, 5, 3, 3).requires_grad_(), torch.rand(2, 20, 9, 7) + 1]
    found = results(*(each.to("xla") for each in operands))
    torch.testing.assert_close(found, results(*operands), check_device=False, atol=1e-4, rtol=1e-4)
    assert "torch_pjrt_library_call" in programs[-1]


@pytest.mark.slow
def test_padded_rows_are_neither_transposed_nor_gathered(programs, monkeypatch):
    monkeypatch.setattr(choices, "MOST_MULTIPLICATIONS_FOR_XLA", 0)  # as at real sizes

    def gradients(model, x):
        by_length = model[0](x.transpose(0, 1).contiguous()).tanh()
        scores = model[1](by_length.transpose(0, 1).contiguous()).flatten(0, 1).softmax(1)
        return torch.autograd.grad(scores.square().sum(), list(model.parameters()))

    model = nn.Sequential(nn.Linear(130, 150), nn.Linear(150, 140))
    on_device = copy.deepcopy(model).to("xla")
    for length in (20, 23, 21, 25):
        x = torch.randn(6, length, 130)
        torch.testing.assert_close(gradients(on_device, x.to("xla")), gradients(model, x), check_device=False)
    assert torch_pjrt.metrics().padded_runs
    padded = max(programs[2:], key=len)
    assert not shapes_of("gather", padded)
    assert all(shape[-1] in (130, 150, 140) for shape in shapes_of("(?:transpose|copy)", padded))
