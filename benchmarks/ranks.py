"""Training on several processes: the memory of each rank, and the step beside the same script on the CPU with gloo."""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from harness import peak_megabytes, print_table, seconds_of

import torch_pjrt
from torch_pjrt._distributed import loopback

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "distributed"))
KINDS = ("DDP", "fully_shard", "tensor parallelism")
STEPS_OF_A_TURN = 25
ANSWER = "figures:"  # gloo prints too


def memory(device: str, layers: int) -> list[int]:
    from small_llama import make_batch, make_optimizer
    from train_sharded import make_mesh, shard
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=1024, hidden_size=1024, intermediate_size=2752, num_hidden_layers=layers, use_cache=False
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    shard(model, make_mesh(device, 1)).to_empty(device=device)
    for tensor in (*model.parameters(), *model.buffers()):
        torch.nn.init.normal_(tensor, std=0.02)
    torch_pjrt.sync()  # or the first step's program would also draw the weights
    optimizer = make_optimizer(model)
    for step in range(4):
        tokens = make_batch(step)[:1].to(device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch_pjrt.sync(wait=True)
    return [torch.xla.memory_allocated() >> 20, torch.xla.max_memory_allocated() >> 20, peak_megabytes()]


def step_timer(device: str, kind: str) -> Callable[[int], list[float]]:
    from small_llama import make_batch, make_model, make_optimizer
    from train_sharded import make_mesh, shard

    mesh, model = make_mesh(device, 2 if kind == "tensor parallelism" else 1), make_model().to(device)
    model = torch.nn.parallel.DistributedDataParallel(model) if kind == "DDP" else shard(model, mesh)
    optimizer, data = make_optimizer(model), mesh["data"]

    def step() -> None:
        tokens = make_batch(0, data.get_local_rank(), data.size()).to(device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach(), group=data.get_group())
        total.item()

    return lambda steps: [1e3 * statistics.median(seconds_of(step) for _ in range(steps))]


def serve(device: str) -> None:
    """As a rank, answer each request with a list of figures."""
    dist.init_process_group("xla" if device == "xla" else "gloo")
    timers = functools.cache(functools.partial(step_timer, device))
    for what, size in map(json.loads, sys.stdin):
        print(ANSWER, json.dumps(memory(device, size) if what == "memory" else timers(what)(size)), flush=True)
    dist.destroy_process_group()


@contextlib.contextmanager
def ranks_on(device: str, count: int) -> Iterator[Callable[[str, int], list[float]]]:
    """Yield a function for the greatest of each figure over the ranks. As with torchrun, each has one OpenMP thread."""
    store = loopback.open_store()
    shared = {
        **os.environ,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_PJRT_CACHE": "off",
    }
    command = [sys.executable, __file__, "step", "--as-rank-on", device]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(command, env=shared | loopback.variables(rank, count), **pipes) for rank in range(count)]

    def ask(what: str, size: int) -> list[float]:
        for rank in ranks:
            print(json.dumps([what, size]), file=rank.stdin, flush=True)
        lines = [next(line for line in rank.stdout if ANSWER in line) for rank in ranks]
        return list(map(max, zip(*(json.loads(line.partition(ANSWER)[2]) for line in lines))))

    try:
        yield ask
    finally:
        for rank in ranks:
            rank.stdin.close()
        for rank in ranks:
            rank.wait()


def memory_rows(layers: int) -> Iterator[list[float]]:
    for count in (1, 2, 4):
        with ranks_on("xla", count) as ask:
            yield [count, *ask("memory", layers)]


def step_rows(rounds: int) -> Iterator[list[str]]:
    """The two devices take turns, as a machine's speed drifts."""
    with ranks_on("xla", 2) as ours, ranks_on("cpu", 2) as theirs:
        for kind in KINDS:
            times = [ours(kind, STEPS_OF_A_TURN) + theirs(kind, STEPS_OF_A_TURN) for _ in range(2 + rounds)][2:]
            ratios = sorted(xla / cpu for xla, cpu in times)
            medians = [f"{statistics.median(each):.1f}" for each in zip(*times)]
            yield [kind, *medians, f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "step"])
    parser.add_argument("--size", type=int, help="layers for memory (8), and turns for step (12)")
    parser.add_argument("--as-rank-on", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank_on:
        serve(arguments.as_rank_on)
    elif arguments.what == "memory":
        header = ["ranks", "tensors between steps, MB", "tensors at the peak, MB", "the process at its peak, MB"]
        print_table(header, memory_rows(arguments.size or 8))
    else:
        print_table(["2 ranks", "xla, ms", "CPU with gloo, ms", "ratio"], step_rows(arguments.size or 12))
