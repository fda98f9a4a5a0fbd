"""What OpInfo's well-conditioned samples leave out: failures, info codes and singular matrices."""

import pytest
import torch
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._record.probing import probe

SINGULAR = torch.tensor([[1.0, 2.0, 0.0], [2.0, 4.0, 0.0], [0.0, 0.0, 1.0]])
BATCH = torch.stack([torch.eye(3), SINGULAR, torch.diag(torch.tensor([1.0, 1.0, -1.0]))])


@pytest.mark.parametrize(
    "function",
    [torch.linalg.inv, torch.linalg.cholesky, torch.linalg.lu_factor, lambda a: torch.linalg.solve(a, a)],
)
def test_a_singular_matrix_raises_at_the_call_as_on_the_cpu(function):
    with pytest.raises(RuntimeError) as wanted:
        function(BATCH)
    with pytest.raises(wanted.type) as found:
        function(BATCH.to("xla"))
    assert str(found.value) == str(wanted.value)


def test_info_codes_need_no_cut():
    def codes(a):
        forms = [torch.linalg.inv_ex, torch.linalg.cholesky_ex, torch.linalg.lu_factor_ex, torch.linalg.ldl_factor_ex]
        infos = [form(a).info for form in forms]
        assert torch_pjrt.metrics().executions == 0
        return infos, torch.linalg.det(a), torch.linalg.slogdet(a)

    assert_matches_cpu(codes, BATCH)


def test_a_matrix_with_nan_raises_by_the_next_read():
    with pytest.raises(torch.linalg.LinAlgError, match="non-finite"):
        torch.linalg.svdvals(torch.full((3, 3), torch.nan).to("xla")).cpu()


def test_least_squares_of_deficient_rank():
    assert_matches_cpu(lambda a, b: torch.linalg.lstsq(a, b, driver="gelsd"), SINGULAR, torch.randn(3, 2))


def test_a_large_lu_does_not_pivot_when_told_not_to(monkeypatch):
    monkeypatch.setattr(probe, "LARGEST_DUMMY", 0)
    with pytest.raises(RuntimeError, match="without pivoting"):
        torch.linalg.lu(torch.ones(7, 7).to("xla"), pivot=False)


def test_transforms_of_more_axes_than_xla_takes():
    assert_matches_cpu(lambda x: torch.fft.irfftn(torch.fft.rfftn(x) * 1j), torch.randn(2, 3, 2, 3, 4).double())


def test_strided_outs_that_would_crash_the_cpus_kernel():
    x = torch.randn(3, 5, 5)
    outs = tuple(torch.zeros(5, 5, 3, 2, device="xla")[..., 1].permute(2, 1, 0) for _ in range(3))
    torch.linalg.lu(x.to("xla"), out=outs)
    torch.testing.assert_close([out.cpu() for out in outs], list(torch.linalg.lu(x)))
