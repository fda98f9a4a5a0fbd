"""Starts ranks. Every server that they open listens on 127.0.0.1 only."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import pytest
from support import arguments_to_run

from torch_pjrt._distributed import loopback

SECONDS, SECONDS_AFTER_FAILURE = 600, 20

# torchrun's store shares a server that is already open on its port.
TORCHRUN = """
import sys, torch.distributed.run
from torch_pjrt._distributed import loopback
store = loopback.open_store()
addresses = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {store.port} --rdzv-backend static"
torch.distributed.run.main([*addresses.split(), "--nproc-per-node", "2", *sys.argv[1:]])
"""


def environment(devices, **variables):
    return {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "OMP_NUM_THREADS": "1", **variables}


def run_together(arguments, environments):
    """Run Python once for each environment, and stop those that are left when the first fails or time is up."""
    with contextlib.ExitStack() as stack:
        logs = [[stack.enter_context(tempfile.TemporaryFile("w+")) for _ in "12"] for _ in environments]
        processes = []
        for env, (stdout, stderr) in zip(environments, logs):
            processes.append(subprocess.Popen([sys.executable, *arguments], env=env, stdout=stdout, stderr=stderr))
            stack.callback(processes[-1].terminate)
        deadline = time.monotonic() + SECONDS
        while (
            None in (codes := [process.poll() for process in processes])
            and not codes[0]
            and time.monotonic() < deadline
        ):
            if any(codes):  # the others get a moment to say what they saw
                deadline = min(deadline, time.monotonic() + SECONDS_AFTER_FAILURE)
            time.sleep(0.1)
        outputs = [[(log.seek(0), log.read())[1] for log in pair] for pair in logs]
    return [subprocess.CompletedProcess(arguments, code, *output) for code, output in zip(codes, outputs)]


@pytest.fixture
def torchrun():
    """Runs two ranks, each with this many devices, and returns what they printed."""

    def run(*arguments, devices=1):
        (done,) = run_together(["-c", TORCHRUN, *map(str, arguments)], [environment(devices)])
        assert done.returncode == 0, done.stderr[-6000:]
        return done.stdout

    return run


@pytest.fixture
def run_ranks():
    """Runs source code as each rank, with no agent that would stop the others when one fails."""

    def run(source, size=2, devices=1, check=True, **variables):
        store = loopback.open_store()
        variables.update(MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
        ranks = [environment(devices, **loopback.variables(rank, size), **variables) for rank in range(size)]
        done = run_together(arguments_to_run(source), ranks)
        assert not check or all(each.returncode == 0 for each in done), "\n".join(each.stderr[-3000:] for each in done)
        return done

    return run
