"""A slice of each database, which TEST_SEED picks. `python tests/databases` runs every job."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from databases.comparison import Job, check
from support import SEED


@pytest.mark.slow
@pytest.mark.parametrize(("database", "count"), [("modules", 30), ("optimizers", 15)])
def test_slice(database, count):
    arguments = f"--only {database} --count {count} --seed {SEED}"
    print("python tests/databases", arguments)
    done = subprocess.run([sys.executable, Path(__file__).parent, *arguments.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert done.stdout.endswith(f"{count} of {count} jobs passed\n")


@pytest.mark.parametrize(
    "results",
    [
        lambda device: {"y": torch.full((2,), 1.0 if device == "cpu" else 1.01, device=device)},
        lambda device: {"y": torch.ones(2 if device == "cpu" else 3, device=device)},
        lambda device: {"y": None if device == "cpu" else torch.ones(1, device=device)},
        lambda device: {},
    ],
    ids=["values", "shape", "a gradient that should be absent", "nothing"],
)
def test_a_difference_fails_a_job(results):
    with pytest.raises((AssertionError, TypeError)):
        check(Job("job", results))
