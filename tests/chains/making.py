"""Makes a short chain of ops and its inputs from a seed. A chain is Python source, so a fault prints as a program."""

import math
import random
import re
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [torch.float32] * 6 + [torch.float64] * 2 + HALVES + [torch.bfloat16]
WHOLES = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint8, torch.bool]
RARE = [torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32]
DTYPES = FLOATS * 2 + WHOLES + RARE
# On both sides of the sizes at which XLA changes its ways.
SIZES = [1, 3, 12, 31, 33, 100, 1000, 4000, 4200, 6000, 17_000, 40_000, 100_000]
DATA = ["normal"] * 5 + ["positive", "whole", "nan", "infinite", "huge", "tiny", "constant", "mixed"]
NUMBERS = ["1", "0", "2", "3", "-7", "0.3", "0.5", "1e-38", "1e30", "12582912", "1700000000"]

# oneDNN's GELU of infinity is NaN, so that is kept from it.
# `{x}` is the latest value, `{y}` any value, `{n}` a number and `{d}` an axis. The CPU says which calls are valid.
ELEMENTWISE = """
    {x} + {y}; {x} - {y}; {x} * {y}; {x} / {y}; {y} / {x}; {x} + {n}; {x} - {n}; {x} * {n}; {x} / {n}; {n} - {x};
    {x} * {x}; {x} / {y} / {z}; {x} + {n} - {n}; {x} * {n} * {m}; {x} * {y} - {z} * {y}; -{x}; {x}.abs(); {x}.relu();
    {x}.sign(); {x}.floor(); {x}.round(); {x}.maximum({y}); {x}.minimum({y}); {x}.clamp(-1, 2); {x}.clamp(min={n});
    {x} >= 0; {x} < 0; {x} > {y}; {x} == {y}; torch.where({y} > 0, {x}, {z}); {x}.masked_fill({y} > 0, lowest({x}));
    {x}.exp(); {x}.log(); {x}.exp().log(); {x}.sqrt(); {x}.rsqrt(); {x}.reciprocal(); {x}.square(); {x}.tanh();
    {x}.sigmoid(); {x}.erf(); {x}.log1p(); {x} ** 3; {x} ** 1.5; F.silu({x}); F.softplus({x});
    F.gelu({x}.clamp(max=60000)); {x} & {y}; {x} >> 1; {x} // 3; {x} % 5
"""
CASTS = "cast({x}, {t}); cast({x}, {t}); {x}.bfloat16().float(); {x}.half().float(); {x}.float()"
PRODUCTS = """
    {x} @ matrix({x}, {k}); matrix({x}, {k}).mT @ {x}.mT; F.linear({x}, matrix({x}, {k}).mT); ({x} * {y}).sum({d});
    {x}.flatten() @ {y}.flatten()
"""
REDUCTIONS = """
    {x}.sum({d}); {x}.sum(); {x}.sum(({d}, {e}), keepdim=True); {x}.mean({d}); {x}.mean(); {x}.amax({d}); {x}.max();
    {x}.amin({d}, keepdim=True); {x}.min({d}).values; {x}.argmax({d}); {x}.any({d}); {x}.cumsum({d}); {x}.var({d});
    {x}.std({d}, keepdim=True); {x}.norm(dim={d}); {x}.norm(torch.inf); {x}.softmax({d}); {x}.log_softmax({d});
    {x}.logsumexp({d}); F.layer_norm({x}, {x}.shape[-1:]); {x} - {x}.amax({d}, keepdim=True)
"""
MOVES = """
    {x}.transpose({d}, {e}); {x}.flatten(); {x}.unsqueeze({d}); {x}.squeeze(); {x}.flip({d}); {x}.roll(1, {d});
    torch.cat([{x}, {y}], {d}); {x}[..., 1:]; {x}[::2]; {x}.clone(); F.pad({x}, (1, 2))
"""
WRITES = """
    shifted({x}, {d}, 1); shifted({x}, {d}, -1); shifted({x}, {d}, 1, lambda part: part * 2); shifted({x}, None, 1);
    shifted({x}, {d}, 2, lambda part: part.flip({e})); mirrored({x}, {d}); first_set({x}, {y}, {d}); rolled_in({x}, {y})
"""
KINDS = {ELEMENTWISE: 10, CASTS: 2, PRODUCTS: 2, REDUCTIONS: 5, MOVES: 2, WRITES: 3}


def lowest(x):
    return torch.finfo(x.dtype).min if x.is_floating_point() else 0


def cast(x, dtype):
    """C++ leaves open what NaN, or a float out of range, becomes as an integer."""
    is_to_whole = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    return (x.real.nan_to_num(0).clamp(0, 100) if is_to_whole and x.dtype not in WHOLES else x).to(dtype)


def matrix(x, columns):
    values = torch.randn(x.shape[-1], columns, generator=torch.Generator().manual_seed(columns))
    return (values * (1 if x.is_floating_point() else 3)).clamp(min=0 if x.dtype == torch.uint8 else -9).to(x)


def shifted(x, dim, steps, change=torch.clone):
    """Writes a part of a copy of `x` over another part, which overlaps it."""
    x = x.clone(memory_format=torch.contiguous_format)
    view, dim = (x.view(-1), 0) if dim is None else (x, dim)
    length = view.shape[dim] - abs(steps)
    view.narrow(dim, max(steps, 0), length).copy_(change(view.narrow(dim, max(-steps, 0), length)))
    return x


def mirrored(x, dim):
    x = x.clone()
    x[1:] = x[1:].flip(dim)
    return x


def first_set(x, y, dim):
    x = x.clone()
    x.select(dim, 0).copy_(y.flatten()[-1])
    return x


def rolled_in(x, y):
    """As a decoder's inputs are made of its labels."""
    x = x.masked_fill(x == 1, 2)
    last = y.flatten()[-1].clone()
    x[..., 1:] = x[..., :-1].clone()
    x[..., 0] = last
    return x


NAMES = {each.__name__: each for each in (lowest, cast, matrix, shifted, mirrored, first_set, rolled_in)}
NAMES |= {"torch": torch, "F": F}


@dataclass
class Chain:
    inputs: list
    notes: list  # on each input
    lines: list = field(default_factory=list)
    has_gradients: bool = False

    def __str__(self):
        made = [f"x{place} = {line}" for place, line in enumerate(self.lines, len(self.inputs))]
        return "\n".join([*self.notes, *made, *["and the gradients"] * self.has_gradients])

    def run(self, device):
        """Only the last value is kept, with the gradients, so that the compiler is free to merge the ops."""
        values = [x.to(device, copy=True) for x in self.inputs]
        leaves = [x.requires_grad_() for x in values if self.has_gradients and x.dtype in FLOATS]
        for line in self.lines:
            values.append(evaluate(line, values))
        result = values[-1]
        if not (leaves and result.requires_grad):
            return [result.detach()]
        weights = (torch.arange(result.numel()) % 7 - 2.0).view(result.shape).to(result.dtype).to(device)
        gradients = torch.autograd.grad(result, leaves, weights, allow_unused=True)
        return [result.detach(), *(each for each in gradients if each is not None)]


def evaluate(line, values):
    return eval(line, NAMES | {f"x{place}": value for place, value in enumerate(values)})


def make_shape(r):
    size, rank = r.choice(SIZES), r.choice([1, 1, 2, 2, 2, 3, 3, 4, 5, 6, 7, 8])
    shares = [r.choice([0, 0.1, 1, 1, 2]) for _ in range(rank)]
    shape = [max(1, round(size ** (share / (sum(shares) or 1)))) for share in shares]
    while math.prod(shape) > SIZES[-1]:
        shape[shape.index(max(shape))] -= 1
    return shape


def make_data(r, shape, dtype, kind):
    generator = torch.Generator().manual_seed(r.getrandbits(32))
    if not (dtype.is_floating_point or dtype.is_complex):
        top = 2 if dtype == torch.bool else torch.iinfo(dtype).max if kind in ("huge", "mixed") else 100
        data = torch.randint(-top if dtype.is_signed else 0, top, shape, generator=generator)
        return (data.fill_(data.flatten()[0]) if kind == "constant" else data).to(dtype)
    limits = torch.finfo(dtype)
    data = torch.randn(shape, generator=generator, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    if kind in ("positive", "whole", "constant"):
        forms = {"positive": data.abs() + 0.1, "whole": (data.real * 30).round(), "constant": data * 0 + r.random()}
        return forms[kind].to(dtype)
    specials = {
        "nan": [math.nan],
        "infinite": [math.inf, -math.inf],
        "huge": [limits.max, -limits.max / 3, limits.max**0.5 * 4, 200.0],
        "tiny": [limits.tiny, limits.tiny / 5, -limits.tiny * limits.eps, limits.tiny**0.5 / 4, 0.0],
    }
    specials["mixed"] = [value for values in specials.values() for value in values]
    for value in () if dtype.is_complex else specials.get(kind, ()):  # complex functions have no agreed extremes
        data.view(-1)[r.randrange(data.numel())] = value
    return data.to(dtype)


def make_chain(seed):
    r = random.Random(seed)
    shape, dtype, chain = make_shape(r), r.choice(DTYPES), Chain([], [])
    for place in range(r.choice([1, 2, 2, 3])):
        own_shape = [size if place == 0 or r.random() < 0.85 else 1 for size in shape]
        own_dtype, kind = dtype if r.random() < 0.9 or place == 0 else r.choice(DTYPES), r.choice(DATA)
        chain.inputs.append(make_data(r, own_shape, own_dtype, kind))
        chain.notes.append(f"x{place}: {own_dtype} {own_shape}, {kind}")
    values, length = list(chain.inputs), r.randint(2, 5)
    for _ in range(20 * length):
        if len(chain.lines) < length and (made := _try_line(r, values)) is not None:
            chain.lines.append(made[0])
            values.append(made[1])
    chain.has_gradients = r.random() < 0.35
    try:
        chain.run("cpu")
    except (RuntimeError, NotImplementedError):  # some op has no gradient for these operands
        chain.has_gradients = False
    return chain


def _try_line(r, values):
    (kind,) = r.choices(list(KINDS), list(KINDS.values()))
    latest, rank = len(values) - 1, max(1, values[-1].ndim)
    line = (r.choice(kind.split(";")).strip()).format(
        x=f"x{latest}",
        **{name: f"x{r.randint(0, latest)}" for name in "yz"},
        **{name: r.choice(NUMBERS) for name in "nm"},
        **{name: r.randrange(rank) for name in "de"},
        t=r.choice(DTYPES),
        k=r.choice([1, 3, 8, 50]),
    )
    # On a branch cut, the sign of a zero decides, and the CPU's own kernels disagree on that.
    if values[-1].is_complex() and re.search(r"log|sqrt|\*\* 1\.5", line):
        return None
    try:
        sizes = [x.shape for place, x in enumerate(values) if f"x{place}" in line]
        if kind is not MOVES and "flatten" not in line and math.prod(torch.broadcast_shapes(*sizes)) > 2 * SIZES[-1]:
            return None
        value = evaluate(line, values)
    except (RuntimeError, NotImplementedError, IndexError, TypeError, ValueError):
        return None
    is_tame = not value.is_complex() or bool(value.abs().max() < 1e15) if value.numel() else False
    return (line, value) if is_tame and value.numel() <= 2 * SIZES[-1] and value.dtype != torch.complex32 else None
