"""The examples follow the loss curve of a single device, and stop compiling."""

import gc
import importlib
import re
import textwrap
from collections import Counter
from pathlib import Path

import jax
import pytest
import torch

import torch_pjrt

EXAMPLES = Path(__file__).parents[2] / "examples" / "distributed"
STEPS = 8


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield importlib.import_module("train_spmd")


@pytest.fixture(scope="module")
def expected(example):
    """The losses on one device, which are also the CPU's."""

    def losses(device):
        model = example.make_model().to(device)
        optimizer = example.make_optimizer(model)
        for step in range(STEPS):
            tokens = example.make_batch(step).to(device)
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    on_device = list(losses("xla"))
    assert on_device == pytest.approx(list(losses("cpu")), rel=1e-5)
    assert on_device[-1] < on_device[0] - 0.5
    return on_device


def reports(output):
    found = re.findall(r"step (\d+) loss (\S+) compiles (\d+)", output)
    return [(int(step), float(loss), int(compiles)) for step, loss, compiles in found]


def assert_follows(run, expected, first=1, last=STEPS):
    steps, losses, compiles = zip(*run)
    assert steps == tuple(range(first, last + 1))
    assert losses == pytest.approx(expected[first - 1 : last], rel=1e-5)
    assert compiles[-1] == compiles[2]


def bytes_by_device():
    gc.collect()
    torch.xla.empty_cache()
    buffers = {
        (s.device.id, s.data.unsafe_buffer_pointer()): s.data.nbytes
        for a in jax.live_arrays()
        for s in a.addressable_shards
    }
    held = Counter()
    for (device, _), nbytes in buffers.items():
        held[device] += nbytes
    return held


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "share"), [("data", 1), ("fsdp", 0.25), ("tensor", 0.315)])
def test_four_devices(example, expected, capsys, strategy, share):
    before = bytes_by_device()
    state = example.train(strategy, STEPS)
    assert_follows(reports(capsys.readouterr().out), expected)
    assert not torch_pjrt.metrics().fallbacks
    with_adam_state = 3 * sum(parameter.nbytes for parameter in state["model"].parameters())
    held = bytes_by_device() - before
    assert [held[device] / with_adam_state for device in range(4)] == pytest.approx([share] * 4, abs=0.01)


@pytest.mark.slow
def test_the_manuals_first_program(run_ranks):
    page = (EXAMPLES.parents[1] / "docs" / "distributed.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert all("torch.Size([16, 16])" in rank.stdout for rank in run_ranks(source, 4))


@pytest.mark.slow
def test_distributed_data_parallel(torchrun, expected):
    assert_follows(reports(torchrun(EXAMPLES / "train_ddp.py", "--steps", STEPS)), expected)


@pytest.mark.long
def test_both_kinds_of_sharding_on_four_processes_resume_on_two(run_ranks, expected, tmp_path):
    def run(size, steps):
        source = f"""
            import runpy, sys
            sys.path.insert(0, {str(EXAMPLES)!r})
            sys.argv[1:] = ["--steps", "{steps}", "--checkpoint", {str(tmp_path)!r}]
            runpy.run_path({str(EXAMPLES / "train_sharded.py")!r}, run_name="__main__")
            """
        return reports(run_ranks(source, size)[0].stdout)

    assert_follows(run(4, steps=4), expected, last=4)
    assert_follows(run(2, STEPS), expected, first=5)


@pytest.mark.slow
def test_trainer_and_accelerate_on_two_processes(run_ranks, tmp_path):
    source = f"import sys; sys.path.insert(0, {str(EXAMPLES)!r})\n"
    source += Path(__file__).with_name("libraries_on_each_rank.py").read_text()
    assert all(
        "checked" in rank.stdout for rank in run_ranks(source, FOLDER=str(tmp_path), ACCELERATE_TORCH_DEVICE="xla")
    )


@pytest.mark.long
def test_a_mesh_of_two_processes_resumes_after_a_rank_is_killed(torchrun, expected, tmp_path):
    script = tmp_path / "dies_while_saving.py"
    script.write_text(
        textwrap.dedent(f"""
        import os, runpy, signal, sys
        from torch.distributed.checkpoint import FileSystemWriter

        def write_and_die(writer, *arguments, write=FileSystemWriter.write_data):
            written = write(writer, *arguments)
            if writer.path.name == "version-2":
                os.kill(os.getpid(), signal.SIGKILL)
            return written

        if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
            FileSystemWriter.write_data = write_and_die
        sys.path.insert(0, {str(EXAMPLES)!r})
        runpy.run_path({str(EXAMPLES / "train_spmd.py")!r}, run_name="__main__")
        """)
    )
    output = torchrun("--max-restarts", 1, script, "--steps", STEPS, "--checkpoint", tmp_path / "saved", devices=2)
    run = reports(output)
    assert [loss for _, loss, _ in run[:4]] == pytest.approx(expected[:4], rel=1e-5)
    assert run[3][2] == run[2][2]
    assert_follows(run[4:], expected, first=3)
    assert "[96:128, 0:64] on device 3" in output
    (version,) = (tmp_path / "saved").iterdir()
    first, second = (path.stat().st_size for path in version.glob("*.distcp"))
    assert first == pytest.approx(second, rel=0.2)
