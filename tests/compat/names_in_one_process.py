"""Tests that test_torch_xla.py runs in a process of their own, as `install` cannot be undone."""

import copy
import functools
import importlib
import importlib.util
import io
import math
import os
from collections import UserDict
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn

import torch_pjrt
from torch_pjrt._compat.xla import names, world
from torch_pjrt._runtime import settings

assert importlib.util.find_spec("torch_xla") is None
torch_pjrt.compat.install()
torch_pjrt.compat.install()

import torch_xla  # noqa: E402
import torch_xla.core.xla_model as xm  # noqa: E402
import torch_xla.debug.metrics as met  # noqa: E402
import torch_xla.debug.profiler as xp  # noqa: E402
import torch_xla.distributed.parallel_loader as pl  # noqa: E402
import torch_xla.distributed.spmd as xs  # noqa: E402
import torch_xla.runtime as xr  # noqa: E402


def test_every_listed_name_exists():
    for path in names.MODULES:
        module = importlib.import_module(path)
        assert all(getattr(module, name) is not None for name in module.__all__)


def test_a_missing_name_says_what_to_use():
    with pytest.raises(AttributeError, match=r"no torch_xla\.debug\.profiler\.monitor\. Use torch\.profiler"):
        xp.monitor()
    with pytest.raises(ImportError, match=r"torch\.distributed\.checkpoint to save"):
        from torch_xla.distributed.fsdp import consolidate_sharded_ckpts  # noqa: F401
    with pytest.raises(ImportError, match=r"Use torch_pjrt\.export"):
        importlib.import_module("torch_xla.stablehlo")


def test_devices():
    assert torch_xla.device() == xm.xla_device() == torch.device("xla:0")
    assert list(map(str, torch_xla.devices())) == xm.get_xla_supported_devices() == [f"xla:{i}" for i in range(4)]
    assert (xr.device_type(), xm.xla_device_hw("xla:1"), torch_xla.real_devices()[2]) == ("CPU", "CPU", "CPU:2")
    assert (xr.world_size(), xr.global_ordinal(), xr.global_runtime_device_count()) == (1, 0, 4)
    assert xm.get_xla_supported_devices(1) == xm.get_xla_supported_devices("CPU", 1) == ["xla:0"]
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
    assert (
        xm.all_reduce("sum", values, scale=2).tolist()
        == xm.all_reduce("sum", [values], 2)[0].tolist()
        == [[0, 1], [2, 3]]
    )
    leaf = values.clone().requires_grad_()
    xm.all_reduce("sum", leaf * 3).sum().backward()
    assert leaf.grad.tolist() == [[3, 3], [3, 3]]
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
    with pytest.raises(KeyError, match=r"\['y'\] are missing from input_sharding"):
        next(iter(pl.MpDeviceLoader([{"x": values, "y": values}], "xla", input_sharding=sharding)))
    sharding["y"] = None
    (batch,) = pl.MpDeviceLoader([{"x": values, "y": values}], "xla", input_sharding=sharding)
    assert [layout(t).spec for t in (weight, batch["x"], batch["y"])] == [("model", "data"), ("data", None), None]
    torch.testing.assert_close((batch["x"] @ weight.T).cpu(), values @ values.T)
    with pytest.warns(UserWarning, match="size 3 does not divide by 2"):
        assert layout(xs.mark_sharding(torch.ones(3, 2).to("xla"), mesh, (0, 1))).spec == (None, "model")


def check(found, expected):
    torch.testing.assert_close(found, expected, check_device=False)


def test_one_tensor_is_sent_as_a_list_but_loaded_as_itself():
    (moved,) = xm.send_cpu_data_to_device(torch.ones(3, 2), "xla")
    assert moved.is_xla and moved.shape == (3, 2)
    samples = torch_xla.utils.utils.SampleGenerator(torch.ones(3, 2), 3)
    loader = pl.ParallelLoader(samples, ["xla"])
    epoch = loader.per_device_loader("xla")
    assert epoch.next().shape == samples.next().shape == (3, 2)
    loader.close()
    assert list(epoch) == [] and len(list(samples)) == 3


def test_set_device_type(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "")
    torch_xla.device()
    xr.set_device_type("CPU")
    with pytest.raises(RuntimeError, match="already in use"):
        xr.set_device_type("TPU")
    assert os.environ["PJRT_DEVICE"] == "CPU"


def test_progress_lines_and_summaries(capsys):
    from torch_xla.test import test_utils

    met.clear_all()
    writer, loss = mock.Mock(), torch.ones(2, device="xla").mean()
    test_utils.print_training_update("xla:0", 3, loss, 2, 1.5, summary_writer=writer)
    test_utils.print_test_update("xla:0", 99, epoch=0)
    assert [line.partition(" Time=")[0] for line in capsys.readouterr().out.splitlines()] == [
        "| Training Device=xla:0/0 Step=3 Loss=1.00000 Rate=2.00 GlobalRate=1.50",
        "| Test Device=xla:0/0 Epoch=0 Accuracy=99.00",
    ]
    test_utils.write_to_summary(writer, 7, {"accuracy": 99}, write_xla_metrics=True)
    written = {call.args for call in writer.add_scalar.call_args_list}
    assert written >= {("examples/sec", 2, None), ("accuracy", 99, 7), ("ExecuteTime__TotalSamples", 1, 7)}
    assert test_utils.get_summary_writer(None) is None


def test_profiler(tmp_path):
    ended = []
    with torch.profiler.profile() as profile, xp.StepTrace("a step", step_num=1):
        xp.trace_me("a scope")(xm.add_step_closure)(ended.append, (1,))
        assert not ended
    assert ended and {"a step", "a scope"} <= {event.name for event in profile.events()}
    xp.start_trace(tmp_path / "started")
    with xp.Trace("the forward pass"):
        torch.ones(2, device="xla").cpu()
    xp.stop_trace()
    assert b"the forward pass" in next(tmp_path.glob("started/**/*.xplane.pb")).read_bytes()
    with mock.patch("jax.profiler.start_server") as start_server:  # the real one listens on every interface
        assert xp.start_server(9012) is start_server.return_value
    xp.trace("localhost:9012", str(tmp_path / "timed"), duration_ms=1)
    assert list(tmp_path.glob("timed/**/*.xplane.pb"))
    with pytest.raises(NotImplementedError, match="own start_server"):
        xp.trace_detached("localhost:9013", str(tmp_path))


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adam", {}), ("AdamW", {})],
)
def test_syncfree_steps_are_skipped_on_the_device(name, options):
    host, weight = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3).to("xla"))
    plain, syncfree = (
        getattr(m, name)([w], 0.1, **options) for m, w in [(torch.optim, host), (torch_xla.amp.syncfree, weight)]
    )
    for found_inf in (1.0, 0.0, 2.0, None, 0.0):
        host.grad = torch.full([3], math.inf) if found_inf else torch.randn(3)
        weight.grad = host.grad.to("xla")
        syncfree.step(found_inf=None if found_inf is None else torch.tensor(found_inf).to("xla"))
        if not found_inf:
            plain.step()
    assert torch_pjrt.metrics().downloads == 0 or "dampening" in options
    check(weight, host)


def test_checkpoint_and_scans():
    from torch_xla.experimental.scan import scan
    from torch_xla.experimental.scan_layers import scan_layers
    from torch_xla.utils.checkpoint import checkpoint

    xs, calls = torch.arange(1.0, 4.0).to("xla").requires_grad_(), []
    product, ys = scan(lambda carry, x: (carry * x["x"], (carry, None)), torch.ones((), device="xla"), {"x": xs})
    checkpoint(lambda value: calls.append(value) or value * 2, product).backward()
    assert (ys[0].tolist(), ys[1], xs.grad.tolist(), len(calls)) == ([1, 1, 2], None, [12, 6, 4], 2)
    with pytest.raises(ValueError, match=r"lengths \[2, 3\]"):
        scan(lambda carry, x: (carry, x), None, (xs, xs[1:]))
    layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to("xla")
    check(scan_layers(layers, xs), layers(xs))


@pytest.mark.parametrize("given", ["", "causal", "causal segments", "causal segments ab mesh"])
def test_flash_attention(given):
    from torch_xla.experimental.custom_kernel import flash_attention

    (q, k, v, ab), ids = torch.randn(4, 4, 2, 4, 4), torch.tensor([[0, 0, 1, 1], [0, 1, 1, 1]] * 2)
    scores, options = q @ k.mT, {"causal": "causal" in given}
    if "ab" in given:
        scores, options["ab"], options["sm_scale"] = (scores + ab) / 2, ab.to("xla"), 0.5
    if "causal" in given:
        scores = scores.masked_fill(torch.ones(4, 4).triu(1).bool(), -math.inf)
    if "segments" in given:
        scores = scores.masked_fill((ids[:, :, None] != ids[:, None])[:, None], -math.inf)
        options["q_segment_ids"] = options["kv_segment_ids"] = ids.to("xla")
    if "mesh" in given:
        options |= {"mesh": xs.get_1d_mesh("data"), "partition_spec": ("data", None, None, None)}
    check(flash_attention(q.to("xla"), k.to("xla"), v.to("xla"), **options), scores.softmax(-1) @ v)


def test_hybrid_meshes_and_marks_that_reach_gradients():
    mesh, layout = xs.HybridMesh(ici_mesh_shape=(2, 2), axis_names=("a", "b")), torch_pjrt.spmd.layout
    assert mesh.get_logical_mesh().tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="for 1 slices"):
        xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2))
    values = torch.randn(4, 2)
    leaf = values.to("xla").requires_grad_()
    marked = xs.mark_sharding_with_gradients(leaf, mesh, ("b", "a"))
    (grad,) = torch.autograd.grad(marked.sum(), leaf)
    assert layout(marked).spec == layout(grad).spec == ("b", "a") and grad.tolist() == [[1, 1]] * 4
    backwards = xs.mark_sharding(values.to("xla"), xs.Mesh([3, 2, 1, 0], (4,), ("a",)), ("a", None))
    assert xs.clear_sharding(backwards) is backwards and layout(backwards).shard_shape == (4, 2)
    check(backwards, values)


def test_fsdp_under_spmd():
    from torch_xla.distributed.fsdp import checkpoint_module, wrap
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel as FSDP

    mesh, layout = xs.Mesh(range(4), (2, 2), ("fsdp", "model")), torch_pjrt.spmd.layout
    host, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(4, 4)
    model = copy.deepcopy(host).to("xla")
    xs.mark_sharding(model[0].bias, mesh, ("model",))
    model = FSDP(
        model,
        mesh=mesh,
        auto_wrap_policy=functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=30),
        auto_wrapper_callable=lambda module, **options: FSDP(checkpoint_module(module), **options),
    )
    assert [isinstance(model[index], FSDP) for index in range(3)] == [True, False, False]
    assert [layout(p).spec for p in model.parameters()] == [("fsdp", None), ("model",), (None, "fsdp"), (None,)]
    output = model(x.to("xla"))
    for each in (output, host(x)):
        each.square().sum().backward()
    assert layout(output).spec == ("fsdp", None)
    check([p.grad for p in model.parameters()], [p.grad for p in host.parameters()])
    with pytest.raises(ValueError, match="axis named 'fsdp'"):
        FSDP(nn.Linear(2, 2), mesh=xs.get_1d_mesh("data"))
    with pytest.raises(RuntimeError, match="already wrapped"):
        FSDP(model, mesh=mesh)


def test_torch_still_knows_that_cuda_is_absent():
    assert torch.cuda.amp.amp_definitely_not_available() == (not torch.cuda.is_available())
