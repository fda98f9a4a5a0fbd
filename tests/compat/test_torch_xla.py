"""Each test has a process of its own, as `compat.install` cannot be undone."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import run_python

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "torch_xla_style.py"


def run_script(*arguments, devices, check=True):
    source = f"""
        import runpy, sys
        sys.argv[1:] = ["run", *{list(map(str, arguments))}]
        runpy.run_module("torch_pjrt", run_name="__main__", alter_sys=True)
        """
    return run_python(source, check=check, JAX_NUM_CPU_DEVICES=devices, OMP_NUM_THREADS=1)


@pytest.mark.cpu_platform
def test_names_in_one_process():
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", str(HERE / "names_in_one_process.py")]
    done = run_python(f"import sys, pytest; sys.exit(pytest.main({arguments}))", check=False)
    assert done.returncode == 0, done.stdout[-8000:]


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_replicas_exchange_data_and_an_error_in_one_ends_all():
    done = run_script(HERE / "replicas_script.py", devices=3, check=False)
    assert done.stdout.count("checked") == 1, done.stderr[-4000:]
    assert done.returncode == 1
    assert "ZeroDivisionError: on purpose" in done.stderr


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_the_example_follows_the_cpu(tmp_path):
    output = run_script(EXAMPLE, "--save", tmp_path / "weights.pt", devices=2).stdout
    losses = list(map(float, re.findall(r"loss (\S+) on xla:0 of 2 replicas", output)))

    imported = re.findall(r"^import (torch_xla\S*)", EXAMPLE.read_text(), re.MULTILINE)
    with mock.patch.dict(sys.modules, dict.fromkeys(imported, mock.Mock())):
        example = runpy.run_path(EXAMPLE)
    model, expected = example["make_model"](), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for points, quadrants in list(torch.utils.data.DataLoader(example["make_data"](), example["BATCH"])) * 3:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(points), quadrants)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-5)
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), dict(model.state_dict()))


LIBRARIES = "import accelerate, lightning, transformers; from transformers import Trainer"
INSTALL = "import torch_pjrt; torch_pjrt.compat.install()"


@pytest.mark.long
@pytest.mark.parametrize(
    "imports",
    [f"{INSTALL}; {LIBRARIES}", f"{LIBRARIES}; {INSTALL}"],
    ids=["before", "after"],
)
def test_libraries_pick_the_device_as_with_torch_xla(imports, tmp_path):
    run_python(f"""
        {imports}
        import torch, torch_xla

        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
        data = [dict.fromkeys(["input_ids", "labels"], torch.arange(4))] * 2
        arguments = transformers.TrainingArguments({str(tmp_path)!r}, max_steps=1, report_to=[])
        Trainer(model, arguments, train_dataset=data).train()
        saved = transformers.GPT2LMHeadModel.from_pretrained({str(tmp_path / "checkpoint-1")!r})
        assert model.device.type == "xla" and torch.equal(saved.lm_head.weight, model.lm_head.weight.cpu())
        assert accelerate.Accelerator().device.type == "xla"
        for accelerator in ("auto", "tpu"):
            assert lightning.Trainer(accelerator=accelerator, logger=False).strategy.root_device.type == "xla"
            assert lightning.Fabric(accelerator=accelerator).device.type == "xla"
        """)
