"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

import pytest

import torch_pjrt

ROOT = Path(torch_pjrt.__file__).parent
LAYERS = [
    {"_cache", "_folders"},
    {"_shim", "_runtime"},
    {"_lowering"},
    {"_padding"},
    {"_graph"},
    {"_passes"},
    {"_execute"},
    {"_record"},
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
    upward = {
        (path.name, part)
        for path in (ROOT / folder).rglob("*.py")
        for part in imported_parts(path)
        if part != folder and HEIGHT.get(part, len(LAYERS)) >= HEIGHT[folder]
    }
    assert not upward


def test_no_module_imports_one_that_imports_it():
    """Imports inside functions are left out: they only put off loading JAX."""
    names = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    names = {name.removesuffix(".__init__"): path for name, path in names.items()}

    def imported(path):
        statements = [
            s for top in ast.parse(path.read_text()).body for s in (top.body if type(top) is ast.If else [top])
        ]
        for node in (statement for statement in statements if isinstance(statement, ast.ImportFrom)):
            yield from (name if (name := f"{node.module}.{a.name}") in names else node.module for a in node.names)

    graph = {name: set(imported(path)) & names.keys() - {name} for name, path in names.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(names)
