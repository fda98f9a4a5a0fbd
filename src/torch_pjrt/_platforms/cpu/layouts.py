"""Rewrites a traced program for the CPU platform, so that each array stays laid out as suits those who read it.

XLA cannot see into a library's call, and its loops follow their result's shape. Left alone, it would transpose each
layer's weights for a product, transpose each image before and after a convolution, and update 3x3 filters a number at
a time. So each value here carries its layout, and only a primitive with no rule gets it back in torch's order.
"""

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from torch_pjrt._lowering.either import either_p
from torch_pjrt._lowering.linalg.narrow import Narrow
from torch_pjrt._lowering.primitives import ELEMENTWISE, ONE_HOT_MATRIX
from torch_pjrt._platforms.cpu import choices, half_updates, library, weight_products
from torch_pjrt._platforms.cpu.narrow_marks import mark_p

Order = tuple[int, ...]  # of a value's axes in memory, outermost first

SHORTEST_VECTOR_LOOP = 16
FEWEST_MATERIALIZED_ELEMENTS = 1 << 13  # for fewer, the call costs more than it saves
_HALVES = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
_REDUCTIONS = frozenset(["reduce_sum", "reduce_max", "reduce_min"])
_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
_PARAMETERS_BY_AXIS = {
    **dict.fromkeys([*ELEMENTWISE, "concatenate"], ()),
    **dict.fromkeys(["reduce_window_sum", "reduce_window_max", "reduce_window_min"], _WINDOW),
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Laid:
    """A value, whose array is flat or has the value's axes in `order`."""

    array: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    order: Order = field(metadata={"static": True})
    leads: bool = field(default=False, metadata={"static": True})  # whether what is computed from it is laid out alike
    row_sums: Any = None  # of a matrix, if they are known. XLA would write all of it to memory to sum it.
    is_broadcast: bool = field(default=False, metadata={"static": True})  # if so, it costs the same in any order
    narrow: Narrow | None = None  # what its array was widened from
    unshaped: Any = None  # of half precision, the array that its own is a reshape of. XLA would copy to reshape it.

    @classmethod
    def plain(cls, array: Any) -> "_Laid":
        shape = getattr(array, "shape", ())
        return cls(array, shape, tuple(range(len(shape))))

    @classmethod
    def ordered(cls, array: Any, order: Sequence[int], leads: bool) -> "_Laid":
        leads = leads and list(order) != sorted(order) and array.shape[-1] >= SHORTEST_VECTOR_LOOP
        return cls(array, tuple(array.shape[place] for place in np.argsort(order)), tuple(order), leads)

    @classmethod
    def flat(cls, array: Any, shape: tuple[int, ...]) -> "_Laid":
        return cls(array, shape, tuple(range(len(shape))), leads=True)

    @property
    def is_flat(self) -> bool:
        return self.leads and self.array.ndim < len(self.shape)

    def in_order(self, order: Sequence[int] | None = None) -> Any:
        if self.is_flat:
            return _Laid.plain(lax.reshape(self.array, self.shape)).in_order(order)
        places = [self.order.index(axis) for axis in order or range(len(self.shape))]
        return self.array if places == sorted(places) else lax.transpose(self.array, places)

    def materialized(self) -> "_Laid":
        return replace(self, array=library.materialized(self.array), unshaped=None)

    def in_any_shape(self) -> Any:
        """Return its elements in torch's order, for a reader that ignores their shape."""
        array = self.in_order()
        return self.unshaped if self.unshaped is not None and array is self.array else array

    def reshaped(self, shape: tuple[int, ...]) -> "_Laid":
        source = self.in_any_shape()
        result = _Laid.plain(source if source.shape == shape else lax.reshape(source, shape))
        narrow = self.narrow if list(self.order) == sorted(self.order) else None
        return replace(result, narrow=narrow, unshaped=source if source.dtype in _HALVES else None)


def as_function(program: ClosedJaxpr, updated: Collection[int]) -> Callable[..., Any]:
    """JAX's `jaxpr_as_fun`, for a program that overwrites its arguments at the places in `updated`."""
    jaxpr, rewriter = program.jaxpr, _Rewriter()
    narrow = {place for place in updated if _has_short_rows(program.in_avals[place].shape)}
    if not library.may_be_called.get() or not (narrow or rewriter.holds(_is_special, jaxpr)):
        return jaxpr_as_fun(program)

    def laid_out(*arguments: Array) -> list[Array]:
        operands = [
            _Laid.flat(x.ravel(), x.shape).materialized() if place in narrow else _Laid.plain(x)
            for place, x in enumerate(arguments)
        ]
        results, shared = set(_variables(jaxpr.outvars)), rewriter.shared(jaxpr)

        def settle(variable: Any, value: _Laid) -> _Laid:
            is_shared = variable in shared and value.row_sums is None
            return value.materialized() if is_shared or (value.is_flat and variable in results) else value

        return [value.in_order() for value in rewriter.evaluate(program, operands, settle)]

    return laid_out


def _has_short_rows(shape: Sequence[int]) -> bool:
    lengths = [size for size in shape if size > 1]
    return math.prod(shape) >= FEWEST_MATERIALIZED_ELEMENTS and lengths[-1] < SHORTEST_VECTOR_LOOP


class _Rewriter:
    """An op that repeats is one jitted function, and is rewritten once for each layout of its operands."""

    def __init__(self) -> None:
        self.holds = functools.cache(lambda test, jaxpr: any(self._is_or_holds(test, each) for each in jaxpr.eqns))
        self._jitted = functools.cache(self._jit)

    def _is_or_holds(self, test: Callable[[JaxprEqn], bool], equation: JaxprEqn) -> bool:
        return test(equation) or (equation.primitive.name == "jit" and self.holds(test, equation.params["jaxpr"].jaxpr))

    def shared(self, jaxpr: Jaxpr) -> set[Any]:
        """Return what a library or a reduction reads, where XLA would compute it again for its other readers.

        Each block of a residual network would otherwise add up all the blocks before it.
        """
        calls_library = functools.partial(self._is_or_holds, _is_library_call)
        readers, uses, reduced = collections.defaultdict(set), collections.Counter[Any](), set()
        for equation in reversed(jaxpr.eqns):
            operands, reduces = list(_variables(equation.invars)), self._is_or_holds(_is_reduction, equation)
            for variable in operands:
                readers[variable].add(calls_library(equation))
                # A norm reads its operand again, once it has reduced it.
                uses[variable] += 1 + (
                    reduces and any(x.aval.size >= variable.aval.size for x in _variables(equation.outvars))
                )
            if not calls_library(equation) and (
                reduces or any(uses[x] == 1 and x in reduced for x in equation.outvars)
            ):
                reduced.update(operands)
        fused = (
            x for each in jaxpr.eqns if each.primitive.name == "jit" and not calls_library(each) for x in each.outvars
        )
        shared: Iterator[Any] = (x for x in fused if len(readers[x]) == 2 or (x in reduced and uses[x] > 1))
        return {x for x in shared if x.aval.size >= FEWEST_MATERIALIZED_ELEMENTS and choices.onednn_takes(x.aval.dtype)}

    def evaluate(
        self, closed: ClosedJaxpr, operands: Sequence[_Laid], settle: Callable[[Any, _Laid], _Laid] = lambda _, x: x
    ) -> list[_Laid]:
        jaxpr = closed.jaxpr
        given = [*map(_Laid.plain, closed.consts), *operands]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> _Laid:
            return _Laid.plain(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            scopes = source_info_util.current_name_stack() + equation.source_info.name_stack
            with source_info_util.user_context(equation.source_info.traceback, name_stack=scopes), equation.ctx.manager:
                results = self._apply(equation, list(map(read, equation.invars)))
                values.update((variable, settle(variable, x)) for variable, x in zip(equation.outvars, results))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: JaxprEqn, operands: list[_Laid]) -> Sequence[_Laid]:
        name, params = equation.primitive.name, equation.params
        leader = min((x for x in operands if x.leads), key=lambda x: x.is_flat, default=None)
        if _is_library_call(equation):
            return self._call_library(params["by_library"], equation, operands)
        if _is_one_hot_matrix(equation):
            return [_one_hot_matrix(equation, *(x.in_order() for x in operands))]
        if half_updates.sets_slices(equation):
            write = functools.partial(half_updates.write_slices, dimension_numbers=params["dimension_numbers"])
            return self._call_library(write, equation, operands)
        if equation.primitive is mark_p:
            narrow = jax.tree.unflatten(params["structure"], [x.in_any_shape() for x in operands[1:]])
            return [replace(_Laid.plain(operands[0].in_order()), narrow=narrow)]
        if equation.primitive is library.in_place_p:
            (array,) = _bind(equation, [x.in_any_shape() for x in operands])
            return [_Laid.plain(array).reshaped(operands[0].shape)]
        if name == "ffi_call" and params["target_name"] in (library.CALL, weight_products.CALL):
            arrays = [x.in_any_shape() for x in operands]
            layouts = tuple(tuple(reversed(range(np.ndim(array)))) for array in arrays)
            return list(map(_Laid.plain, _bind(equation, arrays, input_layouts=layouts)))
        if _only_reshapes(equation) and (operands[0].narrow or operands[0].array.dtype in _HALVES):
            return [operands[0].reshaped(equation.outvars[0].aval.shape)]  # type: ignore[attr-defined]
        has_sums = any(x.row_sums is not None for x in operands)
        if name == "reduce_sum" and has_sums and tuple(params["axes"]) == (1,):
            return [_Laid.plain(operands[0].row_sums)]
        if name == "jit" and (leader or has_sums or self._is_or_holds(_is_special, equation)):
            return self._jitted(params["jaxpr"], params["name"])(*operands)
        if name == "transpose" and not operands[0].is_flat:
            (x,) = operands
            turned = _Laid.ordered(x.array, list(map(params["permutation"].index, x.order)), x.leads)
            return [replace(turned, narrow=x.narrow, unshaped=x.unshaped)]
        if name == "optimization_barrier":
            arrays = _bind(equation, [x.array for x in operands])
            return [replace(x, array=array) for array, x in zip(arrays, operands)]
        if name == "broadcast_in_dim" or (name == "and" and all(x.is_broadcast for x in operands)):
            (array,) = _bind(equation, [x.in_order() for x in operands])
            return [replace(_Laid.plain(array), is_broadcast=True)]
        stored = [x for x in operands if x.shape and not x.is_broadcast]
        if name == "select_n" and not leader and len(stored) == 1:  # as when a product's padding is filled
            return [replace(x, leads=False) for x in _in_order_of(stored[0], equation, operands)]
        if leader and leader.is_flat:
            if name in ELEMENTWISE and all(x.shape in ((), leader.shape) for x in operands):
                arrays = [
                    x.array if x.is_flat or not x.shape else lax.reshape(x.in_order(), [leader.array.size])
                    for x in operands
                ]
                return [_Laid.flat(array, leader.shape) for array in _bind(equation, arrays)]
        elif leader and name in _REDUCTIONS:
            return [_reduce(equation, leader)]
        elif leader and name in _PARAMETERS_BY_AXIS:
            return _in_order_of(leader, equation, operands)
        return list(map(_Laid.plain, _bind(equation, [x.in_order() for x in operands])))

    def _jit(self, closed: ClosedJaxpr, name: str) -> Any:
        def op(*operands: _Laid) -> list[_Laid]:
            return self.evaluate(closed, operands)

        op.__name__ = name  # for XLA's profile
        return jax.jit(op)

    def _call_library(self, form: library.Form, equation: JaxprEqn, operands: list[_Laid]) -> list[_Laid]:
        narrow = [x.narrow for x in operands]
        traced = library.traced(form, [atom.aval for atom in equation.invars], [x.order for x in operands], narrow)
        results = self.evaluate(traced, [*operands, *map(_Laid.plain, jax.tree.leaves(narrow))])
        return [
            x if x.is_flat else replace(_Laid.ordered(x.array, x.order, True), unshaped=x.unshaped) for x in results
        ]


def _is_library_call(equation: JaxprEqn) -> bool:
    return equation.primitive is either_p


def _is_reduction(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _REDUCTIONS


def _is_one_hot_matrix(equation: JaxprEqn) -> bool:
    """JAX's transformations keep the name, but not the ranks."""
    atoms: list[Any] = [*equation.invars, *equation.outvars]
    is_named = equation.primitive.name == "jit" and equation.params["name"] == ONE_HOT_MATRIX
    return is_named and [atom.aval.ndim for atom in atoms] == [1, 1, 2] and atoms[0].aval.dtype == np.int32


def _is_special(equation: JaxprEqn) -> bool:
    return _is_library_call(equation) or _is_one_hot_matrix(equation) or half_updates.sets_slices(equation)


def _only_reshapes(equation: JaxprEqn) -> bool:
    atoms: list[Any] = [*equation.invars, *equation.outvars]
    if equation.primitive.name not in ("reshape", "squeeze", "broadcast_in_dim") or isinstance(atoms[0], Literal):
        return False
    is_turned = equation.primitive.name == "reshape" and equation.params["dimensions"]
    return not is_turned and atoms[0].aval.size == atoms[-1].aval.size > 1


def _one_hot_matrix(equation: JaxprEqn, places: Array, values: Array) -> _Laid:
    (matrix,) = _bind(equation, [places, values])
    return replace(_Laid.plain(matrix), row_sums=jnp.where((places >= 0) & (places < matrix.shape[1]), values, 0))


def _variables(atoms: Sequence[Any]) -> Iterator[Any]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def _bind(equation: JaxprEqn, arrays: Sequence[Any], **changed: Any) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changed))
    return results if primitive.multiple_results else [results]


def _reduce(equation: JaxprEqn, x: _Laid) -> _Laid:
    axes = equation.params["axes"]
    (array,) = _bind(equation, [x.array], axes=tuple(sorted(map(x.order.index, axes))))
    kept = [axis for axis in x.order if axis not in axes]
    return _Laid.ordered(array, list(map(sorted(kept).index, kept)), leads=True)


def _in_order_of(leader: _Laid, equation: JaxprEqn, operands: Sequence[_Laid]) -> list[_Laid]:
    order, params = leader.order, equation.params
    names = _PARAMETERS_BY_AXIS[equation.primitive.name]
    changed: dict[str, Any] = {name: params[name] and tuple(params[name][axis] for axis in order) for name in names}
    if "dimension" in params:
        changed["dimension"] = order.index(params["dimension"])
    arrays = _bind(equation, [x.in_order(order) if x.shape else x.array for x in operands], **changed)
    return [_Laid.ordered(array, order, leads=True) for array in arrays]
