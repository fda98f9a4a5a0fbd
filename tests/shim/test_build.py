import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import run_python

from torch_pjrt import _shim
from torch_pjrt._shim import build

BUILT = build.library_path()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def quick_compiler(tmp_path):
    """Links by copying the shim that is already built, and logs that it did."""
    body = f'for last; do :; done\n[ "$1" = -shared ] || exit 0\nsleep 1; cp {BUILT} "$last"; echo >> {tmp_path}/links'
    return script(tmp_path / "cxx", body)


@pytest.mark.slow
def test_eight_processes_share_one_build(empty_cache, quick_compiler, tmp_path):
    source = "import torch, torch_pjrt; assert torch.xla.is_available()"
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: run_python(source, CXX=quick_compiler), range(8)))
    assert (tmp_path / "links").read_text() == "\n"
    assert sum(run.stderr.count("building the device shim") for run in runs) == 1


def test_a_truncated_shim_is_built_again(empty_cache, quick_compiler, monkeypatch):
    monkeypatch.setenv("CXX", quick_compiler)
    library = build.ensure_built()
    library.write_bytes(library.read_bytes()[:1000])
    assert not build.is_whole(library)
    assert build.is_whole(build.ensure_built())


def test_missing_compiler(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ImportError, match=r"no C\+\+ compiler \(tried no-such-compiler\).*Install g\+\+"):
        build.ensure_built()


def test_old_compiler(empty_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", script(tmp_path / "old", "exit 1"))
    with pytest.raises(ImportError, match=r"too old.*C\+\+20"):
        build.ensure_built()


def test_failed_compile_shows_the_compilers_words(empty_cache, monkeypatch, tmp_path):
    monkeypatch.setenv(
        "CXX", script(tmp_path / "cxx", '[ "$2" = -fsyntax-only ] || { echo no such type >&2; exit 1; }')
    )
    with pytest.raises(ImportError, match=r"(?s)could not compile.*no such type"):
        build.ensure_built()


def test_missing_python_headers(empty_cache, quick_compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", quick_compiler)
    monkeypatch.setattr(build.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(ImportError, match=r"no Python\.h.*python3-dev"):
        build.ensure_built()


def test_missing_torch_headers(empty_cache, quick_compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", quick_compiler)
    monkeypatch.setattr(build, "_TORCH", tmp_path)
    with pytest.raises(ImportError, match="Reinstall torch"):
        build.ensure_built()


def test_unwritable_cache(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    with pytest.raises(ImportError, match="Set XDG_CACHE_HOME"):
        build.ensure_built()


def test_old_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, but found 2\.9\.1"):
        build.ensure_built()


def test_torch_xla_already_loaded(monkeypatch):
    from torch_pjrt import _shim

    monkeypatch.setitem(sys.modules, "torch_xla", sys)
    with pytest.raises(ImportError, match="torch_xla is already loaded"):
        _shim._load()


def test_a_torch_newer_than_the_tested_ones_is_named(monkeypatch):
    tested = re.findall(r":(\d+)\.(\d+)\.\d+", (Path(__file__).parents[2] / ".ci" / "versions").read_text())
    major, minor = max(tuple(map(int, each)) for each in tested)
    monkeypatch.setattr(torch, "__version__", f"{major}.{minor}.9+cpu")
    with warnings.catch_warnings(action="error"):
        _shim.note_untested_torch()
    monkeypatch.setattr(torch, "__version__", f"{major}.{minor + 1}.0a0")
    with pytest.warns(UserWarning, match=f"tested up to torch {major}.{minor}, and this is"):
        _shim.note_untested_torch()
