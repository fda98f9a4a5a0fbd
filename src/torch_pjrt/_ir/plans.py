"""Plans: what an op does for one signature. They are frozen and interned, so they compare and hash by identity."""

import enum
import functools
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from torch_pjrt._ir import cost, patterns
from torch_pjrt._ir.arguments import Constant, Number, Operand, leaves
from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._ir.signatures import Signature, Slot
from torch_pjrt._ir.views import View


def digest_of(description: Any) -> str:
    """Return a name for anything whose repr is the same in every process."""
    return hashlib.blake2b(repr(description).encode(), digest_size=16).hexdigest()


class Effect(enum.Flag):
    """What a node does besides making new values."""

    WRITE = enum.auto()  # it gives an operand's storage a new value
    CHECK = enum.auto()  # it can fail on its operands' values
    RANDOM = enum.auto()  # it draws from a generator
    ORDER = enum.auto()  # nothing may move across it
    COLLECTIVE = enum.auto()  # other ranks take part in it


@dataclass(frozen=True, eq=False, repr=False)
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
    has_checks: bool = False
    work: int = 0  # see cost.py
    returns: tuple[Any, ...] = ()  # of the op: each an argument's position, None, a View or a tuple of Views
    is_portable: bool = True  # whether its digest says all that it computes, so that it can name a file
    is_collective: bool = False

    @functools.cached_property
    def effects(self) -> Effect:
        found = (self.written, self.has_checks, self.draws, type(self) is Fence, self.is_collective)
        return Effect(sum(effect.value for effect, is_there in zip(Effect, found) if is_there))

    @functools.cached_property
    def sized(self) -> patterns.Sized:
        return self._taken_apart()

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self._description())

    def _taken_apart(self) -> patterns.Sized:
        return patterns.rigid(self.name)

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
    """Return the plan that takes the place of a write that is not made."""
    return Plan("unchanged", reads=(0,), written=(0,), output_bytes=(nbytes,))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Constraint(Plan):
    """A constraint leaves a storage's bytes as they are, and gives its array this type."""

    type: ArrayType

    @classmethod
    def of(cls, device: int, array_type: ArrayType, **more: Any) -> Self:
        nbytes = math.prod(array_type.shape) * array_type.dtype.itemsize
        return cls("mark_sharding", device, (0,), (0,), output_bytes=(nbytes,), type=array_type, **more)

    def _taken_apart(self) -> patterns.Sized:
        shape = self.type.shape
        description = self.name, self.device, tuple([min(size, 2) for size in shape]), self.type.dtype
        return patterns.sized((description, self.type.sharding), [size for size in shape if size > 1])

    def _description(self) -> Any:
        return str(self), self.type.sharding

    def __str__(self) -> str:
        return f"{self.name}({self.type})"


constraint = functools.lru_cache(maxsize=4096)(Constraint.of)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OpPlan(Plan):
    """One lowered op."""

    signature: Signature
    identity: str | None  # it names the lowering in every process
    operands: tuple[Operand, ...]
    views: tuple[View, ...]  # of its operands, and then of its new tensors
    traces: list[Any] = field(default_factory=list)  # a cache, for its lowering once JAX has traced that

    @classmethod
    def of(cls, signature: Signature, identity: str | None, work: int | None = None, **more: Any) -> Self:
        operands = tuple([leaf for leaf in leaves(signature.template) if isinstance(leaf, Operand)])
        views = (*[operand.view for operand in operands], *signature.fresh)
        return cls(
            name=signature.lowering.label or signature.operator.name,
            device=signature.device,
            reads=tuple(index for index in range(len(operands)) if index not in signature.overwritten),
            written=signature.written,
            replaced=tuple(index for index in signature.overwritten if views[index].is_whole),
            output_bytes=tuple(v.storage_nbytes for v in (*(views[i] for i in signature.written), *signature.fresh)),
            slots=signature.slots,
            draws=signature.draws,
            work=cost.work_of(signature, [view.sizes for view in views]) if work is None else work,
            returns=signature.returns,
            is_portable=identity is not None,
            signature=signature,
            identity=identity,
            operands=operands,
            views=views,
            **more,
        )

    @property
    def holds_back(self) -> bool:
        """Whether its lowering sees to it that a write after a failed check is not made."""
        return self.signature.lowering.holds_back and bool(self.written) and not self.signature.overwritten

    def by_view(self, sizes: Sequence[Any]) -> Iterator[tuple[View, tuple[Any, ...]]]:
        """Yield each view with its share of `sizes`, which stand for the plan's own."""
        start = 0
        for view in self.views:
            yield view, tuple(sizes[start : (start := start + len(view.numbers))])

    def _taken_apart(self) -> patterns.Sized:
        is_rigid = not self.signature.lowering.serves_any_size
        return patterns.rigid(self.name) if is_rigid else patterns.of_op(self.signature, self.views)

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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForeachPlan(Plan):
    """A foreach op. Its outputs are what each element writes, and then what each makes."""

    elements: tuple[Element, ...]

    @classmethod
    def of(cls, elements: tuple[Element, ...], returns: tuple[Any, ...] = ()) -> Self:
        plans = [element.plan for element in elements]
        slots = {index: slot for element in elements for index, slot in zip(element.slots, element.plan.slots)}
        return cls(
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
            elements=elements,
        )

    def _description(self) -> Any:
        return [(plan.digest, operands, slots) for plan, operands, slots in self.elements]

    def __str__(self) -> str:
        return f"{self.name}({len(self.elements)} tensors)"
