"""What a compiler estimates for a Llama's training step. Nothing of any size is allocated or run."""

import functools
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import torch
from accelerators import hlo, one_rank, stand_in
from accelerators.compilers import H100
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, masking_utils

import torch_pjrt
from torch_pjrt import spmd
from torch_pjrt._lowering.context import PASSED
from torch_pjrt._runtime import client, executables, memory, settings

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import jax_llama

GIB = 2**30
MOST_BESIDE_JAX = {"memory": 1.0, "kernels": 1.1, "cycles": 1.15}
# What a program may use. JAX takes three quarters of a GPU unless it is told otherwise.
USABLE_BYTES = {"tpu": 15.75 * GIB, "cuda": 0.75 * H100["device_memory_size"]}
TOKENS = {"tpu": 2048, "cuda": 4096}
MOST_BESIDE_SPMD = 1.2
_SIZES_OF_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_MOST_EXPOSED = 2  # the first gathers and the last reductions have no arithmetic to go with
_LARGEST_REAL = 1 << 16  # elements


class _Unrun:
    """An executable whose large results have a type and no values. Its checks pass."""

    def __init__(self, compiled):
        self._compiled, self.out_info = compiled, compiled.out_info

    def memory_analysis(self):
        """The device decides by the accelerator's figures."""
        return next(each.on_target for each in stand_in.built if each.on_cpu is self._compiled).memory_analysis()

    def __call__(self, *arguments):
        is_small = all(each.size <= _LARGEST_REAL for each in (*arguments, *self.out_info))
        if is_small and isinstance(self._compiled, jax.stages.Compiled):
            return self._compiled(*arguments)
        return [each if each.size > _LARGEST_REAL else self._passed(each) for each in self.out_info]

    @staticmethod
    def _passed(result):
        filler = {"b": True, "i": PASSED}.get(result.dtype.kind, 0)
        return client.put(np.full(result.shape, filler, result.dtype), result.sharding)


def _step_programs(target, config, batch, make_mesh=None, autocast=False, recomputes=False, wrap=None):
    """Of a step that is not the first, as one region. A value that transformers reads cuts it in two."""
    with stand_in.standing_in_for(target):
        compile_twice = executables._compile
        with (
            mock.patch.object(executables, "_compile", lambda *arguments: _Unrun(compile_twice(*arguments))),
            mock.patch.object(memory, "is_free", lambda *_: True),
            mock.patch.object(settings, "cache_folder", None),
        ):
            with torch.device("meta"):
                model = LlamaForCausalLM(config)
            model = wrap(model) if wrap else model
            model.to_empty(device="xla").train()
            tokens = torch.zeros(batch, dtype=torch.int64).to("xla")
            if make_mesh:
                spmd.shard_module(model, mesh := make_mesh(), fsdp="data")
                spmd.mark_sharding(tokens, mesh, ("data", None))
            if recomputes:
                model.gradient_checkpointing_enable()
            optimizer = torch.optim.AdamW(model.parameters())
            with torch_pjrt.compile():
                for buffer in model.buffers():
                    buffer.fill_(1)
                for parameter in model.parameters():
                    parameter.detach().fill_(1)
                    # The optimizer would make its own state on the host, at full size.
                    parameter.grad, average, square = (parameter.detach().clone() for _ in range(3))
                    optimizer.state[parameter] = {"step": torch.ones(()), "exp_avg": average, "exp_avg_sq": square}
                optimizer.step()
                optimizer.zero_grad()
            torch_pjrt.sync(wait=True)
            stand_in.built.clear()
            with torch_pjrt.compile():
                with torch.autocast("xla", torch.bfloat16, autocast):
                    loss = model(tokens, labels=tokens).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            torch_pjrt.sync(wait=True)
    assert not (torch_pjrt.metrics().fallbacks or stand_in.refused), stand_in.refused
    return [each.on_target for each in stand_in.built], model


def _memory(compiled):
    usage = compiled.memory_analysis()
    results = usage.output_size_in_bytes - usage.alias_size_in_bytes
    return {"arguments": usage.argument_size_in_bytes, "temporaries": usage.temp_size_in_bytes, "results": results}


def _peak_memory(programs):
    return max(map(_memory, programs), key=lambda parts: sum(parts.values()))


def _estimates(target, programs):
    found = {"memory": sum(_peak_memory(programs).values())}
    if target.platform == "cuda":
        return found | {"kernels": sum(len(hlo.Module(each).kernels()) for each in programs)}
    text = "".join(each.as_text() for each in programs)
    return found | {"cycles": sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text)))}


def beside_jax(target):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 2}
    config, batch = LlamaConfig(vocab_size=32000, num_hidden_layers=2, use_cache=False, **sizes), (4, 512)
    ours, model = _step_programs(target, config, batch)
    spec = jax.ShapeDtypeStruct
    weights = {name: spec(tuple(parameter.shape), np.float32) for name, parameter in model.named_parameters()}
    step = jax.jit(functools.partial(jax_llama.step, config, "highest"), donate_argnums=0)
    by_hand = step.trace(jax_llama.State(weights, weights, weights, spec((), np.float32)), spec(batch, np.int32))
    theirs = [target.compile(by_hand.lower(lowering_platforms=(target.platform,)), {})]
    ours, theirs = _estimates(target, ours), _estimates(target, theirs)
    print("\n| estimate | the device | JAX by hand | ratio |\n|---|---|---|---|")
    for name in ours:
        print(f"| {name} | {ours[name]:.4g} | {theirs[name]:.4g} | {ours[name] / theirs[name]:.2f} |")
    return int(any(ours[name] > MOST_BESIDE_JAX[name] * theirs[name] for name in ours))


def eight_billion(target, recomputes):
    """Float32 weights and AdamW, fully sharded, under bfloat16 autocast, with one sequence on each chip."""
    config = LlamaConfig(num_hidden_layers=32, use_cache=False, **_SIZES_OF_8B)
    batch, make_mesh = (target.chips, TOKENS[target.platform]), lambda: spmd.Mesh(target.chips, "data")
    programs, model = _step_programs(target, config, batch, make_mesh, autocast=True, recomputes=recomputes)
    peak, usable = _peak_memory(programs), USABLE_BYTES[target.platform]
    parts = ", ".join(f"{name} {size / GIB:.2f}" for name, size in peak.items())
    checkpointing = "with" if recomputes else "without"
    print(f"{model.num_parameters():,} parameters, {batch[1]} tokens a chip, {checkpointing} activation checkpointing:")
    print(f"{sum(peak.values()) / GIB:.2f} GiB a chip ({parts}), of {usable / GIB:.2f}")
    return int(sum(peak.values()) > usable)


def fully_sharded(target, layers=32):
    """torch's `fully_shard` in bfloat16, with a rank for each chip, beside `spmd` under autocast."""
    config, tokens = LlamaConfig(num_hidden_layers=layers, use_cache=False, **_SIZES_OF_8B), TOKENS[target.platform]

    def wrap(model):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        return [fully_shard(part, mp_policy=policy) for part in (*model.model.layers, model)][-1]

    # transformers would read whether the batch is of packed sequences, which cuts the step.
    with mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None):
        with one_rank.among(target.chips):
            (ours,), _ = _step_programs(target, config, (1, tokens), wrap=wrap)
        make_mesh = functools.partial(spmd.Mesh, target.chips, "data")
        theirs, _ = _step_programs(target, config, (target.chips, tokens), make_mesh, autocast=True)
    size, other = sum(_memory(ours).values()), sum(_peak_memory(theirs).values())
    print(f"{layers} layers of the 8B model: one program of {size / GIB:.2f} GiB a chip, and {other / GIB:.2f} by spmd")
    transfers, is_short = hlo.Module(ours).transfers() if target.platform == "cuda" else [], False
    for kind in sorted({kind for kind, _ in transfers}):
        meanwhile = [products for each, products in transfers if each == kind]
        print(f"{sum(map(bool, meanwhile))} of {len(meanwhile)} of the kind {kind} have products between start and end")
        is_short |= meanwhile.count(0) > _MOST_EXPOSED
    return int(is_short or size > MOST_BESIDE_SPMD * other)


REPORTS = {
    "beside-jax": beside_jax,
    "8b": functools.partial(eight_billion, recomputes=False),
    "8b-checkpointed": functools.partial(eight_billion, recomputes=True),
    "fully-shard": fully_sharded,
}
