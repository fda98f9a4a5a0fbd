"""Ordinary programs, for the stand-in to lower and compile. Each raises if its results are not the CPU's."""

import copy
import functools
import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerators import attention, compiled, stand_in
from accelerators.comparing import TOLERANCES, assert_near, with_gradients
from accelerators.compilers import Target
from accelerators.forms import FORMS

import torch_pjrt
from torch_pjrt import overrides
from torch_pjrt._distributed import loopback
from torch_pjrt._runtime import client

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "examples" / "distributed")]
MODELS = """mlp_train gpt2_train llama_train resnet18_train vit_train t5_train gpt2_bf16_train llama_bf16_train
    llama_long_train bert_infer resnet50_infer convnext_infer llama_generate"""


def model(name):
    """Two steps of one of the benchmark's workloads, as the first makes the optimizer's state."""
    from workloads import WORKLOADS

    def results(device):
        torch.manual_seed(0)
        workload = WORKLOADS[name]()
        step = workload.step_on(device)
        return [step() for _ in range(1 + workload.trains)]

    assert_near(results("xla"), results("cpu"))
    doubles = [found for each in stand_in.built for found in re.findall(r"%\S+ = f64\[.*", each.on_cpu.as_text())]
    assert not doubles, doubles[:3]
    compiled.assert_steps_are_lean(autocast="bf16" in name)


def changing_lengths(trains):
    """More lengths than are compiled exactly, so that the later ones get padded programs."""
    import small_llama

    def results(device):
        network = small_llama.make_model().to(device)
        if not trains:
            prompt = small_llama.make_batch(0)[:2].to(device)
            return [network.generate(prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False, use_cache=True)]
        optimizer, losses = small_llama.make_optimizer(network), []
        for length in (9, 11, 10, 13, 12, 15):
            tokens = small_llama.make_batch(length)[:, :length].contiguous().to(device)
            loss = network(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach().cpu())
        return losses

    assert_near(results("xla"), results("cpu"))
    assert torch_pjrt.metrics().padded_runs
    compiled.assert_steps_are_lean()


def a_recurrent_layer():
    torch.manual_seed(0)
    layer = torch.nn.GRU(4, 5, bidirectional=True)
    moved = copy.deepcopy(layer).to("xla")
    for length in (9, 11, 10, 13, 12):
        with_gradients(
            lambda x: torch.cat([each.flatten() for each in (moved if x.is_xla else layer)(x)]),
            [(length, 3, 4)],
            torch.float32,
        )
    assert torch_pjrt.metrics().padded_runs
    compiled.assert_steps_are_lean()


def pallas_kernels(dtype):
    overrides.reenable_op_overrides(enable_dsl_names="pallas")
    try:
        for length in (40, 256):
            attend = functools.partial(F.scaled_dot_product_attention, is_causal=length > 40)
            with_gradients(attend, [(1, 2, length, 64)] * 3, dtype)
            with_gradients(lambda x, weight: F.rms_norm(x, [384], weight, 1e-6), [(length, 384), (384,)], dtype)
    finally:
        overrides.deregister_op_overrides(disable_dsl_names="pallas")
    has_kernel = any(re.search("tpu_custom_call|triton", program.stablehlo) for program in stand_in.built)
    assert has_kernel == (
        client.platform().name == "TPU" or bool(importlib.util.find_spec("jax.experimental.pallas.triton"))
    )


def sharded_steps(strategy):
    import small_llama
    import train_spmd

    network = small_llama.make_model()
    optimizer = small_llama.make_optimizer(network)
    for tokens in map(small_llama.make_batch, range(2)):
        network(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_near([train_spmd.train(strategy, 2)["model"].lm_head.weight], [network.lm_head.weight])
    compiled.assert_steps_are_lean()


def on_ranks(size, script, *arguments):
    store = loopback.open_store()
    shared = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", "accelerators.programs", str(ROOT / script), *arguments]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | loopback.variables(rank, size)) for rank in range(size)
    ]
    try:
        codes = [rank.wait(timeout=240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert not any(codes), f"the ranks ended with {codes}"


_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in TOLERANCES}
# By group, and then by name.
_PROGRAMS = {
    "forms": FORMS,
    "models": {name: functools.partial(model, name) for name in MODELS.split()},
    "padded": {
        "training": lambda: changing_lengths(True),
        "decoding": lambda: changing_lengths(False),
        "recurrent": a_recurrent_layer,
    },
    "attention": attention.PROGRAMS,
    "pallas": {name: functools.partial(pallas_kernels, dtype) for name, dtype in _DTYPES.items()},
    "sharded": {name: functools.partial(sharded_steps, name) for name in ("data", "fsdp", "tensor")},
    "collectives": {
        "all": lambda: on_ranks(3, "tests/distributed/collectives_on_each_rank.py"),
        "ddp": lambda: on_ranks(2, "examples/distributed/train_ddp.py", "--steps", "2"),
    },
}


def programs_for(target):
    return _PROGRAMS | ({"compiled": compiled.PROGRAMS} if target.compiler and target.platform == "cuda" else {})


if __name__ == "__main__":  # as one rank
    del sys.argv[0]
    with stand_in.standing_in_for(Target.from_variables()):
        runpy.run_path(sys.argv[0], run_name="__main__")
    assert stand_in.built
