"""What the CPU platform does for speed changes no result, and has a switch."""

import platform

import pytest
import torch
from support import late, run_python

import torch_pjrt
from torch_pjrt._platforms.cpu import allocator

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's allocator")

PAGES_FAULTED_BY_A_RUN = """
    import resource, torch, torch_pjrt

    x = torch.ones(4400, 4).to("xla")
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert ((x @ x.t()) @ x)[0, 0].item() == 17600
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_a_large_temporary_buffer_is_kept_between_runs():
    kept, returned = (int(run_python(PAGES_FAULTED_BY_A_RUN, TORCH_PJRT_MALLOC=s).stdout) for s in ("on", "off"))
    assert kept < returned


def test_a_program_on_the_calling_thread_counts_once_and_confines_its_errors():
    big, index = torch.ones(4096, 4096).to("xla"), late([4096])
    good, bad = big.double() + 2**-40, big[index]
    with pytest.raises(IndexError, match="4096"):
        bad.cpu()
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().executions) == (1, 1)
    assert good[1, 1].item() == 1 + 2**-40


@pytest.mark.cpu_platform
def test_a_launch_that_raises_keeps_its_exception():
    with pytest.raises(ZeroDivisionError):
        allocator.on_this_thread(lambda: 1 / 0)
    assert allocator.on_this_thread(lambda: 3) == 3


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_copies_to_and_from_the_device_start_no_openmp_team():
    source = """
        import numpy as np, torch, torch_pjrt
        x = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)
        assert (torch.from_numpy(x).T.to("xla", torch.float64).to("cpu", torch.int32).numpy() == x.T).all()
    """
    variables = {"OMP_NUM_THREADS": 2, "OMP_DISPLAY_AFFINITY": "true", "OMP_AFFINITY_FORMAT": "team of %N"}
    assert "team of 2" not in run_python(source, **variables).stderr
    assert "team of 2" in run_python("import torch; torch.ones(1 << 18)", **variables).stderr


@pytest.mark.cpu_platform
@pytest.mark.parametrize("mode", ["compile", "auto"])
@pytest.mark.parametrize("switch", ["older", "newer"])
def test_a_product_has_the_precision_that_it_was_recorded_under(mode, switch, monkeypatch):
    monkeypatch.setattr("torch_pjrt._runtime.settings.mode", mode)
    a, b = torch.randn(2, 384, 384)
    exact, product = (a.double() @ b.double()).float(), a.to("xla") @ b.to("xla")
    try:
        if switch == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        assert torch_pjrt.metrics().executions + torch_pjrt.metrics().replays == 1
        torch.testing.assert_close(product.cpu(), exact, atol=2e-4, rtol=0)
    finally:
        torch.set_float32_matmul_precision("highest")
