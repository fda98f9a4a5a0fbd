"""What the reports rest on: that the Llama by hand is the same model, and that `make gpu` tells the truth."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from accelerators import gpu
from transformers import LlamaConfig, LlamaForCausalLM

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import card
import jax_llama


@pytest.mark.slow
def test_the_llama_by_hand_trains_as_the_one_in_transformers():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=11, num_hidden_layers=1, initializer_range=0.3, **sizes)
    model, tokens = LlamaForCausalLM(config), torch.randint(11, (2, 7))
    optimizer = torch.optim.AdamW(model.parameters())
    state = jax_llama.start({name: each.detach().numpy().copy() for name, each in model.named_parameters()})
    step = jax.jit(functools.partial(jax_llama.step, config, "highest"))
    for _ in range(3):
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        state, by_hand = step(state, tokens.int().numpy())
        np.testing.assert_allclose(by_hand, loss.item(), rtol=1e-5)
    for name, each in model.named_parameters():
        np.testing.assert_allclose(state.weights[name], each.detach(), atol=1e-5, err_msg=name)


def test_every_workload_for_a_card_is_a_part():
    assert list(card.WORKLOADS) == gpu.WORKLOADS


@pytest.fixture
def run_parts(tmp_path, monkeypatch):
    def run(stamp="the same code", **sources):
        parts = [gpu.Part(name, ("-c", source), runs_alone=name == "machine") for name, source in sources.items()]
        monkeypatch.setattr(gpu, "parts_for", lambda _: parts)
        monkeypatch.setattr(gpu, "stamp_of", lambda _: stamp)
        return gpu.main(["--platform", "cpu", "--jobs", "2", "--folder", str(tmp_path)])

    return run


def test_a_second_run_repeats_what_has_not_passed_on_this_code(run_parts, tmp_path):
    assert run_parts(machine="", good="print('first')", bad="exit('the cause')") == 1
    assert "2 passed, 1 did not" in (report := (tmp_path / "report.md").read_text()) and "the cause" in report
    assert run_parts(machine="", good="print('second')", bad="") == 0
    assert "first" in (tmp_path / "report.md").read_text()
    assert run_parts("other code", machine="", good="print('third')", bad="") == 0
    assert "third" in (tmp_path / "report.md").read_text()


def test_nothing_else_runs_if_the_device_does_not_start(run_parts, tmp_path):
    with pytest.raises(SystemExit, match="no plugin"):
        run_parts(machine="exit('no plugin')", other="")
    assert "1 have not run" in (tmp_path / "report.md").read_text()


def test_a_part_is_stopped_when_its_time_is_up(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "SECONDS_FOR_A_PART", 0)
    parts = [gpu.Part("slow", ("-c", "import time; time.sleep(600)"))]
    assert [result["outcome"] for _, result in gpu.results_of(parts, 1, tmp_path, None)] == ["ran out of time"]
