"""When a result on the device counts as equal to the CPU's.

Beyond the tolerance, an element still passes if the CPU's own result is as far from the float64 answer, within a factor
of four, or if varied rounding on the CPU explains it.
"""

import contextlib

import torch

from torch_pjrt._execute import rounding

TOLERANCES = {torch.float64: 1e-7, torch.complex128: 1e-7, torch.float16: 5e-3, torch.bfloat16: 3e-2}
FLOAT32_TOLERANCE = 1e-4
WIDER = {torch.float16: torch.float64, torch.bfloat16: torch.float64, torch.float32: torch.float64}
WIDER[torch.complex64] = torch.complex128


def tolerance_of(dtype):
    return TOLERANCES.get(dtype, FLOAT32_TOLERANCE) if dtype.is_floating_point or dtype.is_complex else 0


def strides_of(tensor):
    """Those that mean something: a step along a dimension of size 1, or in an empty tensor, is never taken."""
    return [stride if size > 1 and tensor.numel() else None for size, stride in zip(tensor.shape, tensor.stride())]


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def assert_same_form(found, wanted, with_strides):
    if not isinstance(wanted, torch.Tensor):
        assert found == wanted or (found != found and wanted != wanted), f"{found!r}, expected {wanted!r}"
        return
    ours, theirs = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (found, wanted))
    assert ours == theirs, f"{ours}, expected {theirs}"
    # A CPU kernel may return part of its workspace, where the device's new tensors have no gaps or overlaps.
    if with_strides and wanted.layout == torch.strided and strides_of(found) != strides_of(wanted):
        assert _is_dense(found) and not _is_dense(wanted), f"strides {found.stride()}, expected {wanted.stride()}"


def assert_same_values(found, wanted, on_cpu):
    """`on_cpu(change)` gives the CPU's result again, for inputs that went through `change`."""
    found, wanted = found.detach().cpu(), wanted.detach()
    if wanted.is_floating_point() and wanted.itemsize == 1:  # torch compares float8 only bit by bit
        found, wanted = found.float(), wanted.float()
    tolerance = tolerance_of(wanted.dtype)
    try:
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError:
        if wanted.dtype not in WIDER or on_cpu is None or _inaccurate(found, wanted, on_cpu, tolerance).any():
            raise


def _inaccurate(found, wanted, on_cpu, tolerance):
    """In an ill-conditioned sample the CPU's answer is off too. Each element is judged by its own errors alone."""
    if not torch.equal(found.isfinite(), wanted.isfinite()):
        return torch.tensor(True)
    wrong = ~torch.isclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    with contextlib.suppress(RuntimeError):  # the op has no wider form
        exact = on_cpu(lambda x: x.to(WIDER.get(x.dtype, x.dtype))).detach()
        wrong &= ~((found - exact).abs() <= 4 * (wanted - exact).abs() + tolerance * (1 + exact.abs()))
    if not wrong.any():
        return wrong
    (unexplained,) = rounding.outliers([found[wrong]], lambda: [on_cpu(None)[wrong]])
    return unexplained
