"""transformers' ways to generate text."""

import copy
import random
from pathlib import Path

import pytest
import torch
from support import run_python
from transformers import ContinuousBatchingConfig, GenerationConfig, LlamaConfig, LlamaForCausalLM

import torch_pjrt
from torch_pjrt._execute import padded_jobs
from torch_pjrt._ir.graph import Graph


def llama(layers=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=layers, initializer_range=0.4, pad_token_id=0, **sizes)
    model = LlamaForCausalLM(config).eval()
    return model, copy.deepcopy(model).to("xla")


def complete(model, length=6, count=12, **options):
    prompt = torch.arange(3, 3 + length)[None].to(model.device)
    options = {"max_new_tokens": count, "eos_token_id": None} | options
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].tolist()


class Meter:
    """A streamer that notes each token, and the counts at that time."""

    def __init__(self):
        self.tokens, self.counts = [], []

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        self.counts.append(torch_pjrt.metrics())

    def end(self):
        pass

    def growth(self, name, tokens):
        return (getattr(self.counts[-2], name) - getattr(self.counts[-2 - tokens], name)) / tokens


def test_a_steady_token_is_one_program_for_which_the_host_does_not_wait(monkeypatch):
    (reference, model), meter, built = llama(), Meter(), []
    complete(model, count=6)
    monkeypatch.setattr(
        Graph, "of", lambda *arguments, real=Graph.of: built.append(len(meter.tokens)) or real(*arguments)
    )
    assert complete(model, count=24, streamer=meter) == meter.tokens == complete(reference, count=24)
    assert max(built, default=0) < 12  # each later length is new, and builds no graph
    found = {name: meter.growth(name, 8) for name in ("executions", "compiles", "waits", "downloads", "uploads")}
    assert found == {"executions": 1, "compiles": 0, "waits": 0, "downloads": 2, "uploads": 2}


def test_the_token_after_the_end_leaves_no_trace():
    (reference, model), meter = llama(), Meter()
    end = complete(reference)[10]
    assert complete(model, eos_token_id=end, streamer=meter) == meter.tokens == complete(reference, eos_token_id=end)
    assert len(meter.tokens) <= 11


@pytest.mark.slow
def test_a_cache_moves_to_a_larger_bucket_on_the_device(change_policy, monkeypatch):
    change_policy(headrooms=((1.5, float("inf")),))
    (reference, model), meter, moves = llama(), Meter(), {"_resizer": [], "_padded_on_host": []}
    for name, tokens in moves.items():
        real = getattr(padded_jobs, name)

        def noting(old, *rest, real=real, tokens=tokens):
            tokens += [len(meter.tokens)] * (getattr(old, "type", old).dtype.kind == "f")
            return real(old, *rest)

        monkeypatch.setattr(padded_jobs, name, noting)
    assert complete(model, count=50, streamer=meter) == complete(reference, count=50)
    assert max(moves["_padded_on_host"]) < 12 < max(moves["_resizer"])  # only the first tokens' sizes were exact


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 2}], ids=["beams", "lookup"])
def test_other_ways_give_the_cpus_tokens(options, auto_mode):
    reference, model = llama(1)
    assert complete(model, count=6, **options) == complete(reference, count=6, **options)


@pytest.mark.slow
def test_a_static_cache_compiles_its_step_once_and_a_second_process_finds_it(tmp_path):
    source = f"""
        import sys; sys.path[:0] = {[str(Path(__file__).parents[i]) for i in (0, 1)]}
        from test_generation import *
        (reference, model), meter = llama(), Meter()
        for length in (6, 9):
            tokens = complete(model, length, cache_implementation="static", streamer=meter)
            assert tokens == complete(reference, length)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
        print(meter.growth("executions", 4), meter.growth("compiles", 4), torch_pjrt.metrics().compiles > 0)
    """
    outputs = [run_python(source, TORCH_PJRT_CACHE=tmp_path).stdout.split() for _ in range(2)]
    assert outputs == [["3.0", "0.0", "True"], ["3.0", "0.0", "False"]]


@pytest.mark.slow
def test_continuous_batching():
    (reference, model), r = llama(1), random.Random(0)
    options = GenerationConfig(max_new_tokens=5, eos_token_id=-1, pad_token_id=0, do_sample=False)
    share = ContinuousBatchingConfig(max_memory_percent=1e-3)

    def compiles_for_new_requests():
        prompts = [[r.randrange(1, 50) for _ in range(r.randint(4, 12))] for _ in range(r.randint(5, 6))]
        torch_pjrt.reset_metrics()
        answers = model.generate_batch(prompts, options, continuous_batching_config=share, progress_bar=False)
        for answer in answers.values():
            expected = reference.generate(torch.tensor([answer.prompt_ids]), max_new_tokens=5, eos_token_id=None)
            assert answer.generated_tokens == expected[0, -5:].tolist()
        assert len(answers) == len(prompts) and not torch_pjrt.metrics().fallbacks
        return torch_pjrt.metrics().compiles

    torch.xla.reset_peak_memory_stats()
    assert [compiles_for_new_requests() for _ in range(8)][-3:] == [0, 0, 0]
    assert 3e-5 < torch.xla.max_memory_allocated() / torch.xla.mem_get_info()[1] < 1e-3  # the host's mask counts too


@pytest.mark.slow
def test_continuous_batching_that_was_imported_before_the_package():
    source = """
        import transformers as hf, transformers.generation.continuous_batching.continuous_api
        import torch_pjrt
        sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).to("xla")
        share = hf.ContinuousBatchingConfig(max_memory_percent=1e-3)
        options = hf.GenerationConfig(max_new_tokens=1, eos_token_id=-1)
        answers = model.generate_batch([[3, 4]], options, continuous_batching_config=share, progress_bar=False)
        print([len(each.generated_tokens) for each in answers.values()])
    """
    assert run_python(source).stdout.strip() == "[1]"
