"""explain, stablehlo, export and the profilers."""

import re

import pytest
import torch
from support import run_python
from torch import nn

import torch_pjrt

library = torch.library.Library("inspection", "DEF")
library.define("only_on_cpu(Tensor x) -> Tensor")
library.impl("only_on_cpu", lambda x: x + 1, "CPU")


def test_explain_gives_causes_and_lines(capsys):
    with torch_pjrt.explain() as report:
        for length in (17, 18):
            torch.ones(1, length).to("xla").sinh().cosh().sum().item()
        torch.ops.inspection.only_on_cpu(torch.ones(1).to("xla"))
    assert [event.kind for event in report] == ["cut", "compile", "cut", "recompile", "fallback"]
    assert all(re.search(r"test_inspection.py:\d+$", event.where) for event in report)
    assert "a value was read" in report[0].cause
    assert "input 0 went from f32[1,17] to f32[1,18]" in report[3].cause
    assert "inspection::only_on_cpu" in report[4].cause
    assert torch_pjrt.metrics().fallbacks == {"inspection::only_on_cpu": 1}
    assert capsys.readouterr().err == f"{report}\n"


def test_stablehlo_shows_what_the_tensors_need_and_runs_nothing():
    x = torch.ones(2).to("xla")
    wanted, other = x.tanh(), x.cos()
    text = torch_pjrt.stablehlo(wanted)
    assert "stablehlo.tanh" in text
    assert "cosine" not in text
    assert torch_pjrt.metrics().executions == 0
    with pytest.raises(ValueError, match="one xla device"):
        torch_pjrt.stablehlo(other, torch.ones(1))


@pytest.mark.slow
def test_an_export_runs_in_a_process_with_no_torch(tmp_path):
    model, ids = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 2)).eval(), torch.tensor([[1, 4]])
    (tmp_path / "model").write_bytes(torch_pjrt.export(model, (ids,)).serialize())
    done = run_python(f"""
        import sys
        sys.modules["torch"] = None
        import jax, numpy as np
        with jax.enable_x64(True):
            program = jax.export.deserialize(open({str(tmp_path / "model")!r}, "rb").read())
            print(*program.call(np.array([[1, 4]])).ravel())
    """)
    torch.testing.assert_close(torch.tensor([float(word) for word in done.stdout.split()]), model(ids).flatten())


def test_what_cannot_be_exported_says_why():
    class Reader(nn.Module):
        def forward(self, x):
            return x * x.sum().item()

    with pytest.raises(RuntimeError, match=r"Reader.*a value was read"):
        torch_pjrt.export(Reader(), (torch.ones(2),))
    with pytest.raises(RuntimeError, match="draws random numbers"):
        torch_pjrt.export(nn.Dropout(), (torch.ones(2),))


def test_compiles_and_executions_show_in_torchs_profiler():
    with torch.profiler.profile() as profile:
        torch.ones(29).to("xla").tan().cpu()
    assert {"torch_pjrt::compile", "torch_pjrt::execute"} <= {event.name for event in profile.events()}


def test_op_names_and_lines_reach_xla(tmp_path):
    with torch_pjrt.compile(custom_compile_options={"xla_dump_to": str(tmp_path)}):
        result = torch.ones(2).to("xla").tanh()
    (optimized,) = tmp_path.glob("*after_optimizations.txt")
    assert re.search(r'op_name="[^"]*test_inspection.py:\d+[^"]*tanh', optimized.read_text())
    assert result.shape == (2,)
