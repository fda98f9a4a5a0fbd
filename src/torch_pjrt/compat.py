"""Runs scripts that were written for torch_xla."""

from torch_pjrt._compat.xla.importer import install

__all__ = ["install"]
