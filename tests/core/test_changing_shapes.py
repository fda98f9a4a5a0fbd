import copy

import pytest
import torch
from support import late
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import torch_pjrt
from torch_pjrt._runtime import settings


@pytest.fixture
def llama():
    config = LlamaConfig(
        num_hidden_layers=3,
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=2,
        vocab_size=99,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config).eval()


@pytest.fixture
def no_padding(monkeypatch):
    monkeypatch.setattr(settings, "pads", False)


@pytest.mark.cpu_platform
def test_new_shapes_are_replayed_until_they_have_recurred(auto_mode, no_padding):
    def run(length):
        torch_pjrt.reset_metrics()
        assert torch.ones(length).to("xla").cumsum(0).neg()[-1].item() == -length
        return torch_pjrt.metrics().compiles, torch_pjrt.metrics().replays

    assert [run(length) for length in range(31, 37)] == [(1, 0)] * 3 + [(0, 1)] * 3
    assert [run(40) for _ in range(18)] == [(0, 1)] * 16 + [(1, 0), (0, 0)]
    assert run(31) == (0, 0)
    with torch_pjrt.explain() as report:
        run(41)
    assert "replay" in [event.kind for event in report]


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_training_on_many_lengths_follows_the_compiled_run(auto_mode, no_padding, monkeypatch):
    start = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(0.2), nn.LayerNorm(8), nn.Linear(8, 9))

    def train():
        torch.manual_seed(1)
        model = copy.deepcopy(start).to("xla")
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for length in range(3, 10):
            ids = torch.randint(9, (length,)).to("xla")
            nn.functional.cross_entropy(model(ids), ids).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [weight.cpu() for weight in model.parameters()]

    replayed = train()
    assert torch_pjrt.metrics().replays >= 3
    monkeypatch.setattr(settings, "mode", "compile")
    torch.testing.assert_close(replayed, train())


def test_a_bad_index_raises_when_replayed(auto_mode, no_padding):
    table = torch.arange(5.0).to("xla")
    for length in range(1, 6):
        assert table.index_select(0, late(range(length))).tolist() == list(range(length))
    with pytest.raises(IndexError, match="index 5"):
        table.index_select(0, late(range(6))).cpu()


@pytest.mark.slow
def test_generating_with_a_growing_cache(auto_mode, llama):
    prompt = torch.randint(99, (1, 5))
    expected = llama.generate(prompt, max_new_tokens=24, do_sample=False)
    assert llama.to("xla").generate(prompt.to("xla"), max_new_tokens=24, do_sample=False).tolist() == expected.tolist()
    assert torch_pjrt.metrics().compiles <= 10


@pytest.mark.slow
def test_generating_with_a_static_cache_compiles_the_model_at_most_three_times(llama, state):
    prompt, options = torch.randint(99, (1, 5)), {"max_new_tokens": 14, "cache_implementation": "static"}
    expected = copy.deepcopy(llama).generate(prompt, **options)
    assert llama.to("xla").generate(prompt.to("xla"), disable_compile=True, **options).tolist() == expected.tolist()
    sizes = [len(key.graph.nodes) for key in state.programs]
    assert torch_pjrt.metrics().compiles <= len(sizes) + 2  # one of them moves an array to another bucket
    assert sum(size > max(sizes) / 2 for size in sizes) <= 3


def test_a_loop_that_keeps_compiling_warns_once(state, no_padding):
    with pytest.warns(
        UserWarning, match=r"f32\[57\].* became .*f32\[58\].*test_changing_shapes.py.*fixed sizes"
    ) as caught:
        for length in range(51, 62):
            torch.ones(length).to("xla").erf().cpu()
    assert len(caught) == 1
