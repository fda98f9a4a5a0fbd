"""What an op's schema says: what it writes, and which functional op it is a form of."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_pjrt._private import internals
from torch_pjrt._shim import native

# By name, as the schemas' types do not tell a size from a stride or a kernel's width.
_SIZES = frozenset(
    """
    HxW N batch_size col height input_size input_sizes k length m n normalized_shape num_samples num_weights output_size
    pad repeats row size sizes steps width window_length
    """.split()  # noqa: SIM905
)


class Operator:
    def __init__(self, schema: torch.FunctionSchema) -> None:
        self.schema = schema
        self.namespace, _, self.base = schema.name.partition("::")
        self.short_name = f"{self.base}.{schema.overload_name}".rstrip(".")  # such as "add.Tensor"
        self.name = f"{self.namespace}::{self.short_name}"

    @functools.cached_property
    def arguments(self) -> list[torch.Argument]:
        return self.schema.arguments

    @functools.cached_property
    def argument_names(self) -> list[str]:
        return [argument.name for argument in self.arguments]

    @functools.cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the arguments that the schema marks as written."""
        return tuple(i for i, a in enumerate(self.arguments) if a.alias_info is not None and a.alias_info.is_write)

    @functools.cached_property
    def size_positions(self) -> frozenset[int]:
        """Those of the integers that can be sizes, and not dimensions or settings."""
        return frozenset(i for i, name in enumerate(self.argument_names) if name in _SIZES)

    @functools.cached_property
    def weight_positions(self) -> frozenset[int]:
        return frozenset(i for i, name in enumerate(self.argument_names) if name in ("weight", "bias"))

    @functools.cached_property
    def outs(self) -> tuple[int, ...]:
        return tuple(i for i in self.written if self.arguments[i].kwarg_only)

    @functools.cached_property
    def returned_arguments(self) -> list[int | None]:
        """For each return, the position of the argument that it is, if it is one."""
        positions = {frozenset(self.arguments[i].alias_info.before_set): i for i in self.written}  # type: ignore[union-attr]
        aliases = [value.alias_info for value in self.schema.returns]
        return [positions.get(frozenset(alias.before_set)) if alias else None for alias in aliases]

    @functools.cached_property
    def returns_view(self) -> bool:
        return any(value.alias_info is not None and not value.alias_info.is_write for value in self.schema.returns)

    @functools.cached_property
    def overload(self) -> internals.OpOverload:
        return getattr(getattr(getattr(torch.ops, self.namespace), self.base), self.schema.overload_name or "default")

    @functools.cached_property
    def is_random(self) -> bool:
        return "generator" in self.argument_names or torch.Tag.nondeterministic_seeded in self.overload.tags

    @functools.cached_property
    def functional(self) -> "Operator | None":
        """The op that returns what this in-place or out= form writes."""
        if self.outs:
            base = self.base
        elif self.written == (0,) and self.base.startswith("__i"):
            base = "__" + self.base[3:]
        elif self.written == (0,) and self.base.endswith("_"):
            base = self.base[:-1]
        else:
            return None
        types = self._input_types()
        forms = forms_of(f"{self.namespace}::{base}")
        return next((form for form in forms if not form.written and form._input_types() == types), None)

    def _input_types(self) -> list[str]:
        return [str(argument.type) for i, argument in enumerate(self.arguments) if i not in self.outs]

    def has_kernel(self, dispatch_key: str) -> bool:
        return internals.dispatch_has_kernel_for_dispatch_key(self.name, dispatch_key)

    def keywords(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """`arguments`, which are in the schema's order, as Python would pass them."""
        pairs = list(zip(self.arguments, arguments))
        return [v for a, v in pairs if not a.kwarg_only], {a.name: v for a, v in pairs if a.kwarg_only}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return native.call_operator(self.schema.name, self.schema.overload_name, arguments)


@functools.cache
def forms_of(qualified_base: str) -> list[Operator]:
    """Every overload of an op such as "aten::add", apart from those that only TorchScript has."""
    operators = map(Operator, internals.jit_get_schemas_for_operator(qualified_base))
    return [operator for operator in operators if internals.dispatch_has_kernel(operator.name)]


def find(name: str) -> Operator | None:
    """Return the op called "add.Tensor" or "aten::add.Tensor", if this torch has it."""
    name = name if "::" in name else f"aten::{name}"
    return next((form for form in forms_of(name.partition(".")[0]) if form.name == name), None)
