"""Plans that serve every size up to a bound. Their operands are padded storages, and then the true sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_pjrt._graph import outlines
from torch_pjrt._graph.array_types import ArrayType
from torch_pjrt._graph.formulas import Formula, Shape
from torch_pjrt._graph.plans import Constraint, OpPlan, Signature
from torch_pjrt._graph.views import View
from torch_pjrt._lowering import dtypes


class Storage(NamedTuple):
    """One whose size varies. Its array has this shape, with each variable at its bound."""

    shape: Shape
    dtype: torch.dtype


class Form(NamedTuple):
    """A node, with formulas for its sizes."""

    example: OpPlan
    sizes: tuple[Formula, ...]
    storages: tuple[Storage | None, ...]  # of its operands, and then of its new tensors
    offsets: tuple[int | None, ...]  # of its operands. None is one that varies.
    aliases: tuple[int, ...]  # for each operand, the first that has its storage


class BoundedPlan(OpPlan):
    def __init__(self, signature: Signature, identity: str | None, form: Form) -> None:
        super().__init__(signature, identity)
        self.form = form
        self.conditions: list[str] = []  # on the variables, under which it does what the exact plan does
        operands = len(form.example.operands)
        self.padded_operands = tuple(index for index in range(operands) if form.storages[index])
        outputs = [*(form.storages[index] for index in self.written), *form.storages[operands:]]
        self.padded_outputs = tuple((place, each.shape) for place, each in enumerate(outputs) if each)

    def __str__(self) -> str:
        views = list(outlines.by_view(self.form.example, self.form.sizes))
        operands, results = views[: len(self.form.offsets)], views[len(self.form.offsets) :]
        return f"{self.name}({_shown(operands)}){' -> ' * bool(results)}{_shown(results)}"


class BoundedConstraint(Constraint):
    def __init__(self, device: int, array_type: ArrayType, storage: Storage) -> None:
        super().__init__(device, array_type)
        self.padded_operands, self.padded_outputs = (0,), ((0, storage.shape),)


def _shown(views: Sequence[tuple[View, Shape]]) -> str:
    shapes = [",".join(map(repr, formulas[: len(view.sizes)])) for view, formulas in views]
    return ", ".join(f"{dtypes.short_name(view.array_dtype)}[{shape}]" for (view, _), shape in zip(views, shapes))
