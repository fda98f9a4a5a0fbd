"""Short programs whose values a compiler has changed, each with its inputs and its tolerance."""

import torch
import torch.nn.functional as F

NAN, LOWEST = float("nan"), torch.finfo(torch.float32).min


def data(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def with_nan(x):
    x.view(-1)[77] = NAN
    return x


def shifted_labels(x):
    x = x.masked_fill(x == -100, 1)
    last = x.gather(1, (x != 1).sum(1, keepdim=True) - 1).squeeze()
    x[:, 1:] = x[:, :-1].clone()
    x[:, 0] = last
    return x


def masked_then_scaled(x):
    scaled = (
        x.masked_fill(torch.arange(20, device=x.device) >= torch.tensor([[20], [7], [0]]).to(x.device), LOWEST) * 0.3
    )
    return scaled.softmax(1), scaled.log_softmax(1)[2], (scaled - scaled.amax(1, keepdim=True)).exp()


EXTREMES = torch.tensor([-1.5, 200, -200, 1e30, 1e-30, NAN])
# By the simplifier or by LLVM, on every platform.
MERGED = {
    "two divisions": (lambda a: (a / a / a, a / (1 / a / a), a / a.exp(), a / a.abs().sqrt()), [EXTREMES], 1e-6),
    "two constants": (lambda a: (a + 12582912 - 12582912, a * 2**62 * 2**62 / 2**62), [data(50) * 20], 0),
    "tensors of constants": (lambda a: a + torch.full_like(a, 2**24) - torch.full_like(a, 2**24), [data(50) * 20], 0),
    "logarithms": (lambda a: (a.exp().log(), (a**a).log(), a.sqrt().log()), [EXTREMES], 1e-6),
    "roots": (lambda a: ((a * a).sqrt(), a.square().sqrt(), a.rsqrt() * a.rsqrt()), [EXTREMES], 1e-6),
    "two exponentials": (lambda a: (a.exp() * (-a).exp(), a.exp() ** 0.25), [EXTREMES], 1e-6),
    "signs": (lambda a: (a.abs() >= 0, a.relu() >= 0, a * a >= 0, a.exp() >= 0), [EXTREMES], 0),
    "equal products": (lambda a, b: a * b - b * a, [data(99), data(99).flip(0)], 0),
    "a masked row": (masked_then_scaled, [data(3, 20)], 1e-5),
    "a shift in one row": (shifted_labels, [torch.arange(2, 14)[None]], 0),
    "a round integer too large for float16": (lambda a: (a * 3 * 2**22).half().float(), [torch.arange(9).int()], 0),
    "the maximum less itself": (
        lambda a: [(y.amax(1, keepdim=True) - y).amin(1) for y in (F.silu(a), F.gelu(a), F.layer_norm(a, [9]))],
        [data(50, 9)],
        0,
    ),
    "a cast and back": (lambda a: a.bfloat16().float() - a, [data(50)], 0),
}
# By YNNPACK, on the CPU platform.
FUSED = {
    "a mean of GELU": (lambda a: F.gelu(a).mean(1), [data(4, 50, 96, dtype=torch.bfloat16)], 3e-2),
    "extremes": (lambda a: (a.max(), a.amin(0), a.norm(torch.inf), *a.aminmax()), [with_nan(data(70, 100))], 0),
    "a sum of ReLU": (lambda a: (1 - a).relu().sum(), [with_nan(data(6000))], 0),
    "seven axes": (lambda a: (a.abs() * a.abs().flip(0)).sum(3), [data(4, 1, 2, 3, 6, 8, 8)], 1e-5),
    "many columns": (
        lambda a, b: (b @ a.t()).square().sum(0),
        [data(20_000, 3, dtype=torch.float64), data(3, 3, dtype=torch.float64)],
        1e-9,
    ),
    "bytes": (lambda a: ((a[0] - a[1]).max(), (a[0] - a[1]).sum(1)), [(data(2, 80, 90) * 30 + 128).byte()], 0),
    "the error of a cast": (lambda a: F.mse_loss(a.bfloat16().float(), a), [data(100, 300)], 1e-4),
}
