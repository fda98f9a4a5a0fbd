"""What decides a program's speed and its values on a GPU, read from what that compiler made of it."""

import itertools
import sys

import torch
from accelerators import hlo, stand_in
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import torch_pjrt
from torch_pjrt import spmd
from torch_pjrt._runtime import client

_SMALLEST_THAT_MATTERS = 4096  # elements


def _modules():
    is_compiled = client.platform().name == "CUDA" and stand_in.built[0].on_target is not None
    return [hlo.Module(each.on_target) for each in stand_in.built] if is_compiled else []


def _assert_none(instructions):
    assert not instructions, [str(each) for each in instructions[:4]]


def assert_steps_are_lean(autocast=False):
    """Of the programs so far, if a GPU's compiler has had them."""
    for module in _modules():
        _assert_none(module.waits())
        _assert_none(module.doubles())
        if autocast:
            wide = [each for each, dtypes in module.products().items() if dtypes != ["bf16", "bf16"]]
            _assert_none(wide)


def _assert_updated_in_place(wanted):
    """Tensors with these numbers of elements give their buffers to their new values, and none such is copied."""
    modules = _modules()
    donated = [each.elements for module in modules for each in module.donated()]
    missing = [size for size in set(wanted) if donated.count(size) < wanted.count(size)]
    assert not missing, f"tensors of these sizes get new buffers: {missing}"
    _assert_none([each for module in modules for each in module.copies() if each.elements in wanted])


def _with_moments(optimizer):
    return [x for weight, state in optimizer.state.items() for x in (weight, state["exp_avg"], state["exp_avg_sq"])]


def _llama(layers=2, **options):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=layers, **sizes, **options)).to("xla")


def a_training_step():
    model = _llama(use_cache=False)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(1000, (3, 160))
    mask = (torch.arange(160) < torch.tensor([[160], [99], [130]])).long()
    for _ in range(2):
        with torch.autocast("xla", torch.bfloat16):
            loss = model(tokens.to("xla"), mask.to("xla"), labels=tokens.to("xla")).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    assert_steps_are_lean(autocast=True)
    calls = [each.target for module in _modules() for each in module.attention_calls()]
    assert calls and all("Bias" in name for name in calls), calls
    _assert_updated_in_place([each.numel() for each in _with_moments(optimizer)])


def a_fully_sharded_step():
    mesh = spmd.Mesh(torch.xla.device_count(), "data")
    model = spmd.shard_module(_llama(use_cache=False), mesh, fsdp="data")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = spmd.mark_sharding(torch.randint(1000, (8, 512)).to("xla"), mesh, ("data", None))
    with torch.autocast("xla", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    loss.item()
    assert_steps_are_lean(autocast=True)
    calls = [each.type for module in _modules() for each in module.attention_calls()]
    assert len(calls) == 4 and all(each.startswith("(bf16[1,4,512,64]") for each in calls), calls
    _assert_updated_in_place([each.numel() // 8 for each in _with_moments(optimizer)])


def a_static_cache():
    model = _llama().eval().bfloat16()
    cache, token = StaticCache(model.config, max_cache_len=300), torch.randint(1000, (2, 9)).to("xla")
    with torch.no_grad():
        for _ in range(2):
            stand_in.built.clear()
            token = model(token, past_key_values=cache).logits[:, -1:].argmax(2)
            token.cpu()
    assert_steps_are_lean()
    _assert_updated_in_place([each.numel() for layer in cache.layers for each in (layer.keys, layer.values)])


def _kernels_of_a_token(layers, **options):
    """Return those of the last program of `generate` that takes over the cache. It must copy none of that."""

    def caches_of(module):
        return [each for each in module.donated() if each.dtype == "bf16" and each.elements >= 2 * 2 * 90 * 64]

    model, prompt = _llama(layers).eval().bfloat16(), torch.randint(1, 1000, (2, 90)).to("xla")
    model.generate(prompt, max_new_tokens=6, eos_token_id=None, pad_token_id=0, **options)
    token = [module for module in _modules() if caches_of(module)][-1]
    caches = caches_of(token)
    assert len(caches) == 2 * layers, caches
    whole = [each for each in token.kernels() if each.dtype == "bf16" and each.elements >= caches[0].elements]
    _assert_none([each for each in whole if not token.updates_in_place(each)])
    return token.kernels()


def a_token():
    for options in ({}, {"cache_implementation": "static"}):
        one, two = (len(_kernels_of_a_token(layers, **options)) for layers in (1, 2))
        print(f"A token with {options or 'a growing cache'} has {two - one} kernels for each layer.", file=sys.stderr)
        assert two - one <= 24, two - one


def narrow_weights():
    def widened(q, zeros, scales):
        return ((q.view(2048, -1, 32).bfloat16() - zeros.bfloat16()) * scales).view(q.shape)

    q, zeros = (torch.ones(shape, dtype=torch.int8).to("xla") for shape in [(2048, 2048), (2048, 64, 1)])
    scales, eights = (
        torch.ones(2048, 64, 1).to("xla", torch.bfloat16),
        torch.ones(2048, 2048).to(torch.float8_e4m3fn).to("xla"),
    )
    both = torch.ones(64, 2048, 2).bfloat16().to("xla")
    packed = torch._convert_weight_to_int4pack(q[:, :1024].byte(), 8)
    products = {
        "int8": lambda x: x @ q.bfloat16().T,
        "float8": lambda x: x @ eights.bfloat16().T,
        "rows": lambda x: x @ (q * scales[:, 0]).T,
        "groups": lambda x: x @ widened(q, zeros, scales).T,
        "packed": lambda x: torch._weight_int4pack_mm(x, packed, 32, both),
    }
    wide = []
    # XLA's product of several rows takes in a cast, but no scale.
    for name, rows in [*itertools.product(products, [1]), *itertools.product(["int8", "float8"], [8, 256])]:
        torch_pjrt.sync()
        products[name](torch.ones(rows, 2048).bfloat16().to("xla")).cpu()
        wide += [(name, rows) for each in _modules()[-1].kernels() if each.dtype != "s8" and each.elements >= q.numel()]
    assert not wide, wide


def no_rewrite_that_changes_values():
    def opcodes(function, count=1, dtype=torch.float32):
        function(*torch.ones(count, _SMALLEST_THAT_MATTERS, dtype=dtype).to("xla")).cpu()
        return [each.opcode for each in _modules()[-1].by_name.values()]

    assert "multiply" not in opcodes(lambda a, b, c: a / b / c, 3)
    assert "multiply" not in opcodes(lambda a, b, c: a / (b / c), 3)
    assert {"log", "exponential"} <= set(opcodes(lambda x: x.exp().log()))
    assert opcodes(lambda a, b: a.exp() * b.exp(), 2).count("exponential") == 2
    assert "sqrt" in opcodes(lambda x: (x * x).sqrt())
    assert "abs" in opcodes(lambda x: x.abs() >= 0)
    sums = opcodes(lambda x: (x - 1700000000) + 1)
    assert sums.count("add") + sums.count("subtract") == 2
    assert "convert" in opcodes(lambda x: x.bfloat16().float() + 1)


PROGRAMS = {
    each.__name__: each
    for each in (
        a_training_step,
        a_fully_sharded_step,
        a_static_cache,
        a_token,
        narrow_weights,
        no_rewrite_that_changes_values,
    )
}
