"""The device takes the dtypes that CUDA takes, and refuses those that both CUDA and the CPU refuse."""

import pytest
import torch
import torch.nn.functional as F

import torch_pjrt


def ones(*sizes, dtype=torch.float16):
    return torch.ones(sizes, dtype=dtype, device="xla")


@pytest.mark.parametrize("length", [6, (1 << 22) + 2], ids=["small", "large"])
def test_histc_counts_integers(length):
    counts = torch.histc(torch.arange(length, dtype=torch.int32, device="xla") % 2, 3, 0, 2)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [length // 2, length // 2, 0])
    assert not torch_pjrt.metrics().fallbacks


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch.histc(ones(3, dtype=torch.bool)), "Bool"),
        (lambda: torch.linalg.inv(ones(2, 2)), "Half"),
        (lambda: F.avg_pool3d(ones(1, 2, 2, 2, dtype=torch.int32), 2), "Int"),
        (lambda: F.avg_pool3d(ones(1, 2, 2, 2), 3), "smaller than kernel size"),
        (lambda: torch.mm(ones(2, 2), ones(2, 2), out_dtype=torch.float64), "out_dtype must be"),
        (lambda: torch.mm(ones(2, 2), ones(2, 2).float(), out_dtype=torch.float32), "one dtype"),
        (lambda: torch.mm(ones(2, 3), ones(2, 3), out_dtype=torch.float32), "cannot be multiplied"),
    ],
)
def test_what_cuda_refuses_raises(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.filterwarnings("ignore:ComplexHalf support")
def test_complex32_is_a_counted_fallback():
    doubled = torch.complex(ones(2), ones(2)) * 2
    assert doubled.cpu().to(torch.complex64).tolist() == [2 + 2j] * 2
    assert torch_pjrt.metrics().fallbacks["aten::mul.Tensor"] == 1
