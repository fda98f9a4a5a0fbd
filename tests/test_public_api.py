"""Released names keep working: public_api.txt may gain lines and optional arguments, and may lose nothing."""

import dataclasses
import inspect
import re
from pathlib import Path

import torch

import torch_pjrt
from torch_pjrt import compat, overrides, spmd

MODULES = {module.__name__: module for module in (torch_pjrt, overrides, spmd, compat)} | {"torch.xla": torch.xla}


def signature_of(value):
    if not callable(value) or value is spmd.Layout:  # users get layouts, and do not make them
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def fields_of(record):
    return {field.name for field in dataclasses.fields(record)}


def test_names_and_signatures_are_pinned():
    found = [f"{path}.{name}{signature_of(getattr(m, name))}" for path, m in MODULES.items() for name in m.__all__]
    assert found == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    for module in (torch_pjrt, overrides, spmd, compat):
        assert {name for name in dir(module) if name[0] != "_"} <= {*module.__all__, "compat", "overrides", "spmd"}


def test_records_keep_their_fields():
    assert fields_of(torch_pjrt.metrics()) == {
        *("compiles", "disk_hits", "executions", "padded_runs", "replays", "compile_seconds", "fallbacks"),
        *("uploads", "uploaded_bytes", "downloads", "downloaded_bytes", "waits", "host_answers"),
    }
    with torch_pjrt.explain() as events:
        torch.ones(2, device="xla").sum().item()
    assert fields_of(events[0]) == {"kind", "cause", "where"}
    assert fields_of(spmd.Layout) >= {"shape", "dtype", "mesh", "spec", "shard_shape"}


def test_the_reference_has_every_name():
    words = set(re.findall(r"\w+", (Path(__file__).parents[1] / "docs" / "api.md").read_text()))
    assert {name for module in MODULES.values() for name in module.__all__} - words == set()
