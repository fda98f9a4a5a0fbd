"""The command line: python -m torch_pjrt info | build | run script.py"""

import argparse
import os
import platform
import runpy
import sys
from importlib import metadata

import torch

import torch_pjrt
from torch_pjrt._runtime import settings
from torch_pjrt._shim import build


def _info(_: argparse.Namespace) -> None:
    print(f"python {platform.python_version()} on {platform.platform()}")
    found = {d.name.lower().replace("_", "-"): d.version for d in [*metadata.distributions()][::-1] if d.name}
    for name in sorted(found):
        if name in ("torch", "torch-pjrt", "libtpu") or name.startswith("jax"):
            print(name, found[name])
    print("shim:", build.library_path())
    print("mode:", settings.mode)
    entries = list(settings.cache_folder.glob("*.pjrt")) if settings.cache_folder else []
    megabytes = sum(entry.stat().st_size for entry in entries) / 2**20
    print(f"program cache: {settings.cache_folder or 'off'} ({len(entries)} entries, {megabytes:.0f} MiB)")
    try:
        _describe_devices()
        _check_computation()
    except Exception as error:
        sys.exit(f"check: FAILED with JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS', '')!r}: {error}")
    print("check: a forward and a backward pass give the CPU's results")


def _describe_devices() -> None:
    count = torch.xla.device_count()
    from torch_pjrt._runtime import client

    print("platform:", client.devices()[0].platform)
    for index in range(count):
        print(f"xla:{index}: {torch.xla.get_device_name(index)}")
    if client.platform().is_host and not os.environ.get("JAX_PLATFORMS"):
        print("JAX found no accelerator. For one, install this package with its extra [cuda] or [tpu].")


def _check_computation() -> None:
    def gradient(device: str) -> torch.Tensor:
        x = torch.linspace(-1, 1, 12).view(3, 4).to(device).requires_grad_()
        (x @ x.t()).tanh().sum().backward()
        return x.grad.cpu()

    torch.testing.assert_close(gradient("xla"), gradient("cpu"), rtol=1e-4, atol=1e-5)


def _build(_: argparse.Namespace) -> None:
    print(build.ensure_built())


def _run(options: argparse.Namespace) -> None:
    if not os.path.exists(options.script):
        sys.exit(f"python -m torch_pjrt run: there is no script {options.script}")
    torch_pjrt.compat.install()
    sys.argv = [options.script, *options.arguments]
    sys.path[0] = os.path.dirname(os.path.abspath(options.script))
    runpy.run_path(options.script, run_name="__main__")


def _main() -> None:
    parser = argparse.ArgumentParser("python -m torch_pjrt", description="PyTorch's xla device, on PJRT.")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show versions, devices and caches, and check the device").set_defaults(act=_info)
    commands.add_parser("build", help="compile the C++ shim now, and print its path").set_defaults(act=_build)
    run = commands.add_parser("run", help="run a script that was written for torch_xla")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    run.set_defaults(act=_run)
    options = parser.parse_args()
    options.act(options)


if __name__ == "__main__":
    _main()
