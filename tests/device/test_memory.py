import contextlib
import functools
import gc
import os
import sys
import tracemalloc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_pjrt
from torch_pjrt import spmd
from torch_pjrt._runtime import client
from torch_pjrt._shim import native


def test_memory_allocated_follows_live_tensors():
    before = torch.xla.memory_allocated()
    x = torch.ones(1000, device="xla")
    view = x[1:]
    del x
    assert torch.xla.memory_allocated() == before + 4000
    del view
    assert torch.xla.memory_allocated() == before
    assert torch.xla.max_memory_allocated() >= before + 4000


def test_the_statistics_count_storages_and_bytes():
    gc.collect()
    torch.xla.reset_peak_memory_stats()
    torch.xla.reset_accumulated_memory_stats()
    before = torch.xla.memory_stats()
    kept = [torch.empty(size, dtype=torch.uint8, device="xla") for size in (1000, 300)]
    del kept[0]
    after = torch.xla.memory_stats()
    for kind, expected in [("allocated_bytes", [300, 1300, 1300, 1000]), ("allocation", [1, 2, 2, 1])]:
        keys = [f"{kind}.all.{name}" for name in ("current", "peak", "allocated", "freed")]
        assert [after[key] - before[key] for key in keys] == expected and before[keys[2]] == before[keys[3]] == 0
    assert after["allocated_bytes.all.current"] == torch.xla.memory_allocated() <= torch.xla.memory_reserved()
    assert after["reserved_bytes.all.peak"] == torch.xla.max_memory_reserved() >= torch.xla.max_memory_allocated()


@pytest.mark.cpu_platform
def test_the_hosts_figures(monkeypatch):
    monkeypatch.setattr("torch_pjrt._platforms.cpu.memory.free_on_host", lambda: 12345)
    properties = torch.xla.get_device_properties(1)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (properties.name, properties.platform, properties.total_memory) == ("cpu", "CPU", total)
    assert torch.xla.mem_get_info() == (12345, total) and torch.xla.memory_reserved() == torch.xla.memory_allocated()
    assert torch.xla.is_bf16_supported() and not torch.xla.is_bf16_supported(including_emulation=False)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.xla.memory_summary(9)


def test_a_plugins_figures(monkeypatch, change_platform):
    report = {"bytes_limit": 9 << 30, "bytes_in_use": 2 << 30, "pool_bytes": 4 << 30}
    change_platform(forms={})
    monkeypatch.setattr("torch_pjrt._runtime.memory._report_of", lambda device: report)
    monkeypatch.setattr(client, "device_memory", lambda: 9 << 30)
    assert torch.xla.mem_get_info() == (7 << 30, 9 << 30) and torch.xla.memory_reserved() == 4 << 30


@pytest.mark.parametrize("is_late", [False, True])
def test_a_lack_of_memory_names_the_lines_that_hold_it(is_late, monkeypatch):
    line, errors = sys._getframe().f_lineno, torch.xla.memory_stats()["num_ooms"]
    one = torch.empty(1 << 28, device="xla")
    many = [torch.empty(3 << 26, device="xla") for _ in range(4)]
    monkeypatch.setattr(client, "device_memory", lambda: 1 << 20)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        torch.ones(1 << (20 if is_late else 45), device="xla").cpu()
    rows = f"3.0 GiB in 4 tensors from {__file__}:{line + 2}\n     1.0 GiB in 1 tensor from {__file__}:{line + 1}"
    assert rows in str(raised.value) and rows in torch.xla.memory_summary()
    assert torch.xla.memory_stats()["num_ooms"] == errors + 1
    del one, many
    assert "GiB in" not in torch.xla.memory_summary()


def array_of(tensor):
    torch_pjrt.sync(wait=True)
    return native.stored(native.locate(tensor)[0]).array


def test_dead_tensors_give_their_buffers_back():
    arrays = [weakref.ref(array_of(torch.ones(8).to("xla") + 1)) for _ in range(20)]
    torch.xla.empty_cache()
    assert [array() for array in arrays] == [None] * 20


def test_an_update_in_place_reuses_its_buffer():
    x = torch.ones(100_000).to("xla").add_(1)
    old = array_of(x)
    assert x.add_(1)[0].item() == 3
    assert old.is_deleted()


@pytest.mark.slow
@pytest.mark.parametrize("in_region", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_lowers_the_peak(in_region, reentrant):
    blocks = [nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32)).to("xla") for _ in range(12)]

    def peak(run):
        x = torch.randn(2048, 32).to("xla").requires_grad_()
        torch.xla.reset_peak_memory_stats()
        before = torch.xla.memory_allocated()
        with torch_pjrt.compile(full_graph=True) if in_region else contextlib.nullcontext():
            for block in blocks:
                x = run(block, x)
            x.sum().backward()
        torch_pjrt.sync(wait=True)
        return torch.xla.max_memory_allocated() - before

    assert peak(lambda block, x: checkpoint(block, x, use_reentrant=reentrant)) < peak(lambda block, x: block(x)) / 2


@pytest.mark.slow
def test_checkpointing_lowers_the_peak_under_torch_compile():
    blocks = [nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32)).to("xla") for _ in range(12)]
    x = torch.randn(2048, 32).to("xla").requires_grad_()

    def peak_and_gradient(run):
        model = torch.compile(lambda x: functools.reduce(lambda x, block: run(block, x), blocks, x), fullgraph=True)
        (gradient,) = torch.autograd.grad(model(x).sum(), x)
        torch.xla.reset_peak_memory_stats()  # from here on, only XLA's own buffers are added
        before = torch.xla.memory_allocated()
        torch_pjrt.sync(wait=True)
        return torch.xla.max_memory_allocated() - before, gradient

    low, gradient = peak_and_gradient(lambda block, x: checkpoint(block, x, use_reentrant=False))
    high, expected = peak_and_gradient(lambda block, x: block(x))
    assert low < high / 2
    torch.testing.assert_close(gradient, expected)


@pytest.mark.cpu_platform
def test_a_read_leaves_no_copy_on_the_host():
    """One device of the CPU platform lends its memory. Several have to copy, as a GPU does."""
    weight = torch.ones(4096, 1024).to("xla")
    spmd.mark_sharding(weight, spmd.Mesh(4, "data"), ("data", None))
    torch_pjrt.sync(wait=True)
    tracemalloc.start()
    try:
        assert weight.cpu().sum() == weight.numel()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    if peak < weight.nbytes:
        pytest.skip("tracemalloc does not see this release of JAX copy")
    assert kept < weight.nbytes // 8
