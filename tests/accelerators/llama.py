"""What a compiler estimates for a Llama's training step. Nothing of any size is allocated or run.

Without the accelerator's compiler, the CPU platform's is asked about the accelerator's program.
"""

import functools
import math
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import torch
from accelerators import stand_in
from transformers import LlamaConfig, LlamaForCausalLM

import torch_pjrt
from torch_pjrt import spmd
from torch_pjrt._lowering.context import PASSED
from torch_pjrt._runtime import client, executables, settings

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import jax_llama

MOST_BESIDE_JAX = 1.15
V5E_BYTES = 15.75 * 2**30  # of its 16 GiB, what a program may use
GIB = 2**30
_LARGEST_REAL = 1 << 16  # elements


class _Unrun:
    """An executable whose large results have a type and no values. Its checks pass."""

    def __init__(self, compiled):
        self._compiled = compiled
        self.memory_analysis = compiled.memory_analysis

    def __call__(self, *arguments):
        made = self._compiled.out_info
        if all(each.size <= _LARGEST_REAL for each in (*arguments, *made)):
            return self._compiled(*arguments)
        return [each if each.size > _LARGEST_REAL else self._passed(each) for each in made]

    @staticmethod
    def _passed(result):
        filler = {"b": True, "i": PASSED}.get(result.dtype.kind, 0)
        return client.put(np.full(result.shape, filler, result.dtype), result.sharding)


def _step_programs(target, config, batch, make_mesh=None, autocast=False):
    """Of a step that is not the first, as one region. A value that transformers reads cuts it in two."""
    with stand_in.standing_in_for(target):
        compile_twice = executables._compile
        with (
            mock.patch.object(executables, "_compile", lambda *arguments: _Unrun(compile_twice(*arguments))),
            mock.patch.object(client, "device_memory", lambda: 1 << 50),
            mock.patch.object(settings, "cache_folder", None),
        ):
            with torch.device("meta"):
                model = LlamaForCausalLM(config)
            model.to_empty(device="xla").train()
            tokens = torch.zeros(batch, dtype=torch.int64).to("xla")
            if make_mesh:
                spmd.shard_module(model, mesh := make_mesh(), fsdp="data")
                spmd.mark_sharding(tokens, mesh, ("data", None))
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
    assert not torch_pjrt.metrics().fallbacks
    return [each.on_target or each.on_cpu for each in stand_in.built], model


def _compiler_of(target):
    return f"libtpu for {target.topology}" if target.has_own_compiler else "the CPU platform's compiler"


def _memory(compiled):
    usage = compiled.memory_analysis()
    results = usage.output_size_in_bytes - usage.alias_size_in_bytes
    return {"arguments": usage.argument_size_in_bytes, "temporaries": usage.temp_size_in_bytes, "results": results}


def _peak_memory(programs):
    return max(map(_memory, programs), key=lambda memory: sum(memory.values()))


def _estimates(programs):
    found = {"memory": sum(_peak_memory(programs).values())}
    found |= {name: sum(each.cost_analysis()[name] for each in programs) for name in ("flops", "bytes accessed")}
    text = "".join(each.as_text() for each in programs)
    cycles = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text)))
    return found | ({"cycles": cycles} if cycles else {})  # only a TPU's compiler gives them


def beside_jax(target):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 2}
    config, batch = LlamaConfig(vocab_size=32000, num_hidden_layers=2, use_cache=False, **sizes), (4, 512)
    ours, model = _step_programs(target, config, batch)
    spec = functools.partial(jax.ShapeDtypeStruct, sharding=jax.tree.leaves(ours[0].input_shardings)[0])
    weights = {name: spec(tuple(parameter.shape), np.float32) for name, parameter in model.named_parameters()}
    step = jax.jit(functools.partial(jax_llama.step, config, "highest"), donate_argnums=0)
    by_hand = step.lower(jax_llama.State(weights, weights, weights, spec((), np.float32)), spec(batch, np.int32))
    ours, theirs = _estimates(ours), _estimates([by_hand.compile()])
    print(f"By {_compiler_of(target)}:\n\n| estimate | the device | JAX by hand | ratio |\n|---|---|---|---|")
    for name in ours:
        print(f"| {name} | {ours[name]:.4g} | {theirs[name]:.4g} | {ours[name] / theirs[name]:.2f} |")
    judged = ["memory", "cycles" if target.has_own_compiler else "flops"]
    return int(any(ours[name] > MOST_BESIDE_JAX * theirs[name] for name in judged))


def eight_billion(target):
    """Float32 weights and AdamW, fully sharded; bfloat16 autocast; each layer recomputed; 2,048 tokens a chip."""
    chips = math.prod(map(int, target.topology.partition(":")[2].split("x")))
    jax.config.update("jax_num_cpu_devices", chips)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=32, use_cache=False, **sizes)
    programs, model = _step_programs(target, config, (chips, 2048), lambda: spmd.Mesh(chips, "data"), autocast=True)
    memory = _peak_memory(programs)
    parts = ", ".join(f"{name} {size / GIB:.2f}" for name, size in memory.items())
    print(f"{model.num_parameters():,} parameters on {chips} chips, by {_compiler_of(target)}:")
    print(f"{sum(memory.values()) / GIB:.2f} GiB a chip ({parts}), and a v5e has {V5E_BYTES / GIB}")
    return int(sum(memory.values()) > V5E_BYTES)
