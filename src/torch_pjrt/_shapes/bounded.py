"""Plans that serve every size up to a bound. Their operands are padded storages, and then the true sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from torch_pjrt._ir.graph import Graph
from torch_pjrt._ir.plans import Constraint, OpPlan
from torch_pjrt._ir.views import View
from torch_pjrt._lowering import dtypes
from torch_pjrt._shapes.formulas import Formula, Shape

T = TypeVar("T")


class Storage(NamedTuple):
    """A storage whose size varies. Its array has this shape, with each variable at its bound."""

    shape: Shape
    dtype: torch.dtype


class Form(NamedTuple):
    """A node, with formulas for its sizes."""

    example: OpPlan
    sizes: tuple[Formula, ...]
    storages: tuple[Storage | None, ...]  # of its operands, and then of its new tensors
    offsets: tuple[int | None, ...]  # of its operands. None is one that varies.
    aliases: tuple[int, ...]  # for each operand, the first that has its storage


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BoundedPlan(OpPlan):
    form: Form
    conditions: tuple[str, ...] = ()  # on the variables, under which it does what the exact plan does

    def __str__(self) -> str:
        views = list(self.form.example.by_view(self.form.sizes))
        operands, results = views[: len(self.form.offsets)], views[len(self.form.offsets) :]
        return f"{self.name}({_shown(operands)}){' -> ' * bool(results)}{_shown(results)}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BoundedConstraint(Constraint):
    storage: Storage


class Boundary(NamedTuple):
    """The padded values that enter and leave a graph."""

    inputs: tuple[int, ...]  # those that it takes as they are, padding and all
    outputs: dict[Shape, list[int]]  # their places among its outputs, by their true shapes

    @classmethod
    def of(cls, graph: Graph) -> "Boundary":
        inputs, shapes = set[int](), dict[int, Shape]()
        for plan, sources, _, _, outputs, _ in graph.statements():
            if isinstance(plan, BoundedPlan | BoundedConstraint):
                storages = plan.form.storages if isinstance(plan, BoundedPlan) else (plan.storage,)
                count = len(sources) - isinstance(plan, BoundedPlan)
                inputs.update(~source for source, storage in zip(sources[:count], storages) if storage and source < 0)
                made = [*(storages[index] for index in plan.written), *storages[count:]]
                shapes.update((output, storage.shape) for output, storage in zip(outputs, made) if storage)
        return cls(tuple(inputs), grouped((i, shapes[s]) for i, s in enumerate(graph.outputs) if s in shapes))


def grouped(pairs: Iterable[tuple[int, T]]) -> dict[T, list[int]]:
    """Return the places that have each item. The layers of a cache are alike, so a token looks at each kind once."""
    places: dict[T, list[int]] = {}
    for place, item in pairs:
        places.setdefault(item, []).append(place)
    return places


def _shown(views: Sequence[tuple[View, Shape]]) -> str:
    shapes = [",".join(map(repr, formulas[: len(view.sizes)])) for view, formulas in views]
    return ", ".join(f"{dtypes.short_name(view.array_dtype)}[{shape}]" for (view, _), shape in zip(views, shapes))
