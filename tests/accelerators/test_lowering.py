"""A slice of `make lowering`, which TEST_SEED picks, and the guard around libtpu."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from accelerators import isolation, sweep
from accelerators.compilers import Target
from accelerators.forms import FORMS
from opinfo import suite
from support import SEED

pytestmark = pytest.mark.cpu_platform
ROOT = Path(__file__).parents[2]
EVERY = 97


@pytest.fixture
def namespaces():
    if subprocess.call("unshare -rn ip link set lo up", shell=True):
        pytest.skip("no network namespace can be made here")


@pytest.mark.parametrize(
    ("platform", "runs"),
    [
        ("cuda", "^(values-bfloat16|programs-forms)$"),
        pytest.param("tpu", "^programs-forms$", marks=pytest.mark.slow),
    ],
    ids=["cuda", "tpu"],
)
def test_slice(platform, runs):
    selection = suite.Selection(runs=runs, every=EVERY, shard=SEED % EVERY, samples=1)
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


def test_an_isolated_command_has_only_a_loopback(namespaces, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(isolation.__file__).parent))
    source = """import isolation, socket
assert isolation.is_isolated()
assert [line.split()[0] for line in open("/proc/net/route")][1:] == []
socket.create_server(("127.0.0.1", 0))"""
    assert isolation.run_isolated([sys.executable, "-c", source]) == 0


def test_make_tpu_stops_at_once_if_libtpu_cannot_be_installed(namespaces, tmp_path):
    (commands := tmp_path / "venv" / "bin").mkdir(parents=True)
    (commands / "python").symlink_to(sys.executable)
    (commands / "pip").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/installs\nexit 1\n')
    (commands / "pip").chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "LIBTPU"))}
    command = ["make", "tpu", f"VENV={commands.parent}"]
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode and "nothing was compiled for a TPU" in ended.stderr
    (install,) = (tmp_path / "installs").read_text().splitlines()
    assert f"--target {commands.parent}-libtpu " in install


@pytest.mark.slow
def test_a_libtpu_that_does_not_start_is_named_before_any_job(namespaces, tmp_path):
    isolation.library_in(tmp_path).parent.mkdir()
    isolation.library_in(tmp_path).touch()
    command = [sys.executable, "tests/accelerators", "tpu", "--compiler", str(tmp_path)]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode and f"libtpu in {tmp_path} does not start" in ended.stderr and not ended.stdout
