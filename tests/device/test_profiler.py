"""The device's kernels in torch.profiler, and the device as torch.accelerator."""

import json
import sys
from collections import Counter
from types import SimpleNamespace

import jax
import pytest
import torch
from support import late, run_python

import torch_pjrt
from torch_pjrt._runtime import kernel_times

pytestmark = [pytest.mark.filterwarnings("ignore:.*Profiler clears events"), pytest.mark.cpu_platform]

MODEL = """
def model(x):
    y = x @ x
    z = (y + 1).abs()
    return z @ x
"""


def model_in(file, first_line=1):
    names = {}
    exec(compile("\n" * (first_line - 1) + MODEL.lstrip(), file, "exec"), names)
    return names["model"]


def kernels_in(profile):
    return [event for event in profile.events() if event.device_type != torch.autograd.DeviceType.CPU]


@pytest.fixture
def x():
    return torch.randn(48, 48).to("xla")


def test_the_table_and_the_trace_have_each_kernel_by_op_and_line(state, x, tmp_path):
    model = model_in("/code/model.py")
    earlier = model(x).cos()
    with torch.profiler.profile() as profile:
        for _ in range(3):
            kept = model(x)
            torch_pjrt.sync()
        jax.jit(lambda a: a @ a)(jax.numpy.ones((9, 9))).block_until_ready()
        pending = x.neg()
    calls = Counter(event.name for event in kernels_in(profile) if event.name.startswith("aten::"))
    assert calls.pop(f"aten::neg, test_profiler.py:{sys._getframe().f_lineno - 2}") == 1
    assert calls == {"aten::mm, model.py:2": 3, "aten::abs (fused), model.py:3": 3, "aten::mm, model.py:4": 3}
    rows = {row.key: row for row in profile.key_averages()}
    products = [rows[f"aten::mm, model.py:{line}"].self_device_time_total for line in (2, 4)]
    assert rows["aten::mm"].count == 6 and rows["aten::mm"].self_device_time_total == pytest.approx(sum(products))
    table = profile.key_averages().table(sort_by="self_device_time_total")
    assert "Self XLA time total" in table and "aten::mm, model.py:2" in table

    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    fused = next(event for event in events if event["name"] == "aten::abs (fused), model.py:3")
    assert fused["pid"] == "xla:0"
    assert fused["args"]["ops"] == [{"op": op, "line": "/code/model.py:3"} for op in ("aten::abs", "aten::add")]
    launches = [event["ts"] for event in events if event["name"] == "torch_pjrt::execute"]
    assert launches[0] < fused["ts"] < max(e["ts"] + e["dur"] for e in events if e.get("cat") == "Trace")
    del kept, earlier, pending


def test_a_program_that_was_compiled_for_other_code_gets_this_codes_lines(state, x):
    model_in("old.py")(x).cpu()
    with torch.profiler.profile() as profile:
        model_in("new.py", first_line=8)(x).cpu()
    assert torch_pjrt.metrics().compiles == 1
    names = [event.name for event in kernels_in(profile) if event.name.startswith("aten::mm")]
    assert names == ["aten::mm, new.py:9", "aten::mm, new.py:11"]


@pytest.mark.parametrize(("accumulates", "expected"), [(False, [2, 2]), (True, [2, 4])])
def test_only_the_active_steps_of_a_schedule_count(x, accumulates, expected):
    counts, schedule = [], torch.profiler.schedule(wait=1, warmup=1, active=2)

    def count(profile):
        counts.append(sum(event.name.startswith("aten::mm") for event in kernels_in(profile)))

    with torch.profiler.profile(schedule=schedule, on_trace_ready=count, acc_events=accumulates) as profile:
        for _ in range(8):
            (x @ x).cpu()
            profile.step()
    assert counts == expected


def test_a_profile_without_the_device_is_unchanged():
    with torch.profiler.profile() as profile:
        torch.ones(2).sum()
    assert not kernels_in(profile) and "XLA" not in profile.key_averages().table()


def test_a_failure_ends_the_profile_and_jaxs_profiler_is_left_running(x, tmp_path):
    with pytest.raises(IndexError), torch.profiler.profile():
        picked = x[late([99])]
    with jax.profiler.trace(tmp_path), pytest.warns(UserWarning, match="no times"), torch.profiler.profile() as profile:
        (x @ x).cpu()
    assert not kernels_in(profile) and list(tmp_path.rglob("*.xplane.pb"))
    del picked


def test_a_profile_of_memory_has_each_ops_allocations(tmp_path):
    x = torch.ones(64, 64).to("xla")
    with torch.profiler.profile(profile_memory=True) as profile:
        kept = x.exp()
        x.sum(0)
    rows = {row.key: row.self_device_memory_usage for row in profile.key_averages()}
    assert (rows["aten::exp"], rows["aten::sum"], rows["[memory]"]) == (kept.nbytes, 256, -256)
    assert "Self XLA Mem" in profile.key_averages().table()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    changes = [e["args"] for e in events if e.get("name") == "[memory]" and e["args"]["Device Type"] == 9]
    assert [each["Bytes"] for each in changes] == [kept.nbytes, 256, -256]
    assert changes[-1]["Total Allocated"] == torch.xla.memory_allocated()


def test_a_tpus_ops_get_their_program_from_the_line_above():
    def line(name, *events):
        fields = ("name", "start_ns", "end_ns", "stats")
        return SimpleNamespace(name=name, events=[SimpleNamespace(**dict(zip(fields, each))) for each in events])

    modules = line("XLA Modules", ("jit_f(7)", 0, 10, [("run_id", 1)]), ("jit_f(7)", 20, 30, [("run_id", 2)]))
    ops = line("XLA Ops", ("%fusion.1 = f32[] fusion()", 1, 4, []), ("copy", 21, 22, []))
    plane = SimpleNamespace(name="/device:TPU:3", stats=[("profile_start_time", 100)], lines=[modules, ops])
    runs = kernel_times.stop(SimpleNamespace(stop_and_get_profile_data=lambda: SimpleNamespace(planes=[plane])))
    found = [(run.module, run.device, [(k.name, k.start_ns, k.end_ns) for k in run.kernels]) for run in runs]
    assert found == [("jit_f", 3, [("fusion.1", 101, 104)]), ("jit_f", 3, [("copy", 121, 122)])]


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_the_accelerator_is_opt_in_and_yields_to_another():
    run_python("""
        import sys, torch, torch_pjrt
        from unittest import mock
        from torch import accelerator

        assert not accelerator.is_available() and torch.get_device_module() is not torch.xla
        with mock.patch("torch.cuda.is_available", lambda: True):
            with mock.patch("torch._C._accelerator_getAccelerator", lambda: torch.device("cuda")):
                assert not torch_pjrt.use_as_accelerator() and accelerator.current_accelerator().type == "cuda"
        assert torch_pjrt.use_as_accelerator() and torch_pjrt.use_as_accelerator()
        device = accelerator.current_accelerator(check_available=True)
        accelerator.synchronize()
        assert device.type == "xla" and torch.get_device_module() is torch.xla and "jax" not in sys.modules

        assert torch.device(1) == torch.ones(1).to(1).device == torch.ones(1, device=1).device == torch.device("xla:1")
        assert torch.compile(lambda x: x.to(2) + 1, fullgraph=True)(torch.ones(1).to(0)).device.index == 2
        with accelerator.device_index(2):
            assert torch.ones(1, device=device).device.index == accelerator.current_device_index() == 2
        assert (accelerator.device_count(), accelerator.current_device_index()) == (4, 0)
        with torch.Stream() as side:
            assert accelerator.current_stream() == side != torch.xla.default_stream()
        assert isinstance(side, torch.Stream) and isinstance(torch.Stream("cpu"), torch.Stream)
        assert torch.Stream(1).device == torch.device("xla:1") and torch.Event(enable_timing=True).device.type == "xla"

        model = torch.nn.Linear(4, 4).to(device)
        optimizer, compiled = torch.optim.Adam(model.parameters()), torch.compile(model, fullgraph=True)
        for batch in torch.utils.data.DataLoader(torch.ones(4, 4), batch_size=2, pin_memory=True, num_workers=1):
            assert batch.is_pinned()
            compiled(batch.to(device, non_blocking=True)).sum().backward()
            optimizer.step()
        assert torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(torch.ones(1)) == 2
        assert accelerator.max_memory_allocated() >= accelerator.memory_allocated() == torch.xla.memory_allocated() > 0

        from torch.utils import benchmark  # torch 2.11 looks for an accelerator on this import

        kept, x = [], torch.ones(3).to(device)
        accelerator.synchronize()
        torch_pjrt.reset_metrics()
        benchmark.Timer("kept.append(x + 1)", globals=globals()).timeit(2)
        assert torch_pjrt.metrics().executions == 2  # the warm-up and the measurement
        """)
