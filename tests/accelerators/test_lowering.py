"""A slice of `make lowering`, which the commit picks, and the guard around libtpu."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from accelerators import isolation, sweep
from accelerators.forms import FORMS
from accelerators.stand_in import Target
from opinfo import suite
from support import commit_seed

pytestmark = pytest.mark.cpu_platform
EVERY = 97


@pytest.mark.parametrize(
    ("platform", "runs"),
    [("cuda", "^(values-(float32|bfloat16)|gradients-float32|programs-forms)$"), ("tpu", "^programs-forms$")],
    ids=["cuda", "tpu"],
)
def test_slice(platform, runs):
    selection = suite.Selection(runs=runs, every=EVERY, shard=commit_seed() % EVERY, samples=1)
    results = list(sweep.results(Target(platform), selection))
    assert not [str(result)[:600] for result in results if sweep.is_fault(result)], selection
    assert {result.name for result in results if result.check == "programs"} == set(FORMS)
    assert any(result.check != "programs" and result.verdict == "native" for result in results) == (platform == "cuda")


def test_libtpu_is_not_loaded_in_the_callers_network(tmp_path, monkeypatch):
    for name, value in {**isolation._SETTINGS, isolation._OUTER_NETWORK: isolation._network()}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match="network namespace"):
        isolation.tpu_devices(tmp_path, "v5e:2x2")
    assert "TPU_LIBRARY_PATH" not in os.environ


def test_nothing_runs_where_no_namespace_can_be_made(tmp_path, monkeypatch):
    (unshare := tmp_path / "unshare").write_text("#!/bin/sh\nexit 1\n")
    unshare.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="none can be made here"):
        isolation.run_isolated([sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'w')"])
    assert not (tmp_path / "ran").exists()


def test_an_isolated_command_has_only_a_loopback(monkeypatch):
    if subprocess.call("unshare -rn ip link set lo up", shell=True):
        pytest.skip("no network namespace can be made here")
    monkeypatch.setenv("PYTHONPATH", str(Path(isolation.__file__).parent))
    source = """import isolation, socket
assert isolation.is_isolated()
assert [line.split()[0] for line in open("/proc/net/route")][1:] == []
socket.create_server(("127.0.0.1", 0))"""
    assert isolation.run_isolated([sys.executable, "-c", source]) == 0
