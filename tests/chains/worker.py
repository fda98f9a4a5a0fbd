"""Runs chains on the device and on the CPU, and prints a line for each as it ends."""

import dataclasses
import gc
import json
import sys
import warnings

gc.set_threshold(100_000)  # by default, collections take a sixth of the time of importing and tracing

import jax  # noqa: E402
import torch  # noqa: E402
from chains.making import make_chain  # noqa: E402

import torch_pjrt  # noqa: E402
from torch_pjrt._execute import rounding  # noqa: E402
from torch_pjrt._lowering import sealing, steering  # noqa: E402
from torch_pjrt._runtime import client  # noqa: E402
from torch_pjrt._runtime.platform import Platform  # noqa: E402


def use_compiler(kind):
    """ "simplifying" is as for a GPU, where seals alone hold the simplifier back. "plain" is XLA with no guard."""
    if kind == "ours":
        return
    cpu, lost = client.platform(), {"xla_disable_hlo_passes"}
    forms = dict(cpu.forms)
    if kind == "plain":
        lost |= {"xla_cpu_experimental_ynn_fusion_type", "xla_cpu_ftz"}
        del forms[steering.updated]
        for primitive in (sealing.sealed_p, sealing.rounded_p):
            jax.interpreters.mlir.register_lowering(primitive, sealing.left_out)
    changed = dataclasses.replace(
        cpu, forms=forms, guards={name: cpu.guards[name] for name in cpu.guards.keys() - lost}
    )
    type(cpu).lower, type(cpu).options_for = Platform.lower, Platform.options_for
    client.platform = lambda: changed


def fault_of(chain):
    fallbacks = torch_pjrt.metrics().fallbacks
    try:
        found = [each.cpu() for each in chain.run("xla")]
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:400]
    if torch_pjrt.metrics().fallbacks != fallbacks:
        return "an op fell back to the CPU"
    wanted = chain.run("cpu")
    if [(x.dtype, x.shape) for x in found] != [(x.dtype, x.shape) for x in wanted]:
        return "its results have other dtypes or shapes"
    for place, wrong in enumerate(rounding.outliers(found, lambda: chain.run("cpu"))):
        if wrong.any():
            wrong = wrong.any(-1) if found[place].is_complex() else wrong
            first = tuple(wrong.nonzero()[0].tolist())
            ours, theirs = found[place][first].item(), wanted[place][first].item()
            return f"result {place}: {int(wrong.sum())} of {wrong.numel()} wrong, as {ours} for {theirs} at {first}"
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    use_compiler(sys.argv[1])
    for seed in json.loads(sys.stdin.read()):
        chain = make_chain(seed)
        print(json.dumps([seed, fault_of(chain)]), flush=True)
