"""What an accelerator's programs must not hold, and what must fall back there. They run under the stand-in."""

import re
import warnings
from unittest import mock

import jax
import torch
import torch.nn.functional as F
from accelerators import stand_in
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._platforms.tpu import limits as tpu_limits
from torch_pjrt._record import analogies, planner
from torch_pjrt._runtime import client


def _last_program():
    return stand_in.built[-1].stablehlo


def _wide_work(types="f64"):
    """After XLA has folded the constants that Python's numbers become."""
    return re.findall(rf".*\b(?:{types})\[.*", stand_in.built[-1].on_cpu.as_text())[:3]


def _assert_falls_back_on_tpus(function, *arguments):
    torch_pjrt.reset_metrics()
    assert_matches_cpu(function, *arguments, native=False)
    assert bool(torch_pjrt.metrics().fallbacks) == (client.platform().name == "TPU"), function
    stand_in.refused.clear()
    torch_pjrt.reset_metrics()


def a_float32_step_holds_nothing_of_64_bits():
    def train(x, **options):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.BatchNorm1d(8)]
        model = torch.nn.Sequential(*layers).to(x.device)
        model[3].num_batches_tracked = None  # an int64 tensor of the user's
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(2):
            F.mse_loss(model(x) / 8, x * 0.1).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            torch_pjrt.sync()
        return model[0].weight.detach()

    for options in ({}, {"fused": True}):
        assert_matches_cpu(lambda x, options=options: train(x, **options), torch.randn(16, 8))
        assert not (found := _wide_work("[fsu]64")), found
    F.dropout(torch.arange(9.0, device="xla"), 0.1).cpu()
    assert not _wide_work()
    assert_matches_cpu(lambda x: x.mean(1) * x.var(1) + x.std(1), torch.randn(5, 7))
    assert not _wide_work()
    for chance in (0.0, 0.1):
        F.scaled_dot_product_attention(*[torch.ones(1, 2, 5, 8).to("xla")] * 3, dropout_p=chance).cpu()
        assert not (found := _wide_work()), found


def numbers_stay_double_where_it_shows():
    assert_matches_cpu(lambda x: x * 0.1, torch.randn(9, dtype=torch.float64), rtol=0, atol=0)
    assert_matches_cpu(lambda x: x.fill_(2.0**24 + 1), torch.zeros(3, dtype=torch.int64))
    assert_matches_cpu(lambda x: x * 1e300, torch.randn(3))


def complex64_meets_no_complex128():
    for function in (
        lambda x: x * 1j,
        lambda x: torch.addmm(x * 1j, x + 0j, x + 0j, beta=2j),
        lambda x: (x + 0j) ** 1j,
    ):
        assert_matches_cpu(function, torch.rand(3, 3) + 1)
        assert "f64" not in _last_program()


def only_rounded_quotients_pay_for_exactness():
    multiples = torch.arange(1.0, 500) * 41
    assert_matches_cpu(lambda x: x / 8, multiples)
    assert not re.search("optimization_barrier|f64", _last_program())
    for mode in ("floor", "trunc"):
        assert_matches_cpu(lambda x, mode=mode: x.div(41.0, rounding_mode=mode), multiples, rtol=0, atol=0)
        assert re.search("optimization_barrier|f64", _last_program())


def known_refusals_fall_back():
    whole, doubles = torch.randint(-9, 9, (4, 4)), torch.randn(4, 4, dtype=torch.float64)
    _assert_falls_back_on_tpus(lambda x: x @ x, whole)
    for function in (torch.inverse, torch.det, torch.signbit, lambda x: x // 0.3, lambda x: (x * 1j)[1:].clone() + 1):
        _assert_falls_back_on_tpus(function, doubles)
    _assert_falls_back_on_tpus(lambda x: torch.linalg.eigvals(x).abs().sort().values, doubles.float())


def an_unforeseen_refusal_falls_back_and_is_not_compiled_again():
    def refuse_sines(target, traced, *rest):
        if " sin " in str(traced.jaxpr):
            refusals.append(traced)
            raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: no sines here")
        return build(target, traced, *rest)

    build, refusals, x, counts = stand_in.build, [], torch.randn(7, 3), []
    with mock.patch.object(stand_in, "build", refuse_sines):
        for _ in range(3):
            assert_matches_cpu(lambda x: (x + 1).t().sin() * 2, x, native=False)
            counts.append(len(refusals))
    assert torch_pjrt.metrics().fallbacks == {"aten::sin": 3}
    assert counts[0] == counts[-1] > 0, counts
    stand_in.refused.clear()
    torch_pjrt.reset_metrics()


def views_as_other_widths_keep_their_bytes():
    def flip_a_byte(x):
        x.view(torch.uint8)[5] ^= 0x55
        return x

    dtypes = (torch.uint8, torch.int16, torch.int32, torch.int64)
    data = torch.randint(256, (48,), dtype=torch.uint8)
    views = [data.view(dtype) for dtype in dtypes]
    assert_matches_cpu(lambda xs: [(x + 0).view(dtype) + 0 for x in xs for dtype in dtypes], views)
    if client.platform().name == "TPU":
        assert not re.search(r"tensor<\d+x\d+x", _last_program())
    assert_matches_cpu(lambda x: flip_a_byte(x * 2), torch.randn(6), rtol=0, atol=0)
    assert_matches_cpu(lambda x: (x + 0)[:4].view(torch.int32) + 0, data[:7].clone())


def binomial_keeps_its_moments():
    counts, chances = torch.tensor([[5, 0.3], [2000, 0.8], [1e6, 0.5], [1e8, 2e-6], [1e6, 1 - 2**-13], [0, 0.5]]).t()
    draws = torch.binomial(*(x.to("xla").expand(20_000, -1) for x in (counts, chances))).cpu().double()
    assert client.platform().name != "TPU" or not _wide_work()
    mean, variance = counts.double() * chances, counts.double() * chances * (1 - chances)
    assert ((draws.mean(0) - mean).abs() <= 5 * (variance / len(draws)).sqrt()).all()
    torch.testing.assert_close(draws.var(0), variance, rtol=0.05, atol=0)


def the_cost_of_full_precision_is_noted_once():
    tpu_limits._note_cost_of_precision.cache_clear()
    planner._tried.clear()  # only the first products of a pattern are looked at
    analogies._examples.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows, dtype in [(1025, torch.bfloat16), (8, torch.float32)]:
            torch.ones(rows, 3, dtype=dtype, device="xla") @ torch.ones(3, 1024, dtype=dtype, device="xla")
        assert not caught
        for rows in (1025, 1026):
            torch.ones(rows, 3, device="xla") @ torch.ones(3, 1024, device="xla")
    assert ["set_float32_matmul_precision" in str(each.message) for each in caught] == [True] * (
        client.platform().name == "TPU"
    )


FORMS = {
    name: each for name, each in dict(vars()).items() if getattr(each, "__module__", "") == __name__ and name[0] != "_"
}
