import os
import subprocess
import sys
from pathlib import Path

import pytest


def command(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "torch_pjrt", *arguments], capture_output=True, text=True, env=os.environ | variables
    )


@pytest.mark.cpu_platform
def test_info():
    done = command("info")
    assert done.returncode == 0
    assert all(text in done.stdout for text in ("jaxlib", "platform: cpu", "xla:3", "give the CPU's results"))


@pytest.mark.slow
def test_info_says_what_is_wrong():
    done = command("info", JAX_PLATFORMS="nothing")
    assert done.returncode == 1
    assert "FAILED with JAX_PLATFORMS='nothing'" in done.stderr


@pytest.mark.slow
def test_after_build_no_compiler_is_needed():
    done = command("build", CXX="no-such-compiler")
    assert Path(done.stdout.strip()).is_file()
