"""A long compile says so on a terminal, and nowhere else."""

import re
import sys

import pytest
import torch

from torch_pjrt._runtime import progress, settings


@pytest.mark.parametrize(("is_terminal", "is_on"), [(True, True), (True, False), (False, True)])
def test_what_is_shown(is_terminal, is_on, state, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(settings, "shows_progress", is_on)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    torch.ones(3).to("xla").sin().cos().cpu()
    shown = r"(\rtorch_pjrt: compiling a new graph of 2 ops for test_progress.py:\d+, \d+ s\033\[K)+\n"
    assert re.fullmatch(shown if is_terminal and is_on else "", capsys.readouterr().err)


def test_a_short_compile_is_silent(state, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 3600)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    torch.ones(3).to("xla").sin().cpu()
    assert capsys.readouterr().err == ""
