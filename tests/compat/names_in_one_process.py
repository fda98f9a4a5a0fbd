"""Tests that test_torch_xla.py runs in a process of their own, as `install` cannot be undone."""

import importlib
import importlib.util
import io
import math
from collections import UserDict
from dataclasses import dataclass

import pytest
import torch

import torch_pjrt
from torch_pjrt._compat.xla import names, world
from torch_pjrt._runtime import settings

assert importlib.util.find_spec("torch_xla") is None
torch_pjrt.compat.install()
torch_pjrt.compat.install()

import torch_xla  # noqa: E402
import torch_xla.core.xla_model as xm  # noqa: E402
import torch_xla.debug.metrics as met  # noqa: E402
import torch_xla.distributed.parallel_loader as pl  # noqa: E402
import torch_xla.distributed.spmd as xs  # noqa: E402
import torch_xla.runtime as xr  # noqa: E402


def test_every_listed_name_exists():
    for path in names.MODULES:
        module = importlib.import_module(path)
        assert all(getattr(module, name) is not None for name in module.__all__)


def test_a_missing_name_says_what_to_use():
    import torch_xla.debug.profiler as xp

    with pytest.raises(AttributeError, match=r"no torch_xla\.debug\.profiler\.start_server\. Use torch\.profiler"):
        xp.start_server(9012)
    with pytest.raises(ImportError, match=r"Use torch_pjrt\.spmd\.shard_module"):
        from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel  # noqa: F401
    with pytest.raises(ImportError, match=r"Use torch_pjrt\.export"):
        importlib.import_module("torch_xla.stablehlo")


def test_devices():
    assert torch_xla.device() == xm.xla_device() == torch.device("xla:0")
    assert list(map(str, torch_xla.devices())) == xm.get_xla_supported_devices() == [f"xla:{i}" for i in range(4)]
    assert (xr.device_type(), xm.xla_device_hw("xla:1"), torch_xla.real_devices()[2]) == ("CPU", "CPU", "CPU:2")
    assert (xr.world_size(), xr.global_ordinal(), xr.global_runtime_device_count()) == (1, 0, 4)
    before = xm.get_memory_info()["bytes_used"]
    kept = torch.ones(1024, device="xla")
    assert xm.get_memory_info()["bytes_used"] == before + kept.nbytes
    with pytest.raises(RuntimeError, match="no TPU device"):
        xm.xla_device(devkind="TPU")


def test_variables_that_would_be_ignored_are_reported(monkeypatch):
    world._start.cache_clear()
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    monkeypatch.setenv("XLA_USE_BF16", "1")
    with pytest.warns(UserWarning, match="XLA_USE_BF16"), pytest.raises(RuntimeError, match="TPU, but JAX runs on cpu"):
        torch_xla.device()


def test_random_state_is_a_number_that_resumes_the_stream():
    torch_xla.manual_seed(7)
    assert xm.get_rng_state() == 7
    first = torch.rand(4, device="xla")
    state, second = xm.get_rng_state(), torch.rand(4, device="xla")
    for given, expected in [(state, second), (7, first)]:
        xm.set_rng_state(given)
        assert torch.equal(torch.rand(4, device="xla"), expected)
    assert not torch.equal(first, second)


def test_closures_run_when_the_step_ends():
    seen = []
    total = torch.ones(2, device="xla").sum()
    xm.add_step_closure(lambda value: seen.append(value.item()), args=(total,))
    assert not seen
    xm.mark_step()
    with torch_xla.step():
        torch_xla.compile(lambda: xm.add_step_closure(seen.append, (3,)))()
        assert seen == [2]
    assert seen == [2, 3]


def test_compile_makes_one_program_with_its_options():
    weight = torch.nn.Parameter(torch.ones(2).to("xla"))
    optimizer = torch.optim.SGD([weight], lr=0.5)

    def step():
        weight.sum().backward()
        xm.optimizer_step(optimizer)
        assert torch_xla.get_custom_compile_options() == {"xla_cpu_enable_fast_min_max": False}
        return weight * 2

    result = torch_xla.compile(step, True, custom_compile_options={"xla_cpu_enable_fast_min_max": False})()
    assert (result.tolist(), torch_pjrt.metrics().executions) == ([1, 1], 1)
    with pytest.raises(RuntimeError, match="full_graph"):
        torch_xla.compile(lambda: (weight + 1).sum().item(), full_graph=True)()
    with pytest.raises(ValueError, match="no_such_option"):
        torch_xla.set_custom_compile_options({"no_such_option": 1})


def test_the_openxla_backend_and_autocast():
    model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()), torch.randn(4, 3)
    expected = torch.autograd.grad(model(inputs).sum(), model[0].weight)[0]
    torch.compile(model.to("xla"), backend="openxla")(inputs.to("xla")).sum().backward()
    torch.testing.assert_close(model[0].weight.grad.cpu(), expected)
    assert torch_pjrt.metrics().executions == 1
    written = torch.ones(2, device="xla")
    assert torch.compile(lambda x: x.add_(1) * 2, backend="openxla_eval")(written).tolist() == [4, 4]
    assert written.tolist() == [2, 2]
    with torch_xla.amp.autocast(torch_xla.device()):
        assert model(inputs.to("xla")).dtype == torch.bfloat16


def test_save_writes_cpu_tensors_that_stay_tied():
    weight, file = torch.arange(4.0).to("xla"), io.BytesIO()
    xm.save({"a": weight, "b": weight[2:], "state": xm.get_rng_state()}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    loaded["a"] += 1
    assert (loaded["b"].device.type, loaded["b"].tolist()) == ("cpu", [3, 4])
    torch.save(weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).is_xla


def test_collectives_of_one_replica():
    values = torch.arange(4.0).view(2, 2).to("xla")
    assert xm.all_reduce("sum", values, scale=2).tolist() == [[0, 2], [4, 6]]
    assert xm.all_gather(values, output=torch.empty_like(values)).tolist() == values.tolist()
    assert (xm.rendezvous("tag", b"a"), xm.mesh_reduce("tag", 3, sum)) == ([b"a"], 3)
    for call, message in [
        (lambda: xm.all_reduce("mean", values), "one of sum"),
        (lambda: xm.all_reduce("sum", values, groups=[[0, 1]]), "each of the 1 replicas"),
        (lambda: xm.all_to_all(values, 0, 0, 2), "2 parts for a group of 1"),
        (lambda: xm.collective_permute(values, [[0, 1]]), "among 1 replicas"),
        (lambda: xm.collective_broadcast([values], 1), "The root is 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_launch_in_this_process_and_the_default_group():
    def main(index, seen):
        torch.distributed.init_process_group("xla", init_method="xla://")
        seen += [index, torch.distributed.get_world_size()]
        torch.distributed.destroy_process_group()

    torch_xla.launch(main, (seen := [],), debug_single_process=True)
    assert seen == [0, 1]
    with pytest.raises(ValueError, match="nprocs is 8, but there are 4"):
        torch_xla.distributed.xla_multiprocessing.spawn(main, nprocs=8)


def test_metrics():
    met.clear_all()
    assert (met.metric_data("CompileTime"), met.counter_names(), met.metrics_report()) == (None, [], "")
    for _ in range(3):
        kept = torch.ones(17, device="xla").cumsum(0)
        torch_xla.sync()
    assert kept.is_xla
    assert [met.counter_value("UncachedCompile"), met.counter_value("CachedCompile")] == [1, 2]
    assert met.metric_data("CompileTime")[0] == 1
    assert "Metric: ExecuteTime\n  TotalSamples: 3" in met.metrics_report()
    met.clear_counters()
    count, nanoseconds, _ = met.metric_data("ExecuteTime")
    assert (met.counter_names(), count, math.isnan(nanoseconds)) == ([], 3, True)
    with pytest.raises(KeyError, match="MarkStep is not counted"):
        met.counter_value("MarkStep")


def test_rate_tracker(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", iter([0, 1, 2, 4]).__next__)
        tracker, rates = xm.RateTracker(0.5), []
        for count in (10, 30):
            tracker.add(count)
            rates.append(tracker.rate())
        assert (rates, tracker.global_rate()) == ([10, 20], 10)


def test_initialize_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "cache_folder", None)
    xr.initialize_cache(tmp_path)
    assert torch.ones(19, device="xla").sum().item() == 19
    assert list(tmp_path.iterdir())


def test_loaders_move_any_batch_and_end_each_step():
    @dataclass(frozen=True)
    class Sample:
        image: torch.Tensor

    batch = ([torch.ones(2)], UserDict(ids=torch.ones(2)), Sample(torch.ones(2)), "text")
    loader, ended = pl.ParallelLoader(torch_xla.utils.utils.SampleGenerator(batch, 2), ["xla:1"]), []
    assert len(loader.per_device_loader("xla:1")) == 2
    for step, (listed, mapped, sample, text) in enumerate(loader.per_device_loader("xla:1")):
        assert {str(t.device) for t in (listed[0], mapped["ids"], sample.image)} == {"xla:1"}
        assert (text, len(ended)) == ("text", step)
        xm.add_step_closure(ended.append, (step,))
    assert ended == [0, 1]
    assert batch[1]["ids"].is_cpu


def test_spmd(monkeypatch):
    monkeypatch.setattr(world, "_is_spmd", False)
    xr.use_spmd()
    mesh = xs.Mesh(range(4), (2, 2), ("data", "model"))
    assert (xr.is_spmd(), dict(mesh.shape()), xs.get_1d_mesh("all").size()) == (True, {"data": 2, "model": 2}, 4)
    values, layout = torch.randn(4, 6), torch_pjrt.spmd.layout
    weight = xs.mark_sharding(values.to("xla"), mesh, (1, "data"))
    sharding = {"x": xs.ShardingSpec(mesh, ("data", None))}
    (batch,) = pl.MpDeviceLoader([{"x": values, "y": values}], "xla", input_sharding=sharding)
    assert [layout(t).spec for t in (weight, batch["x"], batch["y"])] == [("model", "data"), ("data", None), None]
    torch.testing.assert_close((batch["x"] @ weight.T).cpu(), values @ values.T)
    with pytest.warns(UserWarning, match="size 3 does not divide by 2"):
        assert layout(xs.mark_sharding(torch.ones(3, 2).to("xla"), mesh, (0, 1))).spec == (None, "model")


def test_torch_still_knows_that_cuda_is_absent():
    assert torch.cuda.amp.amp_definitely_not_available() == (not torch.cuda.is_available())
