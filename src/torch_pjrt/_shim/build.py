"""Compiles the C++ sources once for each torch build, and keeps the result in the user's cache."""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from torch_pjrt._folders import user_cache

SOURCES = Path(__file__).parent / "csrc"
OLDEST_TORCH = (2, 11)
_TORCH = Path(torch.__file__).parent
_COMPILER_ADVICE = (
    "Install g++ 10 or clang++ 12 or later (on Debian and Ubuntu: apt-get install g++), or name one in CXX."
)


def library_path() -> Path:
    """Return where the shim for this torch, this Python, this interface to XLA and these sources is kept."""
    digest = hashlib.sha256()
    for part in (torch.__version__, torch.version.git_version, sysconfig.get_config_var("EXT_SUFFIX")):
        digest.update(str(part).encode())
    for source in [*sorted(SOURCES.iterdir()), *sorted(_xla_headers().glob("xla/ffi/api/*.h"))]:
        digest.update(source.read_bytes())
    return user_cache() / "shim" / f"shim-{digest.hexdigest()[:20]}.so"


def _xla_headers() -> Path:
    """`jax.ffi.include_dir()`, without the time that importing JAX takes."""
    spec = importlib.util.find_spec("jaxlib")
    if spec is None or spec.origin is None:
        raise ImportError("torch_pjrt needs jaxlib, which is not installed. Run: pip install jax")
    return Path(spec.origin).parent / "include"


def is_whole(library: Path) -> bool:
    """Return whether `library` ends in its own checksum. Loading a truncated library kills the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def ensure_built() -> Path:
    """Return the compiled shim, building it first if no process has yet."""
    _check_torch()
    library = library_path()
    if is_whole(library):
        return library
    from filelock import FileLock

    try:
        library.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(library.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            if not is_whole(library):
                _build(Path(scratch)).replace(library)
    except OSError as error:
        raise ImportError(
            f"torch_pjrt cannot write its compiled shim to {library.parent} ({error}). "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return library


def _check_torch() -> None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise ImportError(
            f"torch_pjrt needs torch {oldest} or later, but found {torch.__version__}. "
            f"Run: pip install 'torch>={oldest}'"
        )


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    compiler = next((command for command in candidates if shutil.which(command[0])), None)
    if compiler is None:
        tried = ", ".join(command[0] for command in candidates)
        raise ImportError(f"torch_pjrt found no C++ compiler (tried {tried}). {_COMPILER_ADVICE}")
    trial = subprocess.run(
        [*compiler, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"],
        input="#include <concepts>\nstatic_assert(std::integral<int>);",
        capture_output=True,
        text=True,
    )
    if trial.returncode:
        raise ImportError(f"{compiler[0]} is too old for torch_pjrt: it cannot compile C++20. {_COMPILER_ADVICE}")
    return compiler


def _include_flags() -> list[str]:
    python_headers, torch_headers = Path(sysconfig.get_path("include")), _TORCH / "include"
    if not (python_headers / "Python.h").exists():
        raise ImportError(
            f"torch_pjrt needs Python's C headers, but there is no Python.h in {python_headers}. "
            "Install them (on Debian and Ubuntu: apt-get install python3-dev)."
        )
    if not (torch_headers / "torch" / "library.h").exists():
        raise ImportError(
            f"torch_pjrt needs torch's C++ headers, but they are not in {torch_headers}. "
            "Reinstall torch from its wheel: pip install --force-reinstall --no-deps torch"
        )
    return ["-isystem", str(python_headers), "-isystem", str(torch_headers), "-isystem", str(_xla_headers())]


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ImportError(
            f"torch_pjrt could not compile its shim against torch {torch.__version__}. If this torch is newer "
            f"than torch-pjrt, upgrade torch-pjrt or install an older torch.\n"
            f"{shlex.join(command)}\n{done.stderr[-4000:]}"
        )


def _build(scratch: Path) -> Path:
    compiler, includes = _find_compiler(), _include_flags()
    print(f"torch_pjrt: building the device shim for torch {torch.__version__} (only once)", file=sys.stderr)
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-w", "-Wno-psabi", abi, *includes]
    objects = {source: str(scratch / f"{source.stem}.o") for source in sorted(SOURCES.glob("*.cpp"))}
    with ThreadPoolExecutor() as pool:
        list(pool.map(_run, ([*compiler, *flags, "-c", str(source), "-o", out] for source, out in objects.items())))
    library = scratch / "shim.so"
    libraries = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    python_symbols = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-s"]
    _run([*compiler, "-shared", *objects.values(), *libraries, *python_symbols, "-o", str(library)])
    content = library.read_bytes()
    library.write_bytes(content + hashlib.sha256(content).digest())
    return library
