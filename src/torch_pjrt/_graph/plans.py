"""Plans: what an op does for one signature. They are interned, so they compare and hash by identity."""

import functools
import hashlib
import math
import re
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from torch_pjrt._graph.arguments import Constant, Number, Operand, leaves
from torch_pjrt._graph.array_types import ArrayType
from torch_pjrt._graph.formulas import Shape
from torch_pjrt._graph.operators import Operator
from torch_pjrt._graph.views import View
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.table import Lowering


def digest_of(description: Any) -> str:
    """Of anything whose repr is the same in every process."""
    return hashlib.blake2b(repr(description).encode(), digest_size=16).hexdigest()


class Slot(NamedTuple):
    """One of the numbers that a node is recorded with."""

    dtype: np.dtype
    varies: bool  # if not, it is compiled in until it is seen to change


@dataclass(eq=False, repr=False)
class Plan:
    """What the tape and the passes need to know of any plan. Operands are given by their positions."""

    name: str
    device: int = 0
    reads: tuple[int, ...] = ()
    written: tuple[int, ...] = ()
    replaced: tuple[int, ...] = ()  # written operands of whose storages nothing old is read or left
    output_bytes: tuple[int, ...] = ()  # of the storages that it writes, and then of its new ones
    slots: tuple[Slot, ...] = ()
    draws: int = 0  # random offsets used. If any, the seed and the first offset are its last numbers.
    has_checks: bool = False  # whether it can fail on its operands' values
    work: int = 0  # the elements that it reads and writes
    returns: tuple[Any, ...] = ()  # of the op: each an argument's position, None, a View or a tuple of Views
    is_portable: bool = True  # whether its digest says all that it computes, so that it can name a file
    padded_operands: tuple[int, ...] = ()
    padded_outputs: tuple[tuple[int, Shape], ...] = ()  # with the true shapes of their arrays
    outlined: Any = None  # see outlines.py

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self._description())

    def _description(self) -> Any:
        return str(self)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self}>"


class Fence(Plan):
    """Nothing after it starts before all that comes before it is done, and XLA merges no work across it."""


@functools.cache
def fence(device: int) -> Fence:
    return Fence("fence", device)


@functools.cache
def keep_as_it_is(nbytes: int) -> Plan:
    """Takes the place of a write that is not made."""
    return Plan("unchanged", reads=(0,), written=(0,), output_bytes=(nbytes,))


class Constraint(Plan):
    """Leaves a storage's bytes as they are, and gives its array this type."""

    def __init__(self, device: int, array_type: ArrayType) -> None:
        nbytes = int(np.prod(array_type.shape)) * array_type.dtype.itemsize
        super().__init__("mark_sharding", device, reads=(0,), written=(0,), output_bytes=(nbytes,))
        self.type = array_type

    def _description(self) -> Any:
        return str(self), self.type.sharding

    def __str__(self) -> str:
        return f"{self.name}({self.type})"


constraint = functools.lru_cache(maxsize=4096)(Constraint)


@dataclass(frozen=True)
class Signature:
    """All that tells one op's plan from another's."""

    operator: Operator
    lowering: Lowering
    device: int
    template: tuple[Any, ...]  # the op's arguments, with stand-ins for operands and numbers
    inputs: int  # how many of those the lowering takes: it is not given out= arguments
    slots: tuple[Slot, ...]
    constant_slots: tuple[int, ...]  # numbers that the lowering gets as such while they do not vary
    written: tuple[int, ...]
    overwritten: tuple[int, ...]  # written operands whose old values do not matter
    fresh: tuple[View, ...]
    returns: tuple[Any, ...]
    results: tuple[Spec | None, ...]  # what the lowering returns: the written, then the fresh
    promoted: np.dtype | None
    precision: lax.Precision
    draws: int


def _work_of_filters(signature: Signature, views: list[View]) -> int:
    """A convolution's arithmetic far outweighs its traffic. About 32 multiplications take as long as one element."""
    if signature.operator.name != "aten::convolution" or not signature.fresh:
        return 0
    return signature.fresh[0].numel * math.prod(views[1].sizes[1:]) // 32


class OpPlan(Plan):
    """One lowered op. `identity` names its lowering in every process, if anything does."""

    def __init__(self, signature: Signature, identity: str | None) -> None:
        self.signature, self.identity = signature, identity
        self.operands: list[Operand] = [leaf for leaf in leaves(signature.template) if isinstance(leaf, Operand)]
        self.jitted: Any = None  # its lowering, once that has been traced
        views = [operand.view for operand in self.operands]
        super().__init__(
            name=signature.lowering.label or signature.operator.name,
            device=signature.device,
            reads=tuple(index for index in range(len(views)) if index not in signature.overwritten),
            written=signature.written,
            replaced=tuple(index for index in signature.overwritten if views[index].is_whole),
            output_bytes=tuple(v.storage_nbytes for v in (*(views[i] for i in signature.written), *signature.fresh)),
            slots=signature.slots,
            draws=signature.draws,
            work=sum(view.numel for view in (*views, *signature.fresh)) + _work_of_filters(signature, views),
            returns=signature.returns,
            is_portable=identity is not None,
        )

    def _description(self) -> Any:
        described = {field.name: getattr(self.signature, field.name) for field in fields(Signature)}
        # A function's token, like a device's index, is one process's own.
        template = self.signature.template[self.signature.operator.namespace == "torch_pjrt" :]
        own = {"template": re.sub(r", index=\d+\)", ")", repr(template)), "device": None}
        return described | own | {"operator": self.name, "lowering": self.identity}

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(_shown, self.signature.template))})"


def _shown(argument: tuple[Any, ...] | Operand | Number | Constant) -> str:
    if isinstance(argument, tuple):
        return f"[{', '.join(map(_shown, argument))}]"
    if isinstance(argument, Operand):
        return str(argument.view)
    return "number" if isinstance(argument, Number) else repr(argument)


class Element(NamedTuple):
    """One list element's plan, and where its operands and numbers are among the whole call's."""

    plan: Plan
    operands: tuple[int, ...]
    slots: tuple[int, ...]


class ForeachPlan(Plan):
    """A foreach op. Its outputs are what each element writes, and then what each makes."""

    def __init__(self, elements: tuple[Element, ...], returns: tuple[Any, ...] = ()) -> None:
        self.elements = elements
        plans = [element.plan for element in elements]
        slots = {index: slot for element in elements for index, slot in zip(element.slots, element.plan.slots)}
        super().__init__(
            name=plans[0].name,
            device=plans[0].device,
            reads=tuple(e.operands[i] for e in elements for i in e.plan.reads),
            written=tuple(e.operands[i] for e in elements for i in e.plan.written),
            replaced=tuple(e.operands[i] for e in elements for i in e.plan.replaced),
            output_bytes=(
                *(nbytes for plan in plans for nbytes in plan.output_bytes[: len(plan.written)]),
                *(nbytes for plan in plans for nbytes in plan.output_bytes[len(plan.written) :]),
            ),
            slots=tuple(slots[index] for index in sorted(slots)),
            has_checks=any(plan.has_checks for plan in plans),
            work=sum(plan.work for plan in plans),
            returns=returns,
            is_portable=all(plan.is_portable for plan in plans),
        )

    def _description(self) -> Any:
        return [(plan.digest, operands, slots) for plan, operands, slots in self.elements]

    def __str__(self) -> str:
        return f"{self.name}({len(self.elements)} tensors)"
