"""Imports point one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import torch_pjrt
from torch_pjrt._private import internals, patches

ROOT = Path(torch_pjrt.__file__).parent
# The architecture page has the folders in their order.
ROWS = re.findall(r"^\| (`_.*?) \|", (Path(__file__).parents[1] / "docs/architecture.md").read_text(), re.MULTILINE)
LAYERS = [{"_cache", "_folders"}, *(set(re.findall(r"_\w+", row)) for row in ROWS)]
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


MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
CORE = {name: path for name, path in MODULES.items() if not name.startswith("torch_pjrt._platforms")}


def imported_modules(path):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{a.name}") in MODULES else node.module for a in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_imports_one_that_imports_it():
    graph = {name: set(imported_modules(path)) & MODULES.keys() - {name} for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_core_imports_no_platform():
    imports = {(name, other) for name, path in CORE.items() for other in imported_modules(path)}
    assert not {(name, other) for name, other in imports if other.startswith("torch_pjrt._platforms.")}


def comparisons_of_platforms(source):
    for node in ast.walk(ast.parse(source)):
        text = ast.unparse(node) if isinstance(node, ast.Compare | ast.Match | ast.Subscript) else ""
        if re.search("platform|default_backend", text) and re.search("'(cpu|gpu|cuda|tpu)'", text, re.IGNORECASE):
            yield text


def test_the_core_compares_no_platforms_name():
    assert len(list(comparisons_of_platforms('device.platform == "gpu" or platform().name in ("CPU", "TPU")'))) == 2
    assert not [(name, each) for name, path in CORE.items() for each in comparisons_of_platforms(path.read_text())]


OPERATORS = {"_assert_async", "_safe_softmax"}


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [ast.unparse(node)] if isinstance(node, ast.Attribute) and node.attr not in OPERATORS else []
        yield from (n for n in names if re.fullmatch(r"(torch|jax|dist)(?!\.ops\.)(\.\w+)*\._[a-zA-Z]\w*(\.\w+)*", n))


def test_private_names_of_torch_and_jax_are_in_one_place():
    assert len(set(private_names("from jax._src import a; torch._C.b; torch.ops.aten._c; torch.__version__"))) == 3
    others = [path for name, path in MODULES.items() if not name.startswith("torch_pjrt._private")]
    assert not [(path.name, each) for path in others for each in private_names(path.read_text())]


def test_each_private_name_exists():
    assert all(getattr(internals, name) is not None for name in internals.PATHS)


def test_the_manual_lists_the_patches_of_the_table():
    page = (Path(__file__).parents[1] / "docs/differences.md").read_text().partition("## What importing")[2]
    paths = [target.partition(":")[2] for target in patches.TARGETS]
    for path in paths:
        assert all(part in page for part in path.split(".")), path
    names = {part for path in paths for part in path.split(".")}
    rows = re.findall(r"^\| (.*?) \|", page.partition("Without it |")[2].partition("\n## ")[0], re.MULTILINE)
    assert len(rows) > 20 and [row for row in rows if names.isdisjoint(re.findall(r"\w+", row))] == []
    with pytest.raises(LookupError, match="not in the table"):
        patches.apply("torch:Tensor.cos", print)
