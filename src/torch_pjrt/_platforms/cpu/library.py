"""Calls from a program on the CPU platform to torch's CPU kernels, as XLA calls cuBLAS on a GPU.

`either` offers two forms of one computation, and leaves the choice until the program is lowered. Within the library's
form, `run` hands XLA's own buffers to kernels. Each kernel runs on one thread, so the caller cuts the work into
pieces, which XLA's threads share out. `_shim/csrc/library_calls.cpp` is the other half.
"""

import contextlib
import ctypes
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import mlir

from torch_pjrt._lowering import either as choosing
from torch_pjrt._lowering import sizes
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.dtypes import to_torch
from torch_pjrt._lowering.either import Form
from torch_pjrt._lowering.linalg.narrow import Narrow
from torch_pjrt._platforms.cpu import threads
from torch_pjrt._runtime import client, settings
from torch_pjrt._shim import native

LEAST_FLOPS_OF_A_PIECE = 4e6  # less is done sooner than another thread wakes
FLOPS_OF_A_MOVED_ELEMENT = 24
_NONE, _BOOL, _INT, _FLOAT, _STRING, _LIST, _VIEW, _CALL, _ELEMENT = range(9)
# Of each operand of the form that is being traced: the order of its axes in memory, and what it was widened from.
_known: ContextVar[Sequence[tuple[Any, tuple[int, ...], Narrow | None]]] = ContextVar("known", default=())

CALL = "torch_pjrt_library_call"  # the shim's entry for programs, and its name in them
may_be_called = ContextVar("may_be_called", default=False)

_entry = ctypes.CDLL(native.__file__)[CALL]
jax.ffi.register_ffi_target(CALL, jax.ffi.pycapsule(_entry), platform="cpu")


@contextlib.contextmanager
def lowering_for(devices: Sequence[Any]) -> Iterator[None]:
    """Only a program that this package runs, on one device, may call torch's kernels: XLA cannot shard such calls."""
    token = may_be_called.set(len(devices) == 1)
    try:
        yield
    finally:
        may_be_called.reset(token)


def serves(*operands: Any) -> bool:
    """Return whether `either` could choose the library for arrays like these."""
    return settings.calls_libraries and not any(
        sizes.varies(*x.shape) or 0 in x.shape or not jax.typeof(x).sharding.mesh.empty for x in operands
    )


def either(by_library: Form, portable: Form, operands: Sequence[Array], results: Sequence[Spec]) -> Sequence[Array]:
    """Return the results of `by_library`, or of `portable` in a program that is sharded or exported."""
    if not serves(*operands):
        return portable(*operands)
    return choosing.either(by_library, portable, operands, results, _is_our_program)


def _is_our_program(_module: Any) -> bool:
    return may_be_called.get()


def memory_order(operand: Array) -> tuple[int, ...]:
    """Return how an operand of a library's form has its axes in memory, outermost first. Transposing it so is free."""
    return next((order for x, order, _ in _known.get() if x is operand), tuple(range(operand.ndim)))


def narrow_form(operand: Array) -> Narrow | None:
    """Return what an operand of a library's form was widened from, in the order that the operand has in memory."""
    return next((narrow for x, _, narrow in _known.get() if x is operand), None)


def traced(
    by_library: Form, operands: Sequence[Any], orders: Sequence[tuple[int, ...]], narrow: Sequence[Narrow | None]
) -> ClosedJaxpr:
    """Return the form for operands of these types that lie in these orders. After them it takes the narrow arrays."""

    def form(arrays: Sequence[Array], narrow: Sequence[Narrow | None]) -> list[Array]:
        token = _known.set(list(zip(arrays, orders, narrow)))
        try:
            return list(by_library(*arrays))
        finally:
            _known.reset(token)

    with client.numerics():
        return jax.make_jaxpr(form)(operands, narrow)


@dataclass(frozen=True)
class View:
    """Part of an operand or a result, which a kernel gets as a tensor. Its methods are a tensor's."""

    buffer: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "View":
        indices = index if isinstance(index, tuple) else (index,)
        indices += (slice(None),) * (len(self.shape) - len(indices))
        shape, strides, offset = [], [], self.offset
        for size, stride, each in zip(self.shape, self.strides, indices, strict=True):
            places = range(size)[each]
            offset += stride * (places if isinstance(places, int) else places.start)
            if isinstance(places, range):
                shape.append(len(places))
                strides.append(stride * places.step)
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def permute(self, *dims: int) -> "View":
        return replace(self, shape=tuple(self.shape[d] for d in dims), strides=tuple(self.strides[d] for d in dims))

    def view(self, *shape: int) -> "View":
        """Return a row-major view in another shape."""
        return replace(self, shape=shape, strides=_row_major(shape))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "View":
        inner = [self.strides[dim] * stride for stride in _row_major(sizes)]
        shape, strides = list(self.shape), list(self.strides)
        shape[dim : dim + 1], strides[dim : dim + 1] = sizes, inner
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    @property
    def is_dense(self) -> bool:
        """Whether it has no gaps, in some order of its axes."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides)) == math.prod(self.shape)

    def expand(self, *shape: int) -> "View":
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return replace(
            self, shape=np.broadcast_shapes(self.shape, shape), strides=(*[0] * (len(shape) - len(kept)), *kept)
        )


@dataclass(frozen=True)
class Element:
    """An integer that is read from a vector of int32 when the program runs."""

    vector: View
    index: int


class Call:
    """One call of an op, such as `torch.ops.aten.mm.out`. Arguments are views, numbers, strings, lists and other calls.

    Another call stands for its first result. A view of a result that is given as an argument is written in place.
    What the op returns is copied to the views in `into`, or dropped where that has None.
    """

    def __init__(self, op: Any, *arguments: Any, into: Sequence["View | Call | None"] = (), **keywords: Any) -> None:
        schema = op._schema
        rest = [keywords.pop(each.name, each.default_value) for each in schema.arguments[len(arguments) :]]
        if keywords or len(arguments) > len(schema.arguments) or len(into) > len(schema.returns):
            raise TypeError(f"The arguments or results do not fit {schema}.")
        values = [*arguments, *rest, *into, *[None] * (len(schema.returns) - len(into))]
        names = [*_counted(schema.name.encode()), *_counted(schema.overload_name.encode())]
        self.code = [*names, *itertools.chain.from_iterable(map(_encode, values))]


def run(pieces: Callable[..., Iterable[Call]], operands: Sequence[Array], results: Sequence[Spec]) -> Sequence[Array]:
    """`pieces` gets a row-major view of each operand, then each result. Its calls run side by side to fill those.

    For an operand that lies otherwise in memory, pass its transpose, which XLA cancels, and permute the view back.
    """
    call = jax.ffi.ffi_call(CALL, [jax.ShapeDtypeStruct(*each) for each in results])
    return call(*operands, code=_joined(pieces(*_views_of(*operands, *results))))


def in_place(piece: Callable[..., Call], target: Array, *others: Array) -> Array:
    """Return `target` as one call has changed it. `piece` gets a row-major view of each array."""
    views = _views_of(target, *others, target)
    return in_place_p.bind(target, *others, code=tuple(_joined([piece(views[-1], *views[1:-1])]).tolist()))


def materialized(x: Array) -> Array:
    """`x`, which XLA has to write to memory once, in this shape. It fuses nothing across a call, even an idle one."""
    return in_place_p.bind(x, code=tuple(_joined([]).tolist())) if jnp.issubdtype(x.dtype, jnp.floating) else x


def unwritten(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Return the result of a call that does nothing. JAX's `empty` would write zeros here."""
    return run(lambda _: [], [], [Spec(shape, dtype)])[0]


def _views_of(*buffers: Any) -> list[View]:
    return [View(index, x.dtype, tuple(x.shape), _row_major(x.shape)) for index, x in enumerate(buffers)]


def _joined(pieces: Iterable[Call]) -> np.ndarray:
    codes = [piece.code for piece in pieces]
    starts = [*itertools.accumulate(map(len, codes), initial=1 + len(codes))][:-1]
    return np.array([len(codes), *starts, *itertools.chain.from_iterable(codes)], np.int64)


def cost(flops: float, moved_elements: float) -> float:
    """Arithmetic and memory traffic together, in flops."""
    return flops + FLOPS_OF_A_MOVED_ELEMENT * moved_elements


def piece_count(flops: float) -> int:
    """Return how many threads this much work is worth."""
    return max(1, min(threads.count(), int(flops / LEAST_FLOPS_OF_A_PIECE)))


def cut(size: int, count: int, multiple: int = 1) -> list[slice]:
    """Return at most `count` even parts of an axis, each of which starts at a multiple of `multiple`."""
    units = -(-size // multiple)
    count = min(count, units)
    return [slice(*(min(size, units * edge // count * multiple) for edge in (i, i + 1))) for i in range(count)]


def longest(parts: Iterable[slice]) -> int:
    return max(part.stop - part.start for part in parts)


def grids(count: int, axes: int) -> Iterator[tuple[int, ...]]:
    """The ways to get `count` pieces by cutting this many axes. Those that cut the first axes most come first."""
    if axes == 1:
        yield (count,)
        return
    for first in range(count, 0, -1):
        if count % first == 0:
            yield from ((first, *rest) for rest in grids(count // first, axes - 1))


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _counted(numbers: Sequence[int]) -> list[int]:
    return [len(numbers), *numbers]


def _encode(value: Any) -> Iterator[int]:
    match value:
        case None:
            yield _NONE
        case bool() | int():
            yield from (_BOOL if isinstance(value, bool) else _INT, int(value))
        case float():
            yield from (_FLOAT, int(np.float64(value).view(np.int64)))
        case str():
            yield from (_STRING, *_counted(value.encode()))
        case list() | tuple():
            yield from (_LIST, len(value), *itertools.chain.from_iterable(map(_encode, value)))
        case View():
            scalar_type = _SCALAR_TYPES[to_torch(value.dtype)]
            yield from (
                _VIEW,
                value.buffer,
                scalar_type,
                value.offset,
                *_counted(value.shape),
                *_counted(value.strides),
            )
        case Element():
            yield from (_ELEMENT, value.vector.buffer, value.index)
        case Call():
            yield from (_CALL, *value.code)
        case _:
            raise TypeError(f"A program cannot pass {value!r} to one of torch's kernels.")


# c10::ScalarType's numbers, which torch's saved files rely on too.
_SCALAR_TYPES = {
    **dict(zip([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], range(5))),
    **{torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bool: 11, torch.bfloat16: 15},
    **{torch.float8_e5m2: 23, torch.float8_e4m3fn: 24},
}


def _lower_in_place(context: Any, *operands: Any, code: tuple[int, ...]) -> Any:
    build = jax.ffi.build_ffi_lowering_function(CALL, operand_output_aliases={0: 0})
    call: Any = build(context, *operands, code=np.array(code, np.int64))
    del call.attributes["operand_layouts"], call.attributes["result_layouts"]  # with them, XLA copies the operand
    return call.results


in_place_p = Primitive("library_call_in_place")
in_place_p.def_abstract_eval(lambda x, *_, code: x)
mlir.register_lowering(in_place_p, _lower_in_place)
