"""An op's plan for other sizes. A padded program needs only the sizes, so its signature is made on demand."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch_pjrt._ir import cost, patterns
from torch_pjrt._ir.arguments import Constant, Operand
from torch_pjrt._ir.plans import OpPlan
from torch_pjrt._ir.signatures import Signature
from torch_pjrt._ir.views import View

_OWN = ("signature", "operands", "views", "output_bytes", "work", "returns", "traces")
_SHARED = [field.name for field in dataclasses.fields(OpPlan) if field.name not in _OWN]


class Resized(OpPlan):
    def __init__(self, like: OpPlan, views: tuple[View, ...], size_arguments: Sequence[int]) -> None:
        """Each view must have the pattern of the one that it replaces."""
        model, fresh = like.signature, views[len(like.operands) :]
        results, made = (*[views[index] for index in like.written], *fresh), iter(fresh)
        numbers = [number for view in views for number in view.numbers]
        vars(self).update(
            zip(_SHARED, map(vars(like).__getitem__, _SHARED)),
            views=views,
            output_bytes=tuple([view.storage_nbytes for view in results]),
            work=cost.work_of(model, [view.sizes for view in views]),
            returns=tuple([next(made) if type(each) is View else each for each in like.returns]),
            traces=[],
            sized=patterns.Sized(like.sized.pattern, (*numbers, *size_arguments)),
            _model=model,
            _operands=like.operands,
        )

    _model: Signature
    _operands: tuple[Operand, ...]

    @cached_property
    def operands(self) -> tuple[Operand, ...]:  # type: ignore[override]
        return tuple([dataclasses.replace(operand, view=view) for operand, view in zip(self._operands, self.views)])

    @cached_property
    def signature(self) -> Signature:  # type: ignore[override]
        model, fresh = self._model, self.views[len(self.operands) :]
        size_arguments = iter(self.sized.sizes[sum(len(view.numbers) for view in self.views) :])
        views = iter([*(self.views[index] for index in self.written), *fresh])

        def resized(argument: Any, position: int) -> Any:
            if type(argument) is tuple:
                return tuple([resized(leaf, position) for leaf in argument])
            if position in model.operator.size_positions and patterns.is_size(argument):
                return Constant(next(size_arguments))
            return self.operands[argument.index] if type(argument) is Operand else argument

        return dataclasses.replace(
            model,
            template=tuple(map(resized, model.template, range(len(model.template)))),
            fresh=fresh,
            returns=self.returns,
            results=tuple([spec and spec._replace(shape=next(views).sizes) for spec in model.results]),
        )
