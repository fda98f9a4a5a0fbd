"""`TORCH_PJRT_AUTOLOAD`. These tests need the package to be installed, with its entry points."""

from importlib.metadata import entry_points

import pytest
from support import run_python

pytestmark = pytest.mark.cpu_platform


def test_torch_finds_the_entry_point():
    assert entry_points(group="torch.backends")["pjrt"].value == "_torch_pjrt_autoload:load"


@pytest.mark.slow
def test_without_the_variable_nothing_is_loaded():
    source = """
        import os, sys, torch
        os.environ["TORCH_PJRT_AUTOLOAD"] = " Off"
        sys.modules["_torch_pjrt_autoload"].load()
        assert not {"torch_pjrt", "jax", "wrapt"} & sys.modules.keys() and not hasattr(torch, "xla")
        """
    run_python(source, TORCH_PJRT_AUTOLOAD=None)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torch", "torch_pjrt"])
def test_either_import_makes_it_the_accelerator(first):
    source = f"""
        import warnings; warnings.simplefilter("error", UserWarning)
        import {first}, sys, torch
        assert torch.accelerator.current_accelerator().type == "xla" and "jax" not in sys.modules
        assert torch.ones(1).to(0).type("torch.xla.HalfTensor").device == torch.device("xla:0")
        """
    run_python(source, TORCH_PJRT_AUTOLOAD=1)


@pytest.mark.slow
def test_hugging_face_finds_it_though_its_own_import_loaded_torch(tmp_path):
    source = f"""
        import warnings; warnings.filterwarnings("error", "torch_pjrt")
        import accelerate.accelerator
        import torch, transformers

        assert hasattr(accelerate.accelerator.save_accelerator_state, "__wrapped__")
        sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=4, num_attention_heads=2)
        model, tokens = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), torch.arange(6)[None]
        model.save_pretrained({str(tmp_path)!r})
        loaded = type(model).from_pretrained({str(tmp_path)!r}, device_map="auto")
        devices = {{each.device for each in loaded.parameters()}}
        assert len(devices) > 1 and all(each.type == "xla" for each in devices), devices
        torch.testing.assert_close(loaded(tokens.to(loaded.device)).logits.cpu(), model(tokens).logits)
        assert transformers.TrainingArguments({str(tmp_path)!r}, bf16=True).device.type == "xla"
        """
    run_python(source, TORCH_PJRT_AUTOLOAD=1, ACCELERATE_TORCH_DEVICE=None)
