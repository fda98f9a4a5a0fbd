"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import torch_pjrt

ROOT = Path(torch_pjrt.__file__).parent
LAYERS = [
    {"_folders"},
    {"_shim", "_runtime"},
    {"_lowering"},
    {"_trace"},
    {"_device"},
    {"_compiler", "_distributed"},
    {"_kernels"},
    {"_compat"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from ([*name, "__init__"][1] for name in names if name[0] == "torch_pjrt")


@pytest.mark.parametrize("folder", sorted(path.name for path in ROOT.glob("_[a-z]*") if path.is_dir()))
def test_a_folder_imports_only_from_those_below(folder):
    # What stands in for other packages is built on the public names.
    public_height = HEIGHT["_compat"] - 0.5
    upward = {
        (path.name, part)
        for path in (ROOT / folder).rglob("*.py")
        for part in imported_parts(path)
        if part != folder and HEIGHT.get(part, public_height) >= HEIGHT[folder]
    }
    assert not upward
