"""`linear` is one product, with its bias, wherever it is on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from torch_pjrt._record import recorder

LAYOUTS = {
    "plain": lambda x, w, b: (x, w, b),
    "no bias": lambda x, w, b: (x, w),
    "a matrix": lambda x, w, b: (x[1], w, b),
    "a vector": lambda x, w, b: (x[1, 2], w, b),
    "strided": lambda x, w, b: (x.transpose(0, 1), w.t().contiguous().t(), b),
    "parts": lambda x, w, b: (x[1:], w[1::2], b[1:3]),
    "empty": lambda x, w, b: (x[:0], w, b),
    "one bias": lambda x, w, b: (x, w, b[:1]),
}


def operands():
    return torch.randn(2, 3, 4), torch.randn(5, 4), torch.randn(5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_values_strides_and_gradients_are_the_cpus(mode):
    def run(*given):
        with mode():
            results = [F.linear(*layout(*given)) for layout in LAYOUTS.values()]
        return results, [(each.stride(), each.requires_grad, each.is_inference()) for each in results]

    assert_matches_cpu(run, *operands(), grad=True)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_batch_gets_its_bias_inside_the_product(needs_grad):
    result = F.linear(*(each.to("xla").requires_grad_(needs_grad) for each in operands()))
    assert [plan.name for plan in recorder.tape_for(0).recording.plans()] == ["aten::addmm"] and result.ndim == 3


def test_forward_mode_and_dispatch_modes_see_it_without_a_gradient():
    def tangent(x, w, b):
        with torch.no_grad(), forward_ad.dual_level(), FlopCounterMode(display=False) as counter:
            F.linear(x, w, b)
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x), w, b)).tangent, counter.get_total_flops()

    assert_matches_cpu(tangent, *operands())


def test_a_bad_call_raises_the_cpus_error():
    x, w, b = (each.to("xla") for each in operands())
    for arguments, message in [
        ((x, w.t(), b), "cannot be multiplied"),
        ((x, w.double()), "dtype"),
        ((x, w.cpu()), "device"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            F.linear(*arguments)
