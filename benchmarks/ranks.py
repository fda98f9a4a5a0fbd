"""Training on several processes: the memory of each rank, and the step beside the same script on the CPU with gloo."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from harness import peak_megabytes, print_table, seconds_of

import torch_pjrt
from torch_pjrt._distributed import loopback

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "distributed"))
KINDS = ("DDP", "fully_shard", "tensor parallelism")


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


def step_times(device: str, steps: int) -> list[float]:
    from small_llama import make_batch, make_model, make_optimizer
    from train_sharded import make_mesh, shard

    def milliseconds(kind: str) -> float:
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

        times = [seconds_of(step) for _ in range(steps)]
        return 1e3 * statistics.median(times[steps // 2 :])

    return list(map(milliseconds, KINDS))


def on_ranks(count: int, function: str, device: str, size: int) -> list[float]:
    """The greatest of each figure over the ranks. As with torchrun, each has one OpenMP thread."""
    store = loopback.open_store()
    shared = {
        **os.environ,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_PJRT_CACHE": "off",
    }
    command = [sys.executable, __file__, function, "--size", str(size), "--as-rank-on", device]
    ranks = [
        subprocess.Popen(command, env=shared | loopback.variables(rank, count), stdout=subprocess.PIPE)
        for rank in range(count)
    ]
    figures = [json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks]
    return list(map(max, zip(*figures)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "step"])
    parser.add_argument("--size", type=int, help="layers for memory (8), and steps for step (200)")
    parser.add_argument("--as-rank-on", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    function, size = (memory, 8) if arguments.what == "memory" else (step_times, 200)
    size = arguments.size or size
    if device := arguments.as_rank_on:
        dist.init_process_group("xla" if device == "xla" else "gloo")
        print(json.dumps(function(device, size)))
        dist.destroy_process_group()
    elif arguments.what == "memory":
        print_table(
            ["ranks", "tensors between steps, MB", "tensors at the peak, MB", "the process at its peak, MB"],
            ([count, *on_ranks(count, "memory", "xla", size)] for count in (1, 2, 4)),
        )
    else:
        times = zip(KINDS, on_ranks(2, "step", "xla", size), on_ranks(2, "step", "cpu", size))
        print_table(
            ["2 ranks", "xla, ms", "CPU with gloo, ms"], ([k, f"{ours:.1f}", f"{cpu:.1f}"] for k, ours, cpu in times)
        )
